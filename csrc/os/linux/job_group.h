/* Looks after a job that makes itself the leader of a process group, as `timeout` does.
 *
 * Run in the place of a supervisor that leads its group, the job would have stayed in that group.
 * So the group's signals and its terminal still belong to the job. */
#ifndef HW_OS_LINUX_JOB_GROUP_H
#define HW_OS_LINUX_JOB_GROUP_H

#include <stdbool.h>

bool hw_job_has_split_group(int job);

/* Returns a descriptor of the controlling terminal, or -1 if there is none for the job to miss. */
int hw_job_terminal_open(void);

/* If the supervisor's group has the terminal, and the job or one of its children was stopped for
 * using it from the job's own group, gives that group the terminal and continues it.
 * `stop_signal` is the signal that stopped the job itself, or 0. */
bool hw_job_terminal_hand_over(int terminal, int job, int stop_signal);

#endif
