/* Finds the processes of a job, and notices when and how each one ends. */
#ifndef HW_WATCH_TREE_H
#define HW_WATCH_TREE_H

#include "watch/process.h"

/* Further processes are not followed while this many are alive. */
#define HW_MAX_PROCESSES 8192
#define HW_MAX_RANK_VARIABLES 16

/* How the environment and the name show a process's role. hwcfg._watch.roles explains these. */
typedef struct {
    char rank_variables[HW_MAX_RANK_VARIABLES][2][32], worker_name[32];
    int rank_variable_count;
} hw_role_signs;

typedef struct {
    hw_root *root;
    hw_role_signs signs;
    hw_kept waiter, loadavg;
    /* The process that adopts the job's orphans, or NULL. It is not part of the job. */
    hw_process *supervisor;
    /* In the order in which they were found, so a parent comes before its children. */
    hw_process *at[HW_MAX_PROCESSES];
    int count;
    int64_t next_id, first_start_ticks, now_ns;
    /* The number of updates so far, the kernel's latest PID, and the update that first saw it. */
    int64_t updates, last_pid, new_pid_at;
    /* When the watch of a job that was already running began, in ticks since boot, or 0. */
    int64_t attached_ticks;
    /* The first process or a loader worker has ended, a rank has failed, or a signal has ended
     * any process. */
    bool saw_death;
    bool overflowed;
    /* Some process has no pidfd, so its parent may reap it before its status is read. */
    bool may_miss_exits;
    hw_process *slots[1024];
} hw_tree;

/* Starts with the job's first process. Returns false if that is gone. */
bool hw_tree_start(hw_tree *tree, int64_t pid, int64_t supervisor_pid);
void hw_tree_free(hw_tree *tree);

/* Adds the processes in a list of PIDs. This is a hw_children_visitor, whose context is the tree.
 */
void hw_tree_add_children(void *context, hw_process *parent, hw_text pids);
/* Looks for new processes below every process, without reading any counters. */
void hw_tree_discover(hw_tree *tree);
/* Updates every process, and looks for new ones below those that have run. */
void hw_tree_update(hw_tree *tree, int64_t elapsed_ns);
/* Marks a process as ended, and gets its status if that is still to be had. */
void hw_tree_end(hw_tree *tree, hw_process *process);
/* Frees the ended processes that have been reported, once their parents have reaped them. */
void hw_tree_forget_ended(hw_tree *tree);

#endif
