#include "os/thread.h"

#include <process.h>

#include "os/windows/win32.h"

#define NS_PER_SECOND INT64_C(1000000000)
#define NS_PER_MS INT64_C(1000000)
#define STACK_BYTES (256u << 10)

_Static_assert(sizeof(hw_mutex) == sizeof(SRWLOCK), "os/thread.h spells this type out");
_Static_assert(sizeof(hw_condition) == sizeof(CONDITION_VARIABLE), "and this one");

static DWORD to_ms(int64_t ns) {
    int64_t ms = ns / NS_PER_MS + (ns % NS_PER_MS > 0);
    return ms <= 0 ? 0 : ms < INFINITE ? (DWORD)ms : INFINITE - 1;
}

static unsigned __stdcall thread_main(void *context) {
    const hw_thread *thread = context;
    thread->run(thread->argument);
    return 0;
}

static hw_status start(hw_thread *thread, void (*run)(void *), void *argument, bool small_stack) {
    thread->run = run;
    thread->argument = argument;
    thread->handle = (HANDLE)_beginthreadex(NULL, small_stack ? STACK_BYTES : 0, thread_main,
                                            thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread->handle ? HW_OK : HW_FAILED;
}

hw_status hw_thread_start(hw_thread *thread, void (*run)(void *), void *argument) {
    return start(thread, run, argument, true);
}

hw_status hw_thread_start_full_stack(hw_thread *thread, void (*run)(void *), void *argument) {
    return start(thread, run, argument, false);
}

void hw_thread_join(hw_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
}

bool hw_thread_pin(int cpu) {
    if (cpu < 0 || cpu / 64 >= GetActiveProcessorGroupCount())
        return false;
    GROUP_AFFINITY only = {.Mask = (KAFFINITY)1 << cpu % 64, .Group = (WORD)(cpu / 64)};
    return SetThreadGroupAffinity(GetCurrentThread(), &only, NULL);
}

void hw_thread_yield(void) {
    SwitchToThread();
}

void hw_mutex_init(hw_mutex *mutex) {
    InitializeSRWLock((SRWLOCK *)mutex);
}

void hw_mutex_destroy(hw_mutex *mutex) {
    (void)mutex;
}

void hw_mutex_lock(hw_mutex *mutex) {
    AcquireSRWLockExclusive((SRWLOCK *)mutex);
}

void hw_mutex_unlock(hw_mutex *mutex) {
    ReleaseSRWLockExclusive((SRWLOCK *)mutex);
}

void hw_condition_init(hw_condition *condition) {
    InitializeConditionVariable((CONDITION_VARIABLE *)condition);
}

void hw_condition_destroy(hw_condition *condition) {
    (void)condition;
}

void hw_condition_wait(hw_condition *condition, hw_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

bool hw_condition_wait_for(hw_condition *condition, hw_mutex *mutex, int64_t ns) {
    return SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, to_ms(ns),
                                     0);
}

void hw_condition_signal(hw_condition *condition) {
    WakeConditionVariable((CONDITION_VARIABLE *)condition);
}

void hw_condition_broadcast(hw_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

int64_t hw_clock_ns(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    int64_t ticks = now.QuadPart, per_second = frequency.QuadPart;
    return ticks / per_second * NS_PER_SECOND + ticks % per_second * NS_PER_SECOND / per_second;
}

static int64_t to_ns(FILETIME time) {
    return ((int64_t)time.dwHighDateTime << 32 | time.dwLowDateTime) * 100;
}

int64_t hw_thread_cpu_ns(void) {
    FILETIME created, ended, kernel, user;
    bool known = GetThreadTimes(GetCurrentThread(), &created, &ended, &kernel, &user);
    return known ? to_ns(kernel) + to_ns(user) : 0;
}

void hw_sleep_ns(int64_t ns) {
    Sleep(to_ms(ns));
}
