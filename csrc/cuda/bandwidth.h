/* What the bus and a GPU's own memory can carry, apart from any staging. */
#ifndef HW_CUDA_BANDWIDTH_H
#define HW_CUDA_BANDWIDTH_H

#include "cuda/runtime.h"

/* Bytes copied per nanosecond, which is GB/s. */
typedef struct {
    double to_gpu, on_gpu, to_host;
} hw_copy_rates;

/* Each round sends a new pattern of `size` bytes from pinned memory to the GPU, across it and back,
 * and fails unless it arrives intact. One more round comes first, to warm up. */
bool hw_measure_copies(int index, size_t size, int rounds, hw_copy_rates *rates, hw_error *error);

#endif
