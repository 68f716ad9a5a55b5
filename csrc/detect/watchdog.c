#include "detect/watchdog.h"

#include <stdlib.h>
#include <string.h>

#include "os/atomic.h"
#include "os/files.h"
#include "os/process.h"
#include "os/thread.h"

#define POLL_NS INT64_C(50000000)
#define RETRY_NS INT64_C(1000000000)
/* A program that keeps asking a dead driver must not fill up with threads. */
#define MAX_STUCK 32

typedef struct job {
    void (*work)(hw_root *root, void *data);
    void (*discard)(void *data);
    void *data;
    hw_thread thread;
    hw_mutex lock;
    hw_condition finished;
    bool done;
    struct job *next;
} job;

/* Guards `abandoned` and `gave_up_at`. It is taken before a job's lock, and never held during a
 * driver call. */
static hw_mutex lock = HW_MUTEX_INIT;
static job *abandoned;
static int64_t gave_up_at;
static hw_atomic calls;

/* The abandoned threads do not exist in the child. */
static void after_fork(void) {
    hw_mutex_init(&lock);
    abandoned = NULL;
    gave_up_at = 0;
}

static job *new_job(const hw_watched_call *call) {
    job *made = calloc(1, sizeof *made);
    void *data = malloc(call->size);
    if (!made || !data) {
        free(made);
        free(data);
        return NULL;
    }
    made->work = call->work;
    made->discard = call->discard;
    made->data = memcpy(data, call->data, call->size);
    hw_mutex_init(&made->lock);
    hw_condition_init(&made->finished);
    return made;
}

static void free_job(job *old) {
    hw_condition_destroy(&old->finished);
    hw_mutex_destroy(&old->lock);
    free(old->data);
    free(old);
}

static void run_job(void *argument) {
    job *mine = argument;
    hw_root root = {0};
    if (hw_os_open_root(&root, NULL) == HW_OK)
        mine->work(&root, mine->data);
    hw_root_close(&root);
    hw_mutex_lock(&mine->lock);
    mine->done = true;
    hw_condition_signal(&mine->finished);
    hw_mutex_unlock(&mine->lock);
}

static bool done_within(job *awaited, int64_t ns) {
    hw_mutex_lock(&awaited->lock);
    if (!awaited->done && ns > 0)
        hw_condition_wait_for(&awaited->finished, &awaited->lock, ns);
    bool done = awaited->done;
    hw_mutex_unlock(&awaited->lock);
    return done;
}

/* Frees the abandoned jobs that have ended, and counts the others. */
static int count_stuck(void) {
    int stuck = 0;
    for (job **link = &abandoned; *link;) {
        job *old = *link;
        if (done_within(old, 0)) {
            *link = old->next;
            hw_thread_join(&old->thread);
            if (old->discard)
                old->discard(old->data);
            free_job(old);
        } else {
            link = &old->next;
            stuck++;
        }
    }
    return stuck;
}

/* How long to wait for the next call. A script makes several calls in a row, so after a recent
 * timeout the wait is short instead of the whole timeout each time. */
static int64_t time_allowed(int64_t timeout_ns) {
    hw_mutex_lock(&lock);
    int stuck = count_stuck();
    bool recent = stuck > 0 && gave_up_at != 0 && hw_clock_ns() - gave_up_at < timeout_ns;
    hw_mutex_unlock(&lock);
    if (stuck >= MAX_STUCK)
        return 0;
    return recent && timeout_ns > RETRY_NS ? RETRY_NS : timeout_ns;
}

static hw_status wait_for(job *awaited, int64_t ns, const hw_watched_call *call) {
    int64_t deadline = hw_clock_ns() + ns;
    for (int64_t left = ns; left > 0; left = deadline - hw_clock_ns()) {
        if (done_within(awaited, left < POLL_NS ? left : POLL_NS))
            return HW_OK;
        if (call->interrupted(call->context))
            return HW_INTERRUPTED;
    }
    return done_within(awaited, 0) ? HW_OK : HW_TIMED_OUT;
}

static void abandon(job *stuck, bool waited_in_full) {
    hw_mutex_lock(&lock);
    stuck->next = abandoned;
    abandoned = stuck;
    if (waited_in_full)
        gave_up_at = hw_clock_ns();
    hw_mutex_unlock(&lock);
}

hw_status hw_watchdog_run(const hw_watched_call *call) {
    if (hw_atomic_add(&calls, 1) == 1)
        hw_process_after_fork(after_fork);
    int64_t allowed = time_allowed(call->timeout_ns);
    if (allowed == 0)
        return HW_TIMED_OUT;
    job *mine = new_job(call);
    if (!mine)
        return HW_NO_MEMORY;

    if (hw_thread_start_full_stack(&mine->thread, run_job, mine) == HW_OK) {
        hw_status status = wait_for(mine, allowed, call);
        if (status != HW_OK) {
            abandon(mine, status == HW_TIMED_OUT && allowed == call->timeout_ns);
            return status;
        }
        hw_thread_join(&mine->thread);
    } else {
        /* A process at its limit of threads still gets its answer, though with no deadline. */
        run_job(mine);
    }
    memcpy(call->data, mine->data, call->size);
    free_job(mine);
    return HW_OK;
}
