/* A simulated CUDA Runtime that behaves as inconveniently as NVIDIA's documentation allows.
 *
 * Device addresses fault when the host touches them, and new memory is poisoned. A queued copy runs
 * only when something waits for it, pageable memory included. cudaFree synchronises nothing. What
 * would be undefined on a GPU is recorded as a violation, which fails the test. A call that
 * is illegal while a graph is captured fails, and so does the capture. */
#ifndef SIM_RUNTIME_H
#define SIM_RUNTIME_H

#include <cuda_runtime_api.h>
#include <stdbool.h>

#include "sim/context.h"

/* Functions that the tests call. */

enum { SIM_DEVICE_BLOCKS, SIM_DEVICE_BYTES, SIM_PINNED_BLOCKS, SIM_STREAMS, SIM_EVENTS, SIM_KINDS };
long long sim_ledger(int kind);
/* Returns the first violation since the last call to this function, or NULL. */
const char *sim_take_violation(void);
/* Limits each GPU's free memory, as if other processes used the rest. -1 removes the limit. */
void sim_limit_memory(long long bytes);

/* The library's internals. One lock is held for the whole of each API call. */

extern long long sim_totals[SIM_KINDS];

/* sim_begin takes the lock. sim_end releases it, and sets the thread's last error. */
cudaError_t sim_begin(const char *function, bool needs_context);
cudaError_t sim_end(cudaError_t result);
cudaError_t sim_violate(const char *what);

#define SIM_RUN(needs_context, expression)                                                         \
    cudaError_t refusal = sim_begin(__func__, needs_context);                                      \
    return sim_end(refusal ? refusal : (expression))

/* Returns the error for a call that CUDA deems potentially unsafe during a capture, or 0. */
cudaError_t sim_refuse_unsafe_call(void);
/* Returns the error for a call that synchronizes the current device during a capture, or 0. No
 * capture mode allows such a call. */
cudaError_t sim_refuse_device_wait(void);
/* If the stream is being captured, invalidates the capture and returns `error`. Otherwise returns
 * 0. */
cudaError_t sim_refuse_if_captured(cudaStream_t stream, cudaError_t error);

/* Like SIM_RUN, for a call that one of the sim_refuse functions may reject. */
#define SIM_RUN_UNLESS(capture_error, expression)                                                  \
    cudaError_t refusal = sim_begin(__func__, true);                                               \
    refusal = refusal ? refusal : (capture_error);                                                 \
    return sim_end(refusal ? refusal : (expression))

#define SIM_PAGEABLE (-1)
#define SIM_PINNED (-2)
#define SIM_STRADDLING (-3)
/* Returns the device that contains the whole range, or one of the three constants above. */
int sim_place_of(const void *start, size_t size);
void sim_move(char *to, const char *from, size_t size);
bool sim_queued_work_touches(const void *start, size_t size);

#endif
