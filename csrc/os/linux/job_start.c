/* Starts the job with the signal state and the descriptors that this process was given. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/supervisor.h"

/* Without /proc, descriptors are tried one by one up to this number. */
#define MAX_UNLISTED_DESCRIPTOR 4096

static sigset_t original_mask;
static struct sigaction original_sigchld;

void hw_supervisor_enter(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &original_mask);
    /* While SIGCHLD is ignored, the kernel discards the exit status of every child. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &original_sigchld);
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
}

void hw_supervisor_leave(void) {
    prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0);
    sigaction(SIGCHLD, &original_sigchld, NULL);
    sigprocmask(SIG_SETMASK, &original_mask, NULL);
}

static void undo_pythons_signal_actions(void) {
    /* Python ignores these two as it starts, and keeps no note of what they were before. */
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    /* Its handler would swallow a Ctrl-C that comes just before the exec. */
    struct sigaction interrupt;
    if (sigaction(SIGINT, NULL, &interrupt) == 0 && interrupt.sa_handler != SIG_IGN)
        signal(SIGINT, SIG_DFL);
}

/* A descriptor that came through an exec cannot have FD_CLOEXEC, and all of Python's own do. */
static void close_if_inherited(int descriptor) {
    if (descriptor > STDERR_FILENO && fcntl(descriptor, F_GETFD) == 0)
        close(descriptor);
}

/* A pipe's other end sees EOF or SIGPIPE only once every copy of the job's end is closed. */
static void release_inherited_descriptors(void) {
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    DIR *listing = opendir("/proc/self/fd");
    if (listing) {
        for (struct dirent *entry; (entry = readdir(listing));)
            close_if_inherited((int)strtol(entry->d_name, NULL, 10));
        closedir(listing);
    } else {
        for (int descriptor = 0; descriptor < MAX_UNLISTED_DESCRIPTOR; descriptor++)
            close_if_inherited(descriptor);
    }
    /* Otherwise, a file opened later would become a standard stream. */
    int null;
    do
        null = open("/dev/null", O_RDWR);
    while (null >= 0 && null <= STDERR_FILENO);
    if (null >= 0)
        close(null);
}

hw_started_job hw_supervisor_start_job(const char *path, char *const *arguments,
                                       char *const *environment) {
    int failure[2], parent_death_signal = 0;
    if (pipe2(failure, O_CLOEXEC) != 0)
        return (hw_started_job){.fork_error = errno};
    prctl(PR_GET_PDEATHSIG, &parent_death_signal, 0, 0, 0);
    hw_started_job job = {.pid = fork()};
    if (job.pid == 0) {
        /* A launcher asked that the job die with it, and SIGKILL cannot be passed on. */
        if (parent_death_signal == SIGKILL)
            prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);
        undo_pythons_signal_actions();
        hw_supervisor_leave();
        execve(path, arguments, environment);
        int error = errno;
        _exit(write(failure[1], &error, sizeof error) < 0);
    }
    if (job.pid < 0)
        job.fork_error = errno;
    close(failure[1]);
    if (read(failure[0], &job.exec_error, sizeof job.exec_error) > 0)
        waitpid(job.pid, NULL, 0);
    close(failure[0]);
    if (!job.fork_error && !job.exec_error)
        release_inherited_descriptors();
    return job;
}
