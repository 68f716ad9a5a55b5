/* The system calls with which one process observes others. Only Linux has them; elsewhere each
 * function reports that it knows nothing. */
#ifndef HW_OS_INSPECT_H
#define HW_OS_INSPECT_H

#include "base/root.h"

/* A descriptor that stays open between samples, because opening a file of /proc costs several
 * times as much as reading it again. A zeroed one is closed. */
typedef struct {
    int descriptor;
    bool is_open;
} hw_kept;

/* Raises this process's limit on open files as far as it may. If that is not far, files are opened
 * for each read, so that the descriptors are left for pidfds. */
void hw_os_allow_many_files(void);
/* Reads a whole file of the running machine into `root`'s buffer. If `file` is not open yet, it
 * opens `path`, which is relative to the root. */
hw_status hw_os_read_kept(hw_root *root, hw_kept *file, const char *path);
void hw_os_close_kept(hw_kept *file);

/* A set of processes and descriptors to wait for. */
bool hw_os_open_waiter(hw_kept *waiter);
/* Opens a pidfd for the process, and has `waiter` report `token` once when it ends. Returns
 * HW_OK, HW_ABSENT if the process is gone, or HW_FAILED. */
hw_status hw_os_wait_for_process(const hw_kept *waiter, int64_t pid, void *token, hw_kept *pidfd);
/* Has `waiter` report a NULL token while `descriptor` is readable, or stops that. */
void hw_os_wait_for_input(const hw_kept *waiter, int descriptor, bool wanted);
/* Returns HW_OK and one token, HW_TIMED_OUT or HW_INTERRUPTED. */
hw_status hw_os_wait(const hw_kept *waiter, int64_t timeout_ns, void **token);
/* The wait status of a process that its parent has reaped, from Linux 6.15; else HW_UNKNOWN. */
int64_t hw_os_reaped_status(const hw_kept *pidfd);

/* The unit of the CPU times in /proc/PID/stat. */
int64_t hw_os_tick_ns(void);
/* The present time, on the clock that gives a process's start in that file. */
int64_t hw_os_ticks_since_boot(void);
/* Adds the CPUs on which a thread may run to `cpus`. */
void hw_os_add_affinity(int64_t thread, hw_idset *cpus);
/* The number of a process's descriptors without listing them, from Linux 6.2; else HW_UNKNOWN. */
int64_t hw_os_open_file_count(int64_t pid);
int64_t hw_os_open_file_limit(int64_t pid);
/* Whether a process's descriptor is open for writing. */
bool hw_os_is_open_for_writing(int64_t pid, int64_t descriptor);

/* Holds a process's root folder and its mount namespace open, so that the files that it sees stay
 * within reach after it has ended. That does not stop it from unmounting anything. */
typedef struct {
    hw_kept folder, mounts;
    /* A path that leads to that root folder, or "" for this process's own. */
    char prefix[32];
} hw_view;

/* Replaces the view, unless the process is gone or may not be inspected. */
void hw_os_open_view(hw_view *view, int64_t pid);
void hw_os_close_view(hw_view *view);

/* `modified` is in seconds since 1970. */
typedef struct {
    int64_t device, size, allocated, modified;
} hw_file_facts;

/* `free_bytes` is what an ordinary user may still write. `free_inodes` may be HW_UNKNOWN. */
typedef struct {
    int64_t total_bytes, free_bytes, free_inodes;
} hw_space;

/* These two take absolute paths. The second fails for a file system that is read-only, or has
 * no size, as /proc. */
bool hw_os_file_facts(const char *path, hw_file_facts *facts);
bool hw_os_space(const char *path, hw_space *space);

#endif
