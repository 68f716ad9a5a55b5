/* A CUDA Runtime that does the worst that NVIDIA's contract allows.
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

/* For the tests. */

enum { SIM_DEVICE_BLOCKS, SIM_DEVICE_BYTES, SIM_PINNED_BLOCKS, SIM_STREAMS, SIM_EVENTS, SIM_KINDS };
long long sim_ledger(int kind);
/* The first violation since this was last called, or NULL. */
const char *sim_take_violation(void);
/* The bytes that each GPU can still give out, as if others held the rest; -1 for all. */
void sim_limit_memory(long long bytes);

/* Within the library, where one lock covers each call. */

extern long long sim_totals[SIM_KINDS];

/* Takes the lock, and sim_end gives it back and sets the thread's last error. */
cudaError_t sim_begin(const char *function, bool needs_context);
cudaError_t sim_end(cudaError_t result);
cudaError_t sim_violate(const char *what);

#define SIM_RUN(needs_context, expression)                                                         \
    cudaError_t refusal = sim_begin(__func__, needs_context);                                      \
    return sim_end(refusal ? refusal : (expression))

/* 0, or the error of a call that CUDA calls potentially unsafe during a capture. */
cudaError_t sim_refuse_unsafe_call(void);
/* The same for a call that synchronises the current device, which no capture mode allows. */
cudaError_t sim_refuse_device_wait(void);
/* Fails the stream's capture and gives `error`; 0 if the stream is not being captured. */
cudaError_t sim_refuse_if_captured(cudaStream_t stream, cudaError_t error);

/* SIM_RUN for a call that one of the above may refuse. */
#define SIM_RUN_UNLESS(capture_error, expression)                                                  \
    cudaError_t refusal = sim_begin(__func__, true);                                               \
    refusal = refusal ? refusal : (capture_error);                                                 \
    return sim_end(refusal ? refusal : (expression))

#define SIM_PAGEABLE (-1)
#define SIM_PINNED (-2)
#define SIM_STRADDLING (-3)
/* The device that holds the whole range, or one of the three above. */
int sim_place_of(const void *start, size_t size);
void sim_move(char *to, const char *from, size_t size);
bool sim_queued_work_touches(const void *start, size_t size);

#endif
