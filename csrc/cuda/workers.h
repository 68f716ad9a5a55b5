/* A thread pool that serves one caller at a time. Starting threads for each copy would take longer
 * than copying a typical weight. */
#ifndef HW_CUDA_WORKERS_H
#define HW_CUDA_WORKERS_H

typedef struct hw_workers hw_workers;

/* A task takes work from `job` until none is left. Each thread has its own `worker` index, and the
 * calling thread's is 0. */
typedef void (*hw_worker_task)(void *job, int worker);

/* Creates a pool of `size` workers, counting the caller. It has fewer if the OS refuses threads. */
hw_workers *hw_workers_create(int size);
void hw_workers_destroy(hw_workers *workers);
/* Runs `task` on the caller and on up to `wanted` - 1 threads, and waits for it. A thread that
 * wakes after the work is done skips it. */
void hw_workers_run(hw_workers *workers, int wanted, hw_worker_task task, void *job);

#endif
