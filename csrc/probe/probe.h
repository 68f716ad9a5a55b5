/* Microbenchmarks of memory, arithmetic and threads. Each returns HW_OK, or one of these errors:
 *   HW_INVALID                    a size or count is out of range
 *   HW_NO_MEMORY, HW_DENIED       the system refused memory, or a thread
 *   HW_INTERRUPTED, HW_TIMED_OUT  the plan's callback or timeout stopped the probe
 *   HW_FAILED                     the data read back, or the result of arithmetic, is wrong */
#ifndef HW_PROBE_PROBE_H
#define HW_PROBE_PROBE_H

#include "probe/kernel.h"
#include "probe/multiplier.h"
#include "probe/team.h"

/* A single-threaded probe maps at least this much, which is one huge page. Even a small buffer is
 * then physically contiguous, and spreads evenly over the cache's sets. */
#define HW_PADDED_BYTES ((size_t)2 << 20)

/* Measures read bandwidth. Samples are in GB/s, summed over all threads. The threads divide `size`
 * bytes between them, rounded down to whole blocks, and each reads all of its part at least once
 * per sample. `streams` receives the number of interleaved streams that was fastest in a trial. */
hw_status hw_probe_bandwidth(const hw_probe_plan *plan, const hw_kernel *kernel, size_t size,
                             hw_samples *samples, int *streams);

/* Measures the peak rate of multiply-adds. Samples are in billions of operations a second, summed
 * over all threads. `chosen` receives the index of the candidate that was fastest in a trial. */
hw_status hw_probe_compute(const hw_probe_plan *plan, const hw_multiplier *const *candidates,
                           size_t count, hw_samples *samples, size_t *chosen);

/* Measures load latency on one thread. Samples are nanoseconds per dependent load. `line` is the
 * cache line size, and must be a power of two. */
hw_status hw_probe_latency(const hw_probe_plan *plan, size_t size, size_t line,
                           hw_samples *samples);
/* Returns the cache line after `index` in a pseudorandom cycle through all `lines` lines. */
uint64_t hw_chase_next(uint64_t index, uint64_t lines);

/* Measures the round-trip time between two threads. Samples are microseconds per round trip. A
 * sample ends after `rounds` round trips, or after the plan's `sample_ns` unless that is 0. */
hw_status hw_probe_ping_pong(const hw_probe_plan *plan, bool spin, int64_t rounds,
                             hw_samples *samples);

#endif
