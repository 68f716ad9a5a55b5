#include "os/process.h"
#include "os/thread.h"
#include "probe/probe.h"

/* The amounts of work between two checks of the clock or the stop flag. */
#define LOADS_PER_CHECK 4096
#define LINES_PER_CHECK 65536

typedef struct {
    size_t lines, line;
} latency_job;

static unsigned bits_for(uint64_t lines) {
    unsigned bits = 1;
    while (((lines - 1) >> bits) != 0)
        bits++;
    return bits;
}

/* A full-period linear congruential generator visits all 2^bits numbers in one cycle. Its low bits
 * are predictable, so the high half is XORed into the low half before and after each step. That XOR
 * is its own inverse, so the result is still one cycle, and so is skipping the numbers past the
 * end. Unlike a shuffle, this lets the chain be written in address order, which is several times
 * faster. */
static uint64_t next_line(uint64_t index, uint64_t lines, unsigned bits) {
    uint64_t mask = (UINT64_C(1) << bits) - 1;
    unsigned half = (bits + 1) / 2;
    uint64_t state = index ^ (index >> half);
    do {
        state = (state * UINT64_C(0x9e3779b97f4a7c15) + UINT64_C(0x2545f4914f6cdd1d)) & mask;
        index = state ^ (state >> half);
    } while (index >= lines);
    return index;
}

uint64_t hw_chase_next(uint64_t index, uint64_t lines) {
    return next_line(index, lines, bits_for(lines));
}

/* Stores in each cache line a pointer to the next line of the cycle. */
static bool link_lines(const hw_member *self, const latency_job *work, char *data) {
    size_t lines = work->lines, line = work->line;
    unsigned bits = bits_for(lines);
    for (size_t i = 0; i < lines; i++) {
        if (i % LINES_PER_CHECK == 0 && hw_team_stopping(self))
            return false;
        *(void **)(data + i * line) = data + next_line(i, lines, bits) * line;
    }
    return true;
}

/* Follows the chain for one sample's time, and returns nanoseconds per load. */
static double chase(const hw_member *self, void **position) {
    void *at = *position;
    int64_t loads = 0, start_ns = hw_clock_ns(), elapsed_ns;
    do {
        for (int i = 0; i < LOADS_PER_CHECK; i++)
            at = *(void *volatile *)at;
        loads += LOADS_PER_CHECK;
        elapsed_ns = hw_clock_ns() - start_ns;
    } while (elapsed_ns <= self->plan->sample_ns && !hw_team_stopping(self));
    *position = at;
    return (double)elapsed_ns / (double)loads;
}

static void run(const hw_member *self, void *shared) {
    const latency_job *work = shared;
    size_t size = work->lines * work->line;
    size_t mapped = size < HW_PADDED_BYTES ? HW_PADDED_BYTES : size;
    void *data = hw_pages_allocate(mapped, true);
    if (!data) {
        hw_team_fail(self, HW_NO_MEMORY);
    } else if (link_lines(self, work, data)) {
        void *position = data;
        chase(self, &position); /* warms the caches and the TLB */
        hw_team_start_sampling(self);
        for (int64_t i = 0; i < self->plan->samples && !hw_team_stopping(self); i++)
            hw_team_record(self, chase(self, &position));
        hw_team_stop_sampling(self);
    }
    hw_pages_free(data, mapped);
}

hw_status hw_probe_latency(const hw_probe_plan *plan, size_t size, size_t line,
                           hw_samples *samples) {
    if (plan->threads != 1 || line < sizeof(void *) || (line & (line - 1)) != 0 || size < line)
        return HW_INVALID;
    latency_job work = {.lines = size / line, .line = line};
    return hw_team_run(plan, run, &work, samples);
}
