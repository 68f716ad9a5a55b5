#define _GNU_SOURCE
#include "os/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#define NS_PER_SECOND INT64_C(1000000000)
#define SMALL_STACK ((size_t)256 << 10)
#define MIN_FULL_STACK ((size_t)2 << 20) /* macOS and musl default to far less */

static struct timespec to_timespec(int64_t ns) {
    return (struct timespec){.tv_sec = (time_t)(ns / NS_PER_SECOND),
                             .tv_nsec = (long)(ns % NS_PER_SECOND)};
}

static int64_t read_clock(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static void *thread_main(void *context) {
    const hw_thread *thread = context;
    thread->run(thread->argument);
    return NULL;
}

static hw_status start(hw_thread *thread, void (*run)(void *), void *argument, bool small_stack) {
    thread->run = run;
    thread->argument = argument;

    /* The new thread inherits this mask. Fault signals stay unblocked for crash handlers. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    size_t usual = 0;
    pthread_attr_getstacksize(&attributes, &usual);
    if (small_stack || usual < MIN_FULL_STACK)
        pthread_attr_setstacksize(&attributes, small_stack ? SMALL_STACK : MIN_FULL_STACK);
    int error = pthread_create(&thread->handle, &attributes, thread_main, thread);
    /* Thread-local storage comes out of the stack, and some processes have more than fits. */
    if (error == EINVAL)
        error = pthread_create(&thread->handle, NULL, thread_main, thread);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error ? HW_FAILED : HW_OK;
}

hw_status hw_thread_start(hw_thread *thread, void (*run)(void *), void *argument) {
    return start(thread, run, argument, true);
}

hw_status hw_thread_start_full_stack(hw_thread *thread, void (*run)(void *), void *argument) {
    return start(thread, run, argument, false);
}

void hw_thread_join(hw_thread *thread) {
    pthread_join(thread->handle, NULL);
}

void hw_thread_yield(void) {
    sched_yield();
}

void hw_mutex_init(hw_mutex *mutex) {
    pthread_mutex_init(mutex, NULL);
}

void hw_mutex_destroy(hw_mutex *mutex) {
    pthread_mutex_destroy(mutex);
}

void hw_mutex_lock(hw_mutex *mutex) {
    pthread_mutex_lock(mutex);
}

void hw_mutex_unlock(hw_mutex *mutex) {
    pthread_mutex_unlock(mutex);
}

void hw_condition_init(hw_condition *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void hw_condition_destroy(hw_condition *condition) {
    pthread_cond_destroy(condition);
}

void hw_condition_wait(hw_condition *condition, hw_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}

bool hw_condition_wait_for(hw_condition *condition, hw_mutex *mutex, int64_t ns) {
#ifdef __APPLE__
    struct timespec span = to_timespec(ns);
    return pthread_cond_timedwait_relative_np(condition, mutex, &span) == 0;
#else
    struct timespec deadline = to_timespec(hw_clock_ns() + ns);
    return pthread_cond_timedwait(condition, mutex, &deadline) == 0;
#endif
}

void hw_condition_signal(hw_condition *condition) {
    pthread_cond_signal(condition);
}

void hw_condition_broadcast(hw_condition *condition) {
    pthread_cond_broadcast(condition);
}

int64_t hw_clock_ns(void) {
#ifdef __APPLE__
    return read_clock(CLOCK_UPTIME_RAW); /* CLOCK_MONOTONIC counts whole microseconds there */
#else
    return read_clock(CLOCK_MONOTONIC);
#endif
}

int64_t hw_thread_cpu_ns(void) {
    return read_clock(CLOCK_THREAD_CPUTIME_ID);
}

void hw_sleep_ns(int64_t ns) {
    struct timespec left = to_timespec(ns);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}
