/* Decodes the files that describe one Linux process, in /proc/PID. */
#ifndef HW_DECODE_PROCESS_H
#define HW_DECODE_PROCESS_H

#include "base/status.h"
#include "base/text.h"

/* No counter that is decoded here exceeds this, so sums of them cannot overflow. */
#define HW_MAX_COUNTER (INT64_C(1) << 58)

typedef struct {
    char name[64], state;
    /* The process is a fork that has not run another program. */
    bool forked;
    /* Its main thread has begun to exit, so its memory and cgroup may already be gone. */
    bool exiting;
    /* `faults` is minor plus major. `ticks` is the CPU time of all its threads, and `child_ticks`
     * that of the children that it has reaped. */
    int64_t parent, faults, ticks, child_ticks, threads, start_ticks, resident_pages;
    /* The wait status, once the state is 'Z'. The kernel shows 0 to a reader without permission. */
    int64_t exit_status;
} hw_process_stat;

/* Each of these returns false, and leaves its results alone, if the text is absent or malformed. */
bool hw_decode_stat(hw_text text, hw_process_stat *stat);
/* `mapped` counts the resident pages of files and shared memory. */
bool hw_decode_statm(hw_text text, int64_t *anonymous_pages, int64_t *mapped_pages);
bool hw_decode_schedstat(hw_text text, int64_t *run_ns, int64_t *wait_ns);
/* The bytes that passed through read() and write(), whether or not they reached a disk. */
bool hw_decode_io(hw_text text, int64_t *read_bytes, int64_t *written_bytes);
/* Gets the anonymous memory, and the part of it that no other process shares. */
bool hw_decode_smaps_rollup(hw_text text, int64_t *anonymous_bytes, int64_t *private_bytes);

/* The value of a variable in an environment if it is a number below 2**31, or else HW_UNKNOWN. */
int64_t hw_environ_number(hw_text environment, const char *name);
/* Whether the kernel function in `wchan` is a timed sleep or a wait for a socket or FUSE. An idle
 * loader worker waits in poll() instead. */
bool hw_waits_for_data(hw_text wchan);

#endif
