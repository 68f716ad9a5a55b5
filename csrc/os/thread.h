/* Threads, locks and time. */
#ifndef HW_OS_THREAD_H
#define HW_OS_THREAD_H

#include <stdbool.h>

#include "base/status.h"

#ifdef _WIN32
/* SRWLOCK, CONDITION_VARIABLE and HANDLE, spelled out to keep windows.h out of every file. */
typedef void *hw_mutex, *hw_condition, *hw_thread_handle;
#define HW_MUTEX_INIT 0
#else
#include <pthread.h>
typedef pthread_mutex_t hw_mutex;
typedef pthread_cond_t hw_condition;
typedef pthread_t hw_thread_handle;
#define HW_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER
#endif

/* It must not be moved between hw_thread_start and hw_thread_join. */
typedef struct {
    hw_thread_handle handle;
    void (*run)(void *argument);
    void *argument;
} hw_thread;

/* The new thread has a small stack (256 kB) and receives no asynchronous signals. */
hw_status hw_thread_start(hw_thread *thread, void (*run)(void *), void *argument);
/* Starts a thread with the system's default stack, for calls into a vendor's library. */
hw_status hw_thread_start_full_stack(hw_thread *thread, void (*run)(void *), void *argument);
void hw_thread_join(hw_thread *thread);
/* Binds the calling thread to one CPU; false where that is refused (always, on macOS). */
bool hw_thread_pin(int cpu);
void hw_thread_yield(void);

void hw_mutex_init(hw_mutex *mutex);
void hw_mutex_destroy(hw_mutex *mutex);
void hw_mutex_lock(hw_mutex *mutex);
void hw_mutex_unlock(hw_mutex *mutex);

void hw_condition_init(hw_condition *condition);
void hw_condition_destroy(hw_condition *condition);
void hw_condition_wait(hw_condition *condition, hw_mutex *mutex);
/* Returns false after `ns` nanoseconds. Both waits may wake up spuriously. */
bool hw_condition_wait_for(hw_condition *condition, hw_mutex *mutex, int64_t ns);
void hw_condition_signal(hw_condition *condition);
void hw_condition_broadcast(hw_condition *condition);

/* Monotonic time, and the CPU time that the calling thread has used. */
int64_t hw_clock_ns(void);
int64_t hw_thread_cpu_ns(void);
void hw_sleep_ns(int64_t ns);

#endif
