#define _GNU_SOURCE
#include "os/linux/job_group.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "os/linux/stat_field.h"

/* For a stopped process, recent kernels show here the signal that stopped it. */
#define EXIT_CODE_FIELD 52

static bool leads_group(void) {
    return getpgrp() == getpid();
}

bool hw_job_has_split_group(int job) {
    return leads_group() && getpgid(job) == job;
}

int hw_job_terminal_open(void) {
    return leads_group() ? open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
}

static bool is_terminal_stop(long signal_number) {
    return signal_number == SIGTTIN || signal_number == SIGTTOU;
}

/* The terminal stops a whole group, but `timeout` itself ignores that. */
static bool first_child_waits_for_terminal(int job) {
    char path[64], children[16] = "", code[16];
    snprintf(path, sizeof path, "/proc/%d/task/%d/children", job, job);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    int child = read(file, children, sizeof children - 1) > 0 ? (int)strtol(children, NULL, 10) : 0;
    close(file);
    return child > 0 && getpgid(child) == job &&
           hw_stat_field(child, EXIT_CODE_FIELD, code, sizeof code) &&
           is_terminal_stop(strtol(code, NULL, 10));
}

bool hw_job_terminal_hand_over(int terminal, int job, int stop_signal) {
    if (terminal < 0 || !hw_job_has_split_group(job) || tcgetpgrp(terminal) != getpgrp())
        return false;
    if (!is_terminal_stop(stop_signal) && !first_child_waits_for_terminal(job))
        return false;
    return tcsetpgrp(terminal, job) == 0 && killpg(job, SIGCONT) == 0;
}
