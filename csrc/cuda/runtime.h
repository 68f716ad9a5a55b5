/* Loading and starting the CUDA Runtime, and turning its failures into messages.
 *
 * Every function in csrc/cuda may be called from any thread.
 *
 * The order of the locks. A thread that holds one of these may take only those after it:
 *   1. hw_device.ring_lock, held for a whole copy through the ring
 *   2. device.c's start_lock, held while a GPU is set up
 *   3. hw_pool.slow_lock, held across cudaMalloc, cudaFree and device synchronisation
 *   4. any one of hw_pool.lock, hw_device.fence_lock, hw_workers.lock, hw_read_queue.lock,
 *      device.c's settings_lock and runtime.c's lock
 * hw_weight_cache.lock is never held together with any of them, nor across a CUDA call or the
 * release of a tensor. No thread waits for Python's GIL while it holds a lock. */
#ifndef HW_CUDA_RUNTIME_H
#define HW_CUDA_RUNTIME_H

#include <stdbool.h>

#include "base/error.h"
#include "base/sizes.h"
#include "cuda/api.h"

/* Complete once hw_runtime_open has succeeded. */
extern hw_cuda_api hw_cuda;

/* Also clears the thread's last error, which torch would otherwise report as its own. */
bool hw_cuda_check(hw_cuda_result result, const char *function, hw_error *error);
#define HW_CUDA(error, function, ...) hw_cuda_check(hw_cuda.function(__VA_ARGS__), #function, error)

/* None of these starts CUDA. The first runtime that opens is kept for good. */
bool hw_runtime_is_loaded(const char *library);
/* The newest major version of CUDA that the driver runs, or 0. */
int hw_driver_open(hw_error *error);
bool hw_runtime_open(const char *library, hw_error *error);

/* Makes every later fork count as one after the start. Call it before another thread is given work
 * that will start CUDA, since a fork may come before that thread has run. */
void hw_runtime_expect_start(void);
/* Starts CUDA if need be, and counts the visible GPUs. */
bool hw_runtime_start(int *gpus, hw_error *error);

/* Whether this is a child forked after the start. There CUDA is unusable and any lock may be held
 * for ever. */
bool hw_runtime_forked(void);
bool hw_runtime_refuse_fork(hw_error *error);

#endif
