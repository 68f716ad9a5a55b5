#include "os/process.h"
#include "probe/probe.h"
#include "probe/product.h"

/* A call of a kernel then lasts 10 to 100 microseconds, and verifying it adds under 1%. */
#define STEPS 4096
#define TRIAL_ROUNDS 3
#define TRIAL_NS 50000
/* A later candidate must be this much faster, so that noise does not decide between equals. */
#define WINNING_MARGIN 1.02

typedef struct {
    hw_product *products;
    size_t count, chosen;
} compute_job;

static hw_slice multiply_slice(const hw_member *self, void *context) {
    const hw_product *product = context;
    if (!hw_product_run(product))
        hw_team_fail(self, HW_FAILED);
    return (hw_slice){product->operations, true};
}

/* Finds the fastest kernel by trial, which also serves as the warm-up. The widest is not always
 * the fastest: a Xeon with one AVX-512 pipeline does the same work with AVX2 at a higher clock.
 * The first candidate runs last, because wide instructions lower the clock for some time after. */
static void choose_kernel(const hw_member *self, compute_job *job) {
    double best = 0;
    for (size_t i = job->count; i-- > 0;) {
        for (int round = 0; round < TRIAL_ROUNDS; round++) {
            double rate = hw_team_rate(self, TRIAL_NS, multiply_slice, &job->products[i]);
            rate *= i == 0 ? WINNING_MARGIN : 1;
            if (self->index == 0 && rate > best) {
                best = rate;
                job->chosen = i;
            }
        }
    }
}

static void run(const hw_member *self, void *shared) {
    compute_job *job = shared;
    choose_kernel(self, job);
    if (!hw_team_barrier(self))
        return;
    hw_product *product = &job->products[job->chosen];
    hw_team_start_sampling(self);
    for (int64_t i = 0; i < self->plan->samples && !hw_team_stopping(self); i++) {
        double rate = hw_team_rate(self, self->plan->sample_ns, multiply_slice, product);
        if (self->index == 0)
            hw_team_record(self, rate);
    }
    hw_team_stop_sampling(self);
}

hw_status hw_probe_compute(const hw_probe_plan *plan, const hw_multiplier *const *candidates,
                           size_t count, hw_samples *samples, size_t *chosen) {
    if (count < 1 || count > HW_MAX_MULTIPLIERS)
        return HW_INVALID;
    size_t size = count * sizeof(hw_product);
    compute_job job = {.products = hw_pages_allocate(size, false), .count = count};
    if (!job.products)
        return HW_NO_MEMORY;
    for (size_t i = 0; i < count; i++)
        hw_product_prepare(&job.products[i], candidates[i], STEPS);
    hw_status status = hw_team_run(plan, run, &job, samples);
    *chosen = job.chosen;
    hw_pages_free(job.products, size);
    return status;
}
