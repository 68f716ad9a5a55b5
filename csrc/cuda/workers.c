#include "cuda/workers.h"

#include <stdlib.h>

#include "os/atomic.h"
#include "os/thread.h"

/* Copies come in bursts, so a thread spins for this long before it sleeps. Waking a sleeping thread
 * takes about as long. */
#define SPIN_NS 100000

typedef struct {
    hw_workers *workers;
    hw_thread thread;
    hw_condition wake;
    hw_atomic wakeups; /* how often this thread has been woken */
    int worker;
} pool_thread;

struct hw_workers {
    hw_mutex lock;
    hw_condition all_done;
    hw_worker_task task; /* NULL between jobs */
    void *job;
    hw_atomic working;
    bool stopping;
    int thread_count;
    pool_thread threads[];
};

static void spin_until(const hw_atomic *value, int64_t low, int64_t high) {
    int64_t deadline = hw_clock_ns() + SPIN_NS;
    for (;;) {
        int64_t now = hw_atomic_load(value);
        if ((now >= low && now <= high) || hw_clock_ns() > deadline)
            return;
        hw_spin_hint();
    }
}

static void worker_loop(void *argument) {
    pool_thread *self = argument;
    hw_workers *workers = self->workers;
    int64_t handled = 0;
    for (bool stopping = false; !stopping;) {
        spin_until(&self->wakeups, handled + 1, INT64_MAX);
        hw_mutex_lock(&workers->lock);
        while (hw_atomic_load(&self->wakeups) == handled && !workers->stopping)
            hw_condition_wait(&self->wake, &workers->lock);
        handled = hw_atomic_load(&self->wakeups);
        hw_worker_task task = workers->task;
        void *job = workers->job;
        if (task) {
            hw_atomic_add(&workers->working, 1);
            hw_mutex_unlock(&workers->lock);
            task(job, self->worker);
            hw_mutex_lock(&workers->lock);
            if (hw_atomic_add(&workers->working, -1) == 0)
                hw_condition_signal(&workers->all_done);
        }
        stopping = workers->stopping;
        hw_mutex_unlock(&workers->lock);
    }
}

hw_workers *hw_workers_create(int size) {
    hw_workers *workers = calloc(1, sizeof *workers + (size_t)(size - 1) * sizeof(pool_thread));
    if (!workers)
        return NULL;
    hw_mutex_init(&workers->lock);
    hw_condition_init(&workers->all_done);
    for (; workers->thread_count < size - 1; workers->thread_count++) {
        pool_thread *next = &workers->threads[workers->thread_count];
        next->workers = workers;
        next->worker = workers->thread_count + 1;
        hw_condition_init(&next->wake);
        if (hw_thread_start_full_stack(&next->thread, worker_loop, next) != HW_OK) {
            hw_condition_destroy(&next->wake);
            break;
        }
    }
    return workers;
}

void hw_workers_destroy(hw_workers *workers) {
    hw_mutex_lock(&workers->lock);
    workers->stopping = true;
    hw_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->thread_count; i++) {
        hw_condition_signal(&workers->threads[i].wake);
        hw_thread_join(&workers->threads[i].thread);
        hw_condition_destroy(&workers->threads[i].wake);
    }
    hw_condition_destroy(&workers->all_done);
    hw_mutex_destroy(&workers->lock);
    free(workers);
}

void hw_workers_run(hw_workers *workers, int wanted, hw_worker_task task, void *job) {
    int woken = wanted - 1 < workers->thread_count ? wanted - 1 : workers->thread_count;
    if (woken <= 0) {
        task(job, 0);
        return;
    }
    hw_mutex_lock(&workers->lock);
    workers->task = task;
    workers->job = job;
    for (int i = 0; i < woken; i++)
        hw_atomic_add(&workers->threads[i].wakeups, 1);
    hw_mutex_unlock(&workers->lock);
    for (int i = 0; i < woken; i++)
        hw_condition_signal(&workers->threads[i].wake);

    task(job, 0);

    spin_until(&workers->working, 0, 0);
    hw_mutex_lock(&workers->lock);
    workers->task = NULL;
    while (hw_atomic_load(&workers->working) > 0)
        hw_condition_wait(&workers->all_done, &workers->lock);
    hw_mutex_unlock(&workers->lock);
}
