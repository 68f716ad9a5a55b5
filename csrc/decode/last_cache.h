/* Which CPUs share a last-level cache, from Linux's sys/. */
#ifndef HW_DECODE_LAST_CACHE_H
#define HW_DECODE_LAST_CACHE_H

#include "base/root.h"

/* For each CPU in `cpus`, stores an id of its last-level cache in `caches[cpu]`: the number of the
 * first CPU that shares that cache, or -1 if it is unknown. */
void hw_sysfs_last_caches(hw_root *root, const hw_idset *cpus, int32_t caches[HW_MAX_IDS]);

#endif
