/* Runs a probe on a team of worker threads. The calling thread only supervises them, so it is never
 * pinned and can always be interrupted. */
#ifndef HW_PROBE_TEAM_H
#define HW_PROBE_TEAM_H

#include <stdbool.h>
#include <stddef.h>

#include "base/status.h"
#include "os/atomic.h"

/* Two values this far apart share neither a cache line nor a prefetched pair of lines. */
#define HW_FALSE_SHARING_BYTES 128
#define HW_KEPT_SAMPLES 64

/* Where a probe runs, how long it samples and what stops it early. */
typedef struct {
    const int *cpus; /* each thread's CPU; a negative number leaves that thread unpinned */
    int threads;
    int64_t samples;
    int64_t sample_ns;
    int64_t timeout_ns;
    bool (*interrupted)(void *context); /* polled by the calling thread every 20 ms; optional */
    void *context;
} hw_probe_plan;

typedef struct {
    double kept[HW_KEPT_SAMPLES]; /* the first samples */
    int kept_count;
    double least, most; /* the minimum and maximum of all samples, kept or not */
    /* Wall time and CPU time during sampling, for the thread that spent longest off its CPU. */
    int64_t wall_ns, cpu_ns;
    bool pinned; /* whether every thread was pinned */
} hw_samples;

typedef struct hw_team hw_team;

/* One thread's view of its team. */
typedef struct {
    hw_team *team;
    const hw_probe_plan *plan;
    const hw_atomic *stop; /* nonzero once the probe must end; check it every few milliseconds */
    int index;
} hw_member;

typedef void hw_member_body(const hw_member *self, void *shared);

/* Runs `body` on every thread, or on none if one cannot start. No thread outlives the call. */
hw_status hw_team_run(const hw_probe_plan *plan, hw_member_body *body, void *shared,
                      hw_samples *samples);

/* Spins until all members have arrived. Returns false if the probe must end. */
bool hw_team_barrier(const hw_member *self);
/* Ends the probe. hw_team_run returns the first reason that any member gave. */
void hw_team_fail(const hw_member *self, hw_status reason);
/* These two calls mark the interval that `wall_ns` and `cpu_ns` measure. */
void hw_team_start_sampling(const hw_member *self);
void hw_team_stop_sampling(const hw_member *self);

/* What one short piece of work did. */
typedef struct {
    double work;
    bool may_end; /* whether the member's part of a sample may end after this slice */
} hw_slice;

/* Takes one sample of a rate, and must be called by every member. They all repeat `run_slice` until
 * each has run for `ns` and may end. Members that finish early keep going, so that the load stays
 * constant. Returns the total work per nanosecond to member 0, and 0 to the others. */
double hw_team_rate(const hw_member *self, int64_t ns,
                    hw_slice (*run_slice)(const hw_member *self, void *context), void *context);
/* Adds a sample. Only member 0 may call this. */
void hw_team_record(const hw_member *self, double sample);

static inline bool hw_team_stopping(const hw_member *self) {
    return hw_atomic_load(self->stop) != 0;
}

#endif
