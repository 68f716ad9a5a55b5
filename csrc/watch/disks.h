/* Finds the file systems that a job writes to, and follows the space that is left on them.
 * Every path is looked up through a process of the job, which may have mounts of its own. */
#ifndef HW_WATCH_DISKS_H
#define HW_WATCH_DISKS_H

#include "os/inspect.h"

#define HW_MAX_DISKS 48

typedef struct {
    char *mount_point;
    int64_t device;
    hw_space space;
    /* When `space` was read, how much the job had written by then, and when it may be read next. */
    int64_t read_ns, written_bytes, next_read_ns;
    /* A disk that is not watched is only read while the job writes, to see whether it fills. */
    bool is_watched, is_written, is_readable, needs_report;
} hw_disk;

/* The first disk is /dev/shm. A disk keeps its position, which is its id in the record. */
typedef struct {
    hw_disk at[HW_MAX_DISKS];
    int count;
    hw_view view;
} hw_disks;

/* Looks through this process from now on. Adds /dev/shm, the disk of its working folder, and the
 * local disks that it can write. */
void hw_disks_add_mounts(hw_disks *disks, hw_root *root, int64_t pid);
/* Adds the disks on which the process has files open for writing, network disks included. */
void hw_disks_add_open_files(hw_disks *disks, hw_root *root, int64_t pid);
/* Reads the disks that are due, or all of them after a `death`. `written_bytes` is all that
 * the job has written. */
void hw_disks_read(hw_disks *disks, int64_t written_bytes, bool death);
void hw_disks_free(hw_disks *disks);

/* Calls `found` for each piece of shared memory that torch has sized but not allocated. */
typedef void hw_shortage_visitor(void *context, int64_t pid, int64_t size, int64_t modified);
void hw_disks_find_shortages(hw_disks *disks, hw_root *root, hw_shortage_visitor *found,
                             void *context);

#endif
