/* Follows the counters of one process of the job. */
#ifndef HW_WATCH_PROCESS_H
#define HW_WATCH_PROCESS_H

#include "decode/process.h"
#include "decode/sample.h"
#include "os/inspect.h"

typedef enum {
    HW_STAT_FILE,
    HW_SCHEDSTAT_FILE,
    HW_STATM_FILE,
    HW_IO_FILE,
    HW_CHILDREN_FILE,
    HW_WCHAN_FILE,
    HW_PROCESS_FILE_COUNT
} hw_process_file;

typedef struct hw_process hw_process;
struct hw_process {
    int64_t pid;
    /* The process that started this one, until it is forgotten. */
    hw_process *parent;
    /* The next process in the same slot of the table of PIDs. */
    hw_process *next_in_slot;
    hw_kept pidfd, files[HW_PROCESS_FILE_COUNT];
    hw_process_sample sample;

    /* The kernel's counters at the last reading. The first two are the main thread's. */
    int64_t run_ns, wait_ns, read_bytes, written_bytes, anonymous_bytes, mapped_bytes;
    hw_process_stat stat;
    /* The totals in `sample` before they are rounded. */
    int64_t total_main_ns, total_wait_ns;
    /* What the last reading added to those totals. */
    int64_t new_cpu_ms, new_wait_ns, new_read_bytes, new_written_bytes, new_child_ticks;
    /* The CPU ticks of ended children that were counted already, but are not yet in `child_ticks`.
     * A parent's counters of bytes take in its children's in the same way. */
    int64_t counted_ticks, counted_read_bytes, counted_written_bytes;

    /* The name of its executable. The kernel names a script's process after the script instead. */
    char program[32];
    bool is_worker, has_ended, may_inspect;
    /* It has run since its details were last read; they were read in this sample; and it had to
     * wait for a CPU much of the time. */
    bool has_run, is_active, was_kept_waiting;
    int wait_samples;
    /* How many times in a row its environment was empty or unreadable. */
    int empty_environments;
    int64_t pages_at_statm, children_read_at;
    /* The kernel does not give the number of its open files. */
    bool must_list_files;
    bool opens_more_files;
    /* Its name changed or it ran another program since it was last reported. */
    bool needs_report;
    bool is_exit_reported;
    int64_t parent_id, rank, rank_source, seen_ns, exit_ns, exit_status;

    /* For a fork: the anonymous memory that it shared with its parent at first, and the job's
     * memory and its own faults when its pages were last walked. */
    int64_t inherited_bytes, walked_at_bytes, walked_at_faults;
    int fruitless_walks;

    /* From the last look at its other threads: when that was, their total wait until then, and the
     * nanoseconds that they wait per millisecond. */
    int64_t threads_read_ns, threads_wait_ns, threads_wait_rate;
    /* Its totals when its CPUs were last looked up, and when its open files were. */
    int64_t cpu_ms_at_affinity, written_at_disk_search;
    int disk_searches;
    /* The CPUs on which those threads may run, or NULL. */
    hw_idset *thread_cpus;
};

/* Returns a new process, or NULL if it is gone. If it started before `watched_since`, in ticks
 * since boot, its counters start from their present values instead of from zero. */
hw_process *hw_process_open(hw_root *root, int64_t pid, int64_t watched_since);
void hw_process_free(hw_process *process);

/* The text is valid until the root's next read. */
hw_text hw_process_read(hw_process *process, hw_root *root, hw_process_file which);
/* Returns false if the process is gone. */
bool hw_process_read_stat(hw_process *process, hw_root *root, hw_process_stat *stat);
/* Updates `sample` with what happened in the last `elapsed_ns`. The details of a process
 * that matters little are read only if they are due. Returns false if it has ended. */
bool hw_process_update(hw_process *process, hw_root *root, int64_t elapsed_ns, bool is_due);

/* The rest cost far more, and are rationed by the caller. */

/* Counts the open files by listing them, for kernels that do not give their number. */
void hw_process_list_open_files(hw_process *process, hw_root *root);
/* Walks a fork's page tables to find how many of its parent's pages it has copied. */
void hw_process_walk_pages(hw_process *process, hw_root *root);
/* Reads the threads other than the main one, and passes each one's children to `found`. */
typedef void hw_children_visitor(void *context, hw_process *parent, hw_text pids);
void hw_process_read_threads(hw_process *process, hw_root *root, int64_t now_ns,
                             hw_children_visitor *found, void *context);

#endif
