#include "decode/zfs.h"

/* A row is "c_min    4    2147483648", with the type of the value in the middle. */
static int64_t row(hw_text rows, const char *name) {
    hw_text rest = hw_text_field(rows, name, ' '), type;
    hw_text_word(&rest, &type);
    return hw_text_number(rest);
}

int64_t hw_zfs_evictable(hw_root *root) {
    /* The ghost lists have similar rows, but they only track data that has already been evicted. */
    static const char *const lists[] = {
        "anon_evictable_data",     "anon_evictable_metadata",     "mru_evictable_data",
        "mru_evictable_metadata",  "mfu_evictable_data",          "mfu_evictable_metadata",
        "uncached_evictable_data", "uncached_evictable_metadata",
    };
    hw_text rows = hw_root_read(root, "proc/spl/kstat/zfs/arcstats");
    int64_t size = row(rows, "size"), least = row(rows, "c_min"), evictable = 0;
    if (least < 0 || size <= least)
        return 0;
    for (size_t i = 0; i < HW_COUNT(lists); i++) {
        int64_t bytes = row(rows, lists[i]), room = size - least - evictable;
        if (bytes > 0)
            evictable += bytes < room ? bytes : room;
    }
    return evictable;
}
