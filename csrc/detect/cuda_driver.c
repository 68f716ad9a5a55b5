#include <stdio.h>

#include "detect/gpus.h"
#include "detect/nvidia_abi.h"
#include "os/platform.h"
#include "os/process.h"

typedef struct {
    HW_CUDA_DRIVER_FUNCTIONS(HW_DECLARE_FUNCTION)
} driver_api;

#define SUCCEEDS(name, ...) (api->name && api->name(__VA_ARGS__) == 0)

static bool load(driver_api *api) {
    char reason[256];
    const char *name = HW_OS == HW_WINDOWS ? "nvcuda.dll" : "libcuda.so.1";
    void *library = hw_library_open(name, reason, sizeof reason);
    if (!library)
        return false;
    HW_CUDA_DRIVER_FUNCTIONS(HW_LOAD_FUNCTION)
    return api->cuInit && api->cuDeviceGetCount && api->cuDeviceGet;
}

int hw_cuda_driver_check(void) {
    driver_api api;
    if (!load(&api))
        return HW_NO_LIBRARY;
    /* The toolkit's stub fails every call, while a real driver answers this one without cuInit. */
    int version, code = api.cuDriverGetVersion ? api.cuDriverGetVersion(&version) : 0;
    return code == HW_CUDA_ERROR_STUB_LIBRARY ? code : 0;
}

hw_gpu_fault hw_cuda_driver_fault(int code) {
    switch (code) {
    case 0:
        return HW_FAULT_NONE;
    case HW_NO_LIBRARY:
        return HW_FAULT_NO_LIBRARY;
    case HW_CUDA_ERROR_STUB_LIBRARY:
        return HW_FAULT_STUB_LIBRARY;
    case HW_CUDA_ERROR_NO_DEVICE:
        return HW_FAULT_NO_DEVICE;
    case HW_CUDA_ERROR_SYSTEM_NOT_READY:
        return HW_FAULT_NOT_READY;
    case HW_CUDA_ERROR_DRIVER_MISMATCH:
        return HW_FAULT_VERSION_MISMATCH;
    case HW_CUDA_ERROR_COMPAT_UNSUPPORTED:
        return HW_FAULT_COMPAT_UNSUPPORTED;
    default:
        return HW_FAULT_OTHER;
    }
}

static int attribute(const driver_api *api, int device, unsigned which) {
    int value;
    return SUCCEEDS(cuDeviceGetAttribute, &value, which, device) ? value : -1;
}

static void read_uuid(const driver_api *api, int device, hw_gpu *gpu) {
    /* The older cuDeviceGetUuid returns the card's UUID for a MIG slice, so it is only a
     * fallback. */
    hw_cuda_uuid uuid;
    if (!SUCCEEDS(cuDeviceGetUuid_v2, &uuid, device) && !SUCCEEDS(cuDeviceGetUuid, &uuid, device))
        return;
    int size = snprintf(gpu->uuid, sizeof gpu->uuid, "%s", gpu->mig ? "MIG" : "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        size += snprintf(gpu->uuid + size, sizeof gpu->uuid - (size_t)size, "%s%02x",
                         starts_group ? "-" : "", (unsigned)uuid.bytes[i]);
    }
}

static void read_device(const driver_api *api, hw_root *root, int device, hw_gpu *gpu) {
    if (!SUCCEEDS(cuDeviceGetName, gpu->name, (int)sizeof gpu->name - 1, device))
        gpu->name[0] = '\0';
    gpu->mig = hw_text_contains(hw_text_of(gpu->name), " MIG ");
    read_uuid(api, device, gpu);

    size_t total;
    if (SUCCEEDS(cuDeviceTotalMem_v2, &total, device))
        gpu->total_bytes = (int64_t)total;
    hw_gpu_set_nvidia_arch(gpu, attribute(api, device, HW_CUDA_MAJOR),
                           attribute(api, device, HW_CUDA_MINOR));
    int units = attribute(api, device, HW_CUDA_MULTIPROCESSORS);
    if (units > 0)
        gpu->units = units;
    int integrated = attribute(api, device, HW_CUDA_INTEGRATED);
    if (integrated >= 0)
        gpu->unified_memory = integrated != 0;

    int domain = attribute(api, device, HW_CUDA_PCI_DOMAIN);
    int bus = attribute(api, device, HW_CUDA_PCI_BUS);
    int slot = attribute(api, device, HW_CUDA_PCI_DEVICE);
    if (domain >= 0 && bus >= 0 && slot >= 0)
        hw_gpu_set_address(gpu, root, (uint32_t)domain, (uint32_t)bus, (uint32_t)slot, 0);
}

int hw_cuda_driver_list(hw_root *root, hw_gpu_list *list) {
    hw_gpu_list_clear(list);
    driver_api functions, *api = &functions;
    if (!load(api))
        return HW_NO_LIBRARY;
    int version, count = 0;
    if (SUCCEEDS(cuDriverGetVersion, &version) && version > 0)
        list->cuda_version = version;
    int code = api->cuInit(0);
    if (code == 0)
        code = api->cuDeviceGetCount(&count);
    for (int ordinal = 0; code == 0 && ordinal < count && ordinal < HW_MAX_GPUS; ordinal++) {
        int device;
        code = api->cuDeviceGet(&device, ordinal);
        if (code == 0)
            read_device(api, root, device, hw_gpu_list_add(list));
    }
    return code;
}
