/* The host's memory, and how much of it this process may use under its limits. */
#ifndef HW_DECODE_MEMORY_H
#define HW_DECODE_MEMORY_H

#include "base/raw.h"
#include "base/root.h"

/* All sizes are in bytes, or HW_UNKNOWN. */
typedef struct {
    int64_t total, available, limit, usable, usable_available, shm;
    /* `shared` is the limit on all of the node's processes together, and `own` is the limit on each
     * process. `usable` is the smaller of the two. */
    int64_t shared, own;
    /* How much more memory can be made resident: `usable_available`, ignoring the rlimits. */
    int64_t resident_available;
    /* The reserved huge-page pool, which ordinary allocations cannot use. */
    int64_t huge_pages;
    /* The part of `total` that is the GPUs' own memory. */
    int64_t cards;
    /* True if `cards` may be too high because NVIDIA's driver has not been asked yet. */
    bool needs_driver;
} hw_memory;

/* Returns a hw_raw_memory whose values are all unknown. */
hw_raw_memory hw_raw_memory_unknown(void);
hw_memory hw_memory_from_raw(const hw_raw_memory *raw);
/* Reads the rlimits from proc/self/limits, for a replayed root where getrlimit cannot be called. */
void hw_linux_resource_limits(hw_root *root, hw_raw_memory *raw);
/* Overrides `raw` with proc/meminfo, subtracts the memory that this process cannot use as ordinary
 * RAM, and applies every rlimit and cgroup limit. */
hw_memory hw_memory_from_linux(hw_root *root, hw_raw_memory raw, bool ask_driver);
/* Applies one more limit that a node's processes share. `used` may be HW_UNKNOWN. */
void hw_memory_add_limit(hw_memory *memory, int64_t limit, int64_t used);

/* A cgroup's own memory limit, or HW_UNKNOWN if it has none. */
int64_t hw_group_memory_limit(hw_root *root, const char *folder, bool v2);
/* A cgroup's memory use, minus the file cache that the kernel would drop to make room. */
int64_t hw_group_memory_used(hw_root *root, const char *folder, bool v2);
/* Also gets the part of that use which is tmpfs and shared memory. */
int64_t hw_group_memory_used_and_shared(hw_root *root, const char *folder, bool v2,
                                        int64_t *shared);

#endif
