#include "probe/team.h"

#include <stdlib.h>

#include "os/thread.h"

#define POLL_INTERVAL_NS INT64_C(20000000)
#define SPINS_PER_YIELD 1024

typedef struct {
    hw_member member;
    hw_thread thread;
    int64_t wall_ns, cpu_ns;
    bool pinned;
    /* The number of calls to hw_team_rate so far, and what this member did in the last one. */
    int64_t rates_taken, start_ns, end_ns;
    double work;
    char padding[HW_FALSE_SHARING_BYTES];
} worker;

struct hw_team {
    hw_atomic stop;
    char stop_padding[HW_FALSE_SHARING_BYTES];
    hw_atomic arrivals;
    char arrivals_padding[HW_FALSE_SHARING_BYTES];
    hw_atomic members_done; /* each member adds 1 per call of hw_team_rate */
    char members_done_padding[HW_FALSE_SHARING_BYTES];
    hw_mutex lock;
    hw_condition released, finished;
    bool may_run, all_started;
    int running;
    hw_member_body *body;
    void *shared;
    hw_samples *samples;
    worker *workers;
};

static void stop_locked(hw_team *team, hw_status reason) {
    if (hw_atomic_load(&team->stop) == HW_OK)
        hw_atomic_store(&team->stop, reason);
}

void hw_team_fail(const hw_member *self, hw_status reason) {
    hw_mutex_lock(&self->team->lock);
    stop_locked(self->team, reason);
    hw_mutex_unlock(&self->team->lock);
}

bool hw_team_barrier(const hw_member *self) {
    int64_t threads = self->plan->threads;
    /* The count of arrivals never resets, so the barrier opens at each multiple of `threads`. */
    int64_t opens_at = (hw_atomic_add(&self->team->arrivals, 1) + threads - 1) / threads * threads;
    for (unsigned spins = 1; hw_atomic_load(&self->team->arrivals) < opens_at; spins++) {
        if (hw_team_stopping(self))
            return false;
        /* A member that has not arrived yet may be waiting for this same CPU. */
        if (spins % SPINS_PER_YIELD == 0)
            hw_thread_yield();
        hw_spin_hint();
    }
    return !hw_team_stopping(self);
}

void hw_team_start_sampling(const hw_member *self) {
    worker *own = &self->team->workers[self->index];
    own->wall_ns = hw_clock_ns();
    own->cpu_ns = hw_thread_cpu_ns();
}

void hw_team_stop_sampling(const hw_member *self) {
    worker *own = &self->team->workers[self->index];
    own->cpu_ns = hw_thread_cpu_ns() - own->cpu_ns;
    own->wall_ns = hw_clock_ns() - own->wall_ns;
}

double hw_team_rate(const hw_member *self, int64_t ns,
                    hw_slice (*run_slice)(const hw_member *self, void *context), void *context) {
    hw_team *team = self->team;
    worker *own = &team->workers[self->index];
    if (!hw_team_barrier(self))
        return 0;
    int64_t all_done = ++own->rates_taken * self->plan->threads;
    bool done = false;
    own->work = 0;
    own->start_ns = hw_clock_ns();
    do {
        hw_slice slice = run_slice(self, context);
        own->work += slice.work;
        own->end_ns = hw_clock_ns();
        if (!done && own->end_ns - own->start_ns > ns && slice.may_end) {
            done = true;
            hw_atomic_add(&team->members_done, 1);
        }
    } while (hw_atomic_load(&team->members_done) < all_done && !hw_team_stopping(self));
    if (!hw_team_barrier(self) || self->index != 0)
        return 0;

    double work = 0;
    int64_t start_ns = own->start_ns, end_ns = own->end_ns;
    for (const worker *each = own; each < own + self->plan->threads; each++) {
        work += each->work;
        start_ns = each->start_ns < start_ns ? each->start_ns : start_ns;
        end_ns = each->end_ns > end_ns ? each->end_ns : end_ns;
    }
    return work / (double)(end_ns - start_ns);
}

void hw_team_record(const hw_member *self, double sample) {
    hw_samples *samples = self->team->samples;
    if (samples->kept_count == 0 || sample < samples->least)
        samples->least = sample;
    if (samples->kept_count == 0 || sample > samples->most)
        samples->most = sample;
    if (samples->kept_count < HW_KEPT_SAMPLES)
        samples->kept[samples->kept_count++] = sample;
}

static void run_member(void *argument) {
    worker *own = argument;
    hw_team *team = own->member.team;
    hw_mutex_lock(&team->lock);
    while (!team->may_run)
        hw_condition_wait(&team->released, &team->lock);
    hw_mutex_unlock(&team->lock);

    if (team->all_started) {
        int cpu = own->member.plan->cpus[own->member.index];
        own->pinned = cpu >= 0 && hw_thread_pin(cpu);
        team->body(&own->member, team->shared);
    }

    hw_mutex_lock(&team->lock);
    if (--team->running == 0)
        hw_condition_signal(&team->finished);
    hw_mutex_unlock(&team->lock);
}

/* Waits for the workers, and stops them on an interrupt or a timeout. It counts its waits instead
 * of reading the clock, so a process that was suspended does not time out when it resumes. */
static void supervise_locked(hw_team *team, const hw_probe_plan *plan) {
    for (int64_t waited_ns = 0; team->running > 0;) {
        if (!hw_condition_wait_for(&team->finished, &team->lock, POLL_INTERVAL_NS))
            waited_ns += POLL_INTERVAL_NS;
        if (team->running == 0 || hw_atomic_load(&team->stop) != HW_OK)
            continue;
        hw_mutex_unlock(&team->lock);
        bool interrupted = plan->interrupted && plan->interrupted(plan->context);
        hw_mutex_lock(&team->lock);
        if (interrupted)
            stop_locked(team, HW_INTERRUPTED);
        else if (waited_ns >= plan->timeout_ns)
            stop_locked(team, HW_TIMED_OUT);
    }
}

hw_status hw_team_run(const hw_probe_plan *plan, hw_member_body *body, void *shared,
                      hw_samples *samples) {
    *samples = (hw_samples){.pinned = true};
    if (plan->threads < 1 || plan->samples < 1 || plan->sample_ns < 0)
        return HW_INVALID;
    hw_team team = {.body = body, .shared = shared, .samples = samples};
    team.workers = calloc((size_t)plan->threads, sizeof *team.workers);
    if (!team.workers)
        return HW_NO_MEMORY;
    hw_mutex_init(&team.lock);
    hw_condition_init(&team.released);
    hw_condition_init(&team.finished);

    int started = 0;
    for (; started < plan->threads; started++) {
        worker *next = &team.workers[started];
        next->member = (hw_member){&team, plan, &team.stop, started};
        if (hw_thread_start(&next->thread, run_member, next) != HW_OK)
            break;
    }
    hw_mutex_lock(&team.lock);
    team.all_started = started == plan->threads;
    if (!team.all_started)
        stop_locked(&team, HW_DENIED);
    team.running = started;
    team.may_run = true;
    hw_condition_broadcast(&team.released);
    supervise_locked(&team, plan);
    hw_mutex_unlock(&team.lock);

    for (int i = 0; i < started; i++) {
        worker *done = &team.workers[i];
        hw_thread_join(&done->thread);
        samples->pinned = samples->pinned && done->pinned;
        if (i == 0 || done->wall_ns - done->cpu_ns > samples->wall_ns - samples->cpu_ns) {
            samples->wall_ns = done->wall_ns;
            samples->cpu_ns = done->cpu_ns;
        }
    }
    hw_condition_destroy(&team.finished);
    hw_condition_destroy(&team.released);
    hw_mutex_destroy(&team.lock);
    free(team.workers);
    return (hw_status)hw_atomic_load(&team.stop);
}
