/* Measures the bandwidth of the bus and of a GPU's own memory, without any staging buffers. */
#ifndef HW_CUDA_BANDWIDTH_H
#define HW_CUDA_BANDWIDTH_H

#include "cuda/runtime.h"

/* Bytes copied per nanosecond, which is GB/s. */
typedef struct {
    double to_gpu, on_gpu, to_host;
} hw_copy_rates;

/* Each round copies a new pattern of `size` bytes from pinned memory to the GPU, then within the
 * GPU, then back, and fails unless the pattern arrives intact. An extra warm-up round runs
 * first. */
bool hw_measure_copies(int index, size_t size, int rounds, hw_copy_rates *rates, hw_error *error);

#endif
