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

/* Every function pointer in this table is set once hw_runtime_open has succeeded. */
extern hw_cuda_api hw_cuda;

/* Returns whether a CUDA call succeeded. On failure it fills `error` and clears the thread's last
 * CUDA error, which torch would otherwise report as its own. */
bool hw_cuda_check(hw_cuda_result result, const char *function, hw_error *error);
#define HW_CUDA(error, function, ...) hw_cuda_check(hw_cuda.function(__VA_ARGS__), #function, error)

/* None of the next three functions starts CUDA. The first runtime that opens is never replaced. */
bool hw_runtime_is_loaded(const char *library);
/* Loads the driver, and returns the newest major CUDA version that it supports, or 0 on failure. */
int hw_driver_open(hw_error *error);
bool hw_runtime_open(const char *library, hw_error *error);

/* Makes hw_runtime_forked true in every later fork, as if CUDA had already started. Call this
 * before giving another thread work that will start CUDA, because the process may fork before that
 * thread runs. */
void hw_runtime_expect_start(void);
/* Starts CUDA if necessary, and counts the visible GPUs. */
bool hw_runtime_start(int *gpus, hw_error *error);

/* Returns whether this process was forked after CUDA started. In such a child CUDA is unusable, and
 * any lock may stay locked forever. */
bool hw_runtime_forked(void);
/* Fails with an explanation in such a child, and returns true in any other process. */
bool hw_runtime_refuse_fork(hw_error *error);

#endif
