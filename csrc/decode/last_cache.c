#include "decode/last_cache.h"

#include "decode/sysfs.h"

/* The kernel numbers a CPU's caches from the innermost outward. */
static int last_index(hw_root *root, int id) {
    hw_idset indexes;
    int last = -1;
    hw_root_numbered(root, &indexes, "index", HW_SYS_CPU "/cpu%d/cache", id);
    HW_FOR_EACH_ID(index, &indexes)
        last = index;
    return last;
}

void hw_sysfs_last_caches(hw_root *root, const hw_idset *cpus, int32_t caches[HW_MAX_IDS]) {
    HW_FOR_EACH_ID(id, cpus)
        caches[id] = -1;
    HW_FOR_EACH_ID(id, cpus) {
        hw_idset sharers;
        int index = caches[id] < 0 ? last_index(root, id) : -1;
        if (index < 0 || hw_sysfs_cache_sharers(root, id, index, &sharers) == 0)
            continue;
        hw_idset_intersect(&sharers, cpus);
        HW_FOR_EACH_ID(sharer, &sharers)
            caches[sharer] = id;
    }
}
