/* Which CPUs share a last-level cache, from Linux's sys/. */
#ifndef HW_DECODE_LAST_CACHE_H
#define HW_DECODE_LAST_CACHE_H

#include "base/root.h"

/* Names each of these CPUs' last-level cache after its first CPU, or -1 where it is unknown.
 * `caches` is indexed by CPU number. */
void hw_sysfs_last_caches(hw_root *root, const hw_idset *cpus, int32_t caches[HW_MAX_IDS]);

#endif
