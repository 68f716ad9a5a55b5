#include "cuda/bandwidth.h"

#include <string.h>

#include "cuda/tensor.h"

/* A single copy within a GPU is too short to time from the host. */
#define ON_GPU_REPEATS 16

typedef struct {
    const hw_device *gpu;
    size_t size;
    uint64_t *host;
    hw_tensor *first, *second;
} buffers;

static bool time_copies(const buffers *b, void *to, const void *from, unsigned direction,
                        int repeats, double *rate, hw_error *error) {
    hw_stream stream = b->gpu->direct_stream;
    int64_t start = hw_clock_ns();
    for (int i = 0; i < repeats; i++)
        if (!HW_CUDA(error, cudaMemcpyAsync, to, from, b->size, direction, stream))
            return false;
    if (!HW_CUDA(error, cudaStreamSynchronize, stream))
        return false;
    *rate = (double)b->size * repeats / (double)(hw_clock_ns() - start + 1);
    return true;
}

static uint64_t pattern(size_t word, int round) {
    return (word + 1) * UINT64_C(0x9E3779B97F4A7C15) + (uint64_t)round;
}

static bool run_round(const buffers *b, int round, hw_copy_rates *rates, hw_error *error) {
    size_t words = b->size / sizeof *b->host;
    for (size_t i = 0; i < words; i++)
        b->host[i] = pattern(i, round);
    char *first = b->first->data, *second = b->second->data;
    if (!time_copies(b, first, b->host, HW_CUDA_HOST_TO_DEVICE, 1, &rates->to_gpu, error) ||
        !time_copies(b, second, first, HW_CUDA_DEVICE_TO_DEVICE, ON_GPU_REPEATS, &rates->on_gpu,
                     error))
        return false;
    memset(b->host, 0, b->size);
    if (!time_copies(b, b->host, second, HW_CUDA_DEVICE_TO_HOST, 1, &rates->to_host, error))
        return false;
    for (size_t i = 0; i < words; i++)
        if (b->host[i] != pattern(i, round))
            return hw_fail(error, HW_ERROR_DEVICE, "cuda:%d corrupted a copy near byte %zu",
                           b->gpu->index, i * sizeof *b->host);
    return true;
}

bool hw_measure_copies(int index, size_t size, int rounds, hw_copy_rates *rates, hw_error *error) {
    hw_device *gpu = hw_device_get(index, error);
    hw_device_guard guard;
    if (!gpu || !hw_device_enter(gpu, &guard, error))
        return false;
    hw_spec spec = {.dtype.size = size};
    buffers b = {gpu, size, .first = hw_tensor_allocate(gpu, &spec, error)};
    b.second = b.first ? hw_tensor_allocate(gpu, &spec, error) : NULL;
    void *pinned = NULL;
    bool ok = b.second && HW_CUDA(error, cudaHostAlloc, &pinned, size, 0);
    if (ok) {
        b.host = pinned;
        for (int round = 0; ok && round <= rounds; round++)
            ok = run_round(&b, round, &rates[round > 0 ? round - 1 : 0], error);
        hw_error ignored;
        HW_CUDA(&ignored, cudaStreamSynchronize, gpu->direct_stream);
        HW_CUDA(&ignored, cudaFreeHost, pinned);
    }
    hw_tensor_release(b.first);
    hw_tensor_release(b.second);
    return hw_device_leave(&guard, ok, error);
}
