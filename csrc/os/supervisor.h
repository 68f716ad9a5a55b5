/* Runs a job as a child process, so that it behaves as if it had been run in this one's place.
 *
 * `hwcfg run` is three processes in one process group. The supervisor is the original process, and
 * passes on signals and the exit status. The job and the watcher are its children. Only Linux has
 * these functions; elsewhere they fail with ENOSYS or do nothing. */
#ifndef HW_OS_SUPERVISOR_H
#define HW_OS_SUPERVISOR_H

#include <stdbool.h>

/* Replaces the name and the command line that ps and pkill see for this process. */
void hw_process_set_title(const char *title);

/* Blocks all signals and adopts orphans. Both hold until hw_supervisor_leave. */
void hw_supervisor_enter(void);
void hw_supervisor_leave(void);

typedef struct {
    int pid;
    /* The errno if no process could be made, and if the program could not be run in it. */
    int fork_error, exec_error;
} hw_started_job;

/* Runs a program with the signal state that this process had before hw_supervisor_enter. If it
 * starts, this process keeps only standard error of the descriptors that it inherited. */
hw_started_job hw_supervisor_start_job(const char *path, char *const *arguments,
                                       char *const *environment);

/* One process's ends of the pipes between the supervisor and the watcher's signal witness. */
typedef struct {
    int questions, answers;
} hw_witness_pipes;

/* Starts the thread in the watcher that tells the supervisor which signals the watcher also got.
 * It also wakes a supervisor that is stopped while the job is not. */
bool hw_witness_start(int job, int supervisor, hw_witness_pipes pipes);

typedef struct {
    int job;
    /* Without a watcher, this is 0 and the descriptors are -1. */
    int watcher;
    hw_witness_pipes witness;
    /* This pipe gets two int32 for each event: a reaped child's pid and wait status, or 0 and the
     * number of a signal that asks the job to end. */
    int events;
    /* This pipe becomes readable when the watcher has printed its summary. */
    int finished;
    /* Called with the watcher's wait status if it dies, or with -1 if its summary is overdue. */
    void (*on_watcher_lost)(void *context, int status);
    void *context;
} hw_supervision;

/* Passes signals on until the job ends, waits a few seconds at most for the watcher, and returns
 * the job's wait status. */
int hw_supervise(const hw_supervision *supervision);

/* Ends this process with a signal, without a core dump. It returns in a container's first process,
 * which the kernel shields from its own signals. */
void hw_process_die_of(int signal_number);

#endif
