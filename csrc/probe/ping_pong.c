/* Member 0 sends the numbers 1, 2, 3, ... and member 1 echoes each one back. Only member 0 decides
 * when to end, and it always sends STOP_MESSAGE, so member 1 is never left sleeping. */
#include "os/process.h"
#include "os/thread.h"
#include "probe/probe.h"

#define STOP_MESSAGE INT64_MAX
#define WARM_UP_ROUNDS 32
/* The numbers of round trips between two checks of the clock. */
#define SPINS_PER_CHECK 256
#define SLEEPS_PER_CHECK 8

typedef struct {
    hw_atomic message;
    char padding[HW_FALSE_SHARING_BYTES - sizeof(hw_atomic)];
} mailbox;

typedef struct {
    mailbox mailboxes[2];
    hw_mutex lock;
    hw_condition arrived[2];
    int64_t rounds;
    bool spin;
} ping_pong_job;

static void send_message(ping_pong_job *job, int to, int64_t message) {
    if (job->spin) {
        hw_atomic_store(&job->mailboxes[to].message, message);
        return;
    }
    hw_mutex_lock(&job->lock);
    hw_atomic_store(&job->mailboxes[to].message, message);
    hw_mutex_unlock(&job->lock);
    hw_condition_signal(&job->arrived[to]);
}

/* Waits for `message` to reach member `at`. Returns false if the probe ended first. */
static inline bool wait_for_message(const hw_member *self, ping_pong_job *job, int at,
                                    int64_t message) {
    const hw_atomic *own = &job->mailboxes[at].message;
    int64_t seen;
    if (job->spin) {
        while ((seen = hw_atomic_load(own)) < message) {
            if (hw_team_stopping(self))
                return false;
        }
    } else {
        hw_mutex_lock(&job->lock);
        while ((seen = hw_atomic_load(own)) < message)
            hw_condition_wait(&job->arrived[at], &job->lock);
        hw_mutex_unlock(&job->lock);
    }
    return seen != STOP_MESSAGE;
}

/* Makes `rounds` round trips, or fewer if `ns` pass first. Returns microseconds per round trip. */
static double time_round_trips(const hw_member *self, ping_pong_job *job, int64_t *last_sent,
                               int64_t rounds, int64_t ns) {
    int64_t per_check = job->spin ? SPINS_PER_CHECK : SLEEPS_PER_CHECK;
    int64_t completed = 0, start_ns = hw_clock_ns(), elapsed_ns, message = *last_sent;
    do {
        int64_t batch = rounds - completed < per_check ? rounds - completed : per_check;
        for (int64_t i = 0; i < batch && !hw_team_stopping(self); i++) {
            send_message(job, 1, ++message);
            wait_for_message(self, job, 0, message);
        }
        completed += batch;
        elapsed_ns = hw_clock_ns() - start_ns;
    } while (completed < rounds && (ns == 0 || elapsed_ns < ns) && !hw_team_stopping(self));
    *last_sent = message;
    return (double)elapsed_ns / 1e3 / (double)completed;
}

static void run(const hw_member *self, void *shared) {
    ping_pong_job *job = shared;
    if (self->index == 1) {
        hw_team_barrier(self);
        hw_team_start_sampling(self);
        for (int64_t message = 1; wait_for_message(self, job, 1, message); message++)
            send_message(job, 0, message);
        hw_team_stop_sampling(self);
        return;
    }
    int64_t last_sent = 0;
    hw_team_barrier(self);
    time_round_trips(self, job, &last_sent, WARM_UP_ROUNDS, 0);
    hw_team_start_sampling(self);
    for (int64_t i = 0; i < self->plan->samples && !hw_team_stopping(self); i++)
        hw_team_record(self,
                       time_round_trips(self, job, &last_sent, job->rounds, self->plan->sample_ns));
    hw_team_stop_sampling(self);
    send_message(job, 1, STOP_MESSAGE);
}

hw_status hw_probe_ping_pong(const hw_probe_plan *plan, bool spin, int64_t rounds,
                             hw_samples *samples) {
    if (plan->threads != 2 || rounds < 1)
        return HW_INVALID;
    ping_pong_job *job = hw_pages_allocate(sizeof *job, false); /* pages are aligned */
    if (!job)
        return HW_NO_MEMORY;
    job->rounds = rounds;
    job->spin = spin;
    hw_mutex_init(&job->lock);
    hw_condition_init(&job->arrived[0]);
    hw_condition_init(&job->arrived[1]);
    hw_status status = hw_team_run(plan, run, job, samples);
    hw_condition_destroy(&job->arrived[1]);
    hw_condition_destroy(&job->arrived[0]);
    hw_mutex_destroy(&job->lock);
    hw_pages_free(job, sizeof *job);
    return status;
}
