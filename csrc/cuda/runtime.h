/* Loading and starting the CUDA Runtime, and turning its failures into messages.
 *
 * Every function in csrc/cuda may be called from any thread. docs/architecture.md gives the order
 * of the locks. */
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
