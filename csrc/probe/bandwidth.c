#include <stdlib.h>

#include "os/process.h"
#include "probe/probe.h"

/* A thread checks the clock and the stop flag after each slice of this size. */
#define SLICE_BYTES ((size_t)4 << 20)
#define TRIAL_ROUNDS 3
#define TRIALS_PER_SAMPLE_TIME 5

static const int stream_counts[] = {1, 2, 4, 8};

/* One thread's part of the buffer, and its progress through that part. */
typedef struct {
    char *data;
    size_t size, next_offset;
    uint64_t first_word;
    char padding[HW_FALSE_SHARING_BYTES];
} buffer_part;

typedef struct {
    const hw_kernel *kernel;
    buffer_part *parts;
    int streams;
} bandwidth_job;

/* How one thread reads during one sample. */
typedef struct {
    const hw_kernel *kernel;
    buffer_part *part;
    int streams;
    bool whole_passes;
    size_t began_at;
} reading;

static size_t min_size(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Fills the buffer with consecutive 64-bit numbers. No two pages are then identical, so a
 * hypervisor cannot merge them, and the sum of any range is known in advance. */
static bool fill(const hw_member *self, const buffer_part *own) {
    uint64_t *words = (uint64_t *)own->data, first = own->first_word;
    size_t count = own->size / 8;
    for (size_t at = 0; at < count;) {
        if (hw_team_stopping(self))
            return false;
        for (size_t end = min_size(at + SLICE_BYTES / 8, count); at < end; at++)
            words[at] = first + at;
    }
    return true;
}

static uint64_t expected_sum(const buffer_part *own, size_t offset, size_t size) {
    uint64_t count = size / 8;
    return count * (own->first_word + offset / 8) + count / 2 * (count - 1);
}

/* The stride is an odd number of blocks, so that the streams map to different cache sets. */
static size_t stride_for(size_t size, int streams) {
    if (streams == 1)
        return HW_READ_BLOCK;
    return ((size / HW_READ_BLOCK + (size_t)streams - 1) / (size_t)streams | 1) * HW_READ_BLOCK;
}

/* Reads and verifies one slice: part of a large buffer, or many passes over a small one. */
static hw_slice read_slice(const hw_member *self, void *context) {
    const reading *how = context;
    buffer_part *own = how->part;
    size_t size = min_size(own->size - own->next_offset, SLICE_BYTES);
    size_t passes = own->size < SLICE_BYTES ? SLICE_BYTES / own->size : 1;
    size_t stride = stride_for(size, how->streams);
    uint64_t sum = how->kernel->read(own->data + own->next_offset, size, stride, passes);
    if (sum != passes * expected_sum(own, own->next_offset, size))
        hw_team_fail(self, HW_FAILED);
    own->next_offset = (own->next_offset + size) % own->size;
    bool may_end = !how->whole_passes || own->next_offset == how->began_at;
    return (hw_slice){(double)(size * passes), may_end};
}

/* Takes one sample in GB/s, as hw_team_rate does. With `whole_passes`, every thread finishes a pass
 * over its buffer. */
static double read_together(const hw_member *self, const bandwidth_job *work, int streams,
                            int64_t ns, bool whole_passes) {
    buffer_part *own = &work->parts[self->index];
    reading how = {work->kernel, own, streams, whole_passes, own->next_offset};
    return hw_team_rate(self, ns, read_slice, &how);
}

/* Finds the fastest number of interleaved streams by trial, which also serves as the warm-up. One
 * stream leaves some prefetchers idle and too many thrash them, and the best number depends on the
 * CPU and on the cache level being read. */
static void choose_streams(const hw_member *self, bandwidth_job *work) {
    int64_t ns = self->plan->sample_ns / TRIALS_PER_SAMPLE_TIME;
    double rates[HW_COUNT(stream_counts)] = {0}, slowest[HW_COUNT(stream_counts)] = {0};
    for (int round = 0; round < TRIAL_ROUNDS; round++) {
        for (size_t i = 0; i < HW_COUNT(stream_counts); i++) {
            double rate = read_together(self, work, stream_counts[i], ns, false);
            rates[i] += rate;
            slowest[i] = round == 0 || rate < slowest[i] ? rate : slowest[i];
        }
    }
    /* Each count's slowest round is dropped, because the thread may have been preempted. */
    size_t best = 0;
    for (size_t i = 1; i < HW_COUNT(stream_counts); i++) {
        if (rates[i] - slowest[i] > rates[best] - slowest[best])
            best = i;
    }
    if (self->index == 0)
        work->streams = stream_counts[best];
}

static void measure(const hw_member *self, bandwidth_job *work) {
    choose_streams(self, work);
    if (!hw_team_barrier(self))
        return;
    hw_team_start_sampling(self);
    for (int64_t i = 0; i < self->plan->samples && !hw_team_stopping(self); i++) {
        double rate = read_together(self, work, work->streams, self->plan->sample_ns, true);
        if (self->index == 0)
            hw_team_record(self, rate);
    }
    hw_team_stop_sampling(self);
}

/* Each thread maps and writes its part after being pinned, so the pages are on its NUMA node. */
static void run(const hw_member *self, void *shared) {
    bandwidth_job *work = shared;
    buffer_part *own = &work->parts[self->index];
    bool padded = self->plan->threads == 1 && own->size < HW_PADDED_BYTES;
    size_t mapped = padded ? HW_PADDED_BYTES : own->size;
    own->data = hw_pages_allocate(mapped, true);
    if (!own->data)
        hw_team_fail(self, HW_NO_MEMORY);
    else if (fill(self, own))
        measure(self, work);
    hw_pages_free(own->data, mapped);
}

hw_status hw_probe_bandwidth(const hw_probe_plan *plan, const hw_kernel *kernel, size_t size,
                             hw_samples *samples, int *streams) {
    if (plan->threads < 1 || size / (size_t)plan->threads < HW_READ_BLOCK)
        return HW_INVALID;
    bandwidth_job work = {.kernel = kernel,
                          .parts = calloc((size_t)plan->threads, sizeof(buffer_part))};
    if (!work.parts)
        return HW_NO_MEMORY;
    size_t part_size = size / (size_t)plan->threads / HW_READ_BLOCK * HW_READ_BLOCK;
    for (int i = 0; i < plan->threads; i++)
        work.parts[i] = (buffer_part){.size = part_size, .first_word = 1 + (uint64_t)i * part_size};
    hw_status status = hw_team_run(plan, run, &work, samples);
    *streams = work.streams;
    free(work.parts);
    return status;
}
