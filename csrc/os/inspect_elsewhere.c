/* os/inspect.h for the systems on which hwcfg cannot watch a job. */
#include "os/inspect.h"

#ifndef __linux__

void hw_os_allow_many_files(void) {
}

hw_status hw_os_read_kept(hw_root *root, hw_kept *file, const char *path) {
    (void)root, (void)file, (void)path;
    return HW_ABSENT;
}

void hw_os_close_kept(hw_kept *file) {
    (void)file;
}

bool hw_os_open_waiter(hw_kept *waiter) {
    (void)waiter;
    return false;
}

hw_status hw_os_wait_for_process(const hw_kept *waiter, int64_t pid, void *token, hw_kept *pidfd) {
    (void)waiter, (void)pid, (void)token, (void)pidfd;
    return HW_FAILED;
}

void hw_os_wait_for_input(const hw_kept *waiter, int descriptor, bool wanted) {
    (void)waiter, (void)descriptor, (void)wanted;
}

hw_status hw_os_wait(const hw_kept *waiter, int64_t timeout_ns, void **token) {
    (void)waiter, (void)timeout_ns, (void)token;
    return HW_TIMED_OUT;
}

int64_t hw_os_reaped_status(const hw_kept *pidfd) {
    (void)pidfd;
    return HW_UNKNOWN;
}

int64_t hw_os_tick_ns(void) {
    return 0;
}

int64_t hw_os_ticks_since_boot(void) {
    return 0;
}

void hw_os_add_affinity(int64_t thread, hw_idset *cpus) {
    (void)thread, (void)cpus;
}

int64_t hw_os_open_file_count(int64_t pid) {
    (void)pid;
    return HW_UNKNOWN;
}

int64_t hw_os_open_file_limit(int64_t pid) {
    (void)pid;
    return HW_UNKNOWN;
}

bool hw_os_is_open_for_writing(int64_t pid, int64_t descriptor) {
    (void)pid, (void)descriptor;
    return false;
}

void hw_os_open_view(hw_view *view, int64_t pid) {
    (void)view, (void)pid;
}

void hw_os_close_view(hw_view *view) {
    (void)view;
}

bool hw_os_file_facts(const char *path, hw_file_facts *facts) {
    (void)path, (void)facts;
    return false;
}

bool hw_os_space(const char *path, hw_space *space) {
    (void)path, (void)space;
    return false;
}

#endif
