/* Stands in for the supervisor on macOS and Windows, where `hwcfg run` only runs the command. */
#include "os/supervisor.h"

#ifndef __linux__
#include <errno.h>

void hw_process_set_title(const char *title) {
    (void)title;
}

void hw_supervisor_enter(void) {
}

void hw_supervisor_leave(void) {
}

hw_started_job hw_supervisor_start_job(const char *path, char *const *arguments,
                                       char *const *environment) {
    (void)path, (void)arguments, (void)environment;
    return (hw_started_job){.fork_error = ENOSYS};
}

bool hw_witness_start(int job, int supervisor, hw_witness_pipes pipes) {
    (void)job, (void)supervisor, (void)pipes;
    return false;
}

int hw_supervise(const hw_supervision *supervision) {
    (void)supervision;
    return -1;
}

void hw_process_die_of(int signal_number) {
    (void)signal_number;
}
#endif
