/* The simulated driver's memory. It supports one allocation, which is enough for the check's CUDA
 * test. Its addresses are not valid on the host, new memory is poisoned, and every call needs a
 * current context. */
#include "sim/context.h"
#include "sim/health.h"

#define DEVICE_ADDRESS 0x7000000000000000ULL
#define POISON 0xA5

static unsigned char *contents;
static size_t capacity;

/* Begins a call. The call fails if the card's health value `name` is set to an error. */
static CUresult enter(const char *function, const char *name, long long *value) {
    int code = sim_enter(function);
    const sim_device *device = sim_driver_device(sim_current_device());
    if (code || !device)
        return code ? (CUresult)code : CUDA_ERROR_INVALID_CONTEXT;
    return (CUresult)sim_health(device->uuid, name, 0, value);
}

CUresult cuMemAlloc_v2(CUdeviceptr *dptr, size_t bytesize) {
    long long unused;
    CUresult result = enter(__func__, "allocate", &unused);
    if (result)
        return result;
    const sim_device *device = sim_driver_device(sim_current_device());
    if (contents || bytesize > device->total - device->reserved - device->used)
        return CUDA_ERROR_OUT_OF_MEMORY;
    contents = malloc(bytesize);
    if (!contents)
        return CUDA_ERROR_OUT_OF_MEMORY;
    capacity = bytesize;
    memset(contents, POISON, capacity);
    *dptr = DEVICE_ADDRESS;
    const char *marker = getenv("SIM_USED");
    if (marker)
        close(creat(marker, 0600));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount) {
    long long dropped = 0;
    CUresult result = enter(__func__, "drop_writes", &dropped);
    if (result || dstDevice != DEVICE_ADDRESS || ByteCount > capacity)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    if (!dropped)
        memcpy(contents, srcHost, ByteCount);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH_v2(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
    long long flipped = 0;
    CUresult result = enter(__func__, "flip_bit", &flipped);
    if (result || srcDevice != DEVICE_ADDRESS || ByteCount > capacity || ByteCount == 0)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    memcpy(dstHost, contents, ByteCount);
    ((unsigned char *)dstHost)[ByteCount - 1] ^= flipped != 0;
    return CUDA_SUCCESS;
}
