#include "decode/sysfs.h"

#include <string.h>

#define CACHE HW_SYS_CPU "/cpu%d/cache/index%d/"

/* For each kind, the CPUs whose cache of that kind is counted already. */
typedef struct {
    hw_idset cpus[HW_CACHE_KINDS];
    bool found[HW_CACHE_KINDS];
} coverage;

/* One cache of one CPU. The size is unknown where another CPU had shown that cache already. */
typedef struct {
    int index;
    hw_cache_kind kind;
    int64_t size;
    hw_idset sharers;
    int sharer_count; /* 0 where they are unknown */
    bool same_sharers_as_next;
} entry;

/* The caches of the last CPU that was read in full. Most CPUs repeat them. */
typedef struct {
    entry at[HW_CACHE_KINDS];
    int count, next_index;
} pattern;

static hw_cache_kind read_kind(hw_root *root, int id, int index, int64_t level) {
    hw_text type = hw_text_trim(hw_root_read(root, CACHE "type", id, index));
    if (hw_text_equals_any_case(type, "Instruction"))
        return hw_cache_kind_of(level, HW_HOLDS_CODE);
    if (hw_text_equals_any_case(type, "Data") || hw_text_equals_any_case(type, "Unified"))
        return hw_cache_kind_of(level, HW_HOLDS_DATA);
    return HW_CACHE_KINDS;
}

static int64_t read_size(hw_root *root, int id, int index) {
    return hw_text_size(hw_root_read(root, CACHE "size", id, index));
}

int hw_sysfs_cache_sharers(hw_root *root, int id, int index, hw_idset *sharers) {
    if (!hw_idset_parse_list(hw_root_read(root, CACHE "shared_cpu_list", id, index), sharers))
        hw_idset_parse_mask(hw_root_read(root, CACHE "shared_cpu_map", id, index), sharers);
    return hw_idset_count(sharers);
}

static void count_cache(hw_root *root, hw_cpu *cpu, coverage *covered, int id, const entry *e) {
    int64_t instances = e->sharer_count > 0 ? 1 : HW_UNKNOWN;
    hw_cache *cache = hw_cpu_add_cache(cpu, (hw_cache){e->kind, e->size, HW_UNKNOWN, instances});
    if (!cache)
        return;
    if (cache->line_bytes == HW_UNKNOWN) {
        int64_t line = hw_root_number(root, CACHE "coherency_line_size", id, e->index);
        cache->line_bytes = line > 0 ? line : HW_UNKNOWN;
    }

    hw_idset sharers = e->sharers;
    hw_idset_add(&sharers, id);
    hw_idset_unite(&covered->cpus[e->kind], &sharers);
    covered->found[e->kind] = true;
    if (e->kind == HW_L1D) {
        hw_idset_intersect(&sharers, &cpu->online);
        HW_FOR_EACH_ID(sharer, &sharers)
            cpu->places[sharer].l1d_kb = (uint32_t)(e->size >> 10);
    }
}

static void read_in_full(hw_root *root, hw_cpu *cpu, coverage *covered, int id, pattern *seen) {
    hw_idset indexes;
    seen->count = 0;
    hw_root_numbered(root, &indexes, "index", HW_SYS_CPU "/cpu%d/cache", id);
    HW_FOR_EACH_ID(index, &indexes) {
        int64_t level = hw_root_number(root, CACHE "level", id, index);
        entry e = {.index = index, .kind = read_kind(root, id, index, level), .size = HW_UNKNOWN};
        seen->next_index = index + 1;
        if (e.kind == HW_CACHE_KINDS || seen->count == HW_CACHE_KINDS)
            continue;
        if (!hw_idset_has(&covered->cpus[e.kind], id)) {
            e.size = read_size(root, id, index);
            e.sharer_count = hw_sysfs_cache_sharers(root, id, index, &e.sharers);
            count_cache(root, cpu, covered, id, &e);
        }
        entry *before = seen->count > 0 ? &seen->at[seen->count - 1] : NULL;
        if (before && e.sharer_count > 0)
            before->same_sharers_as_next =
                memcmp(&before->sharers, &e.sharers, sizeof e.sharers) == 0;
        seen->at[seen->count++] = e;
    }
}

/* A shortcut that reads a third of the files. A CPU repeats the pattern if it has no additional
 * cache, and its caches that are not counted yet have the same sizes and as many sharers. If it
 * does not, this counts nothing and returns false. */
static bool read_as_repeat(hw_root *root, hw_cpu *cpu, coverage *covered, int id, pattern *seen) {
    if (seen->count == 0 || seen->count != seen->next_index)
        return false;
    /* CPUs that share their outermost cache share whatever lies beyond it. */
    if (!hw_idset_has(&covered->cpus[seen->at[seen->count - 1].kind], id) &&
        hw_root_read(root, CACHE "level", id, seen->next_index).data)
        return false;
    bool is_new[HW_CACHE_KINDS + 1] = {0};
    for (int i = seen->count - 1; i >= 0; i--) {
        entry *e = &seen->at[i];
        is_new[i] = !hw_idset_has(&covered->cpus[e->kind], id);
        if (!is_new[i])
            continue;
        if (e->size <= 0 || read_size(root, id, e->index) != e->size)
            return false;
        if (e->same_sharers_as_next && is_new[i + 1])
            e->sharers = e[1].sharers;
        else if (hw_sysfs_cache_sharers(root, id, e->index, &e->sharers) != e->sharer_count)
            return false;
    }
    for (int i = 0; i < seen->count; i++)
        if (is_new[i])
            count_cache(root, cpu, covered, id, &seen->at[i]);
    return true;
}

/* True for the second thread of a core, whose files then need no reading. */
static bool shares_every_cache(const coverage *covered, int id) {
    for (int kind = 0; kind < HW_CACHE_KINDS; kind++)
        if (covered->found[kind] && !hw_idset_has(&covered->cpus[kind], id))
            return false;
    return covered->found[HW_L1D];
}

void hw_sysfs_caches(hw_root *root, hw_cpu *cpu) {
    coverage covered = {0};
    pattern seen = {0};
    HW_FOR_EACH_ID(id, &cpu->online)
        if (!shares_every_cache(&covered, id) && !read_as_repeat(root, cpu, &covered, id, &seen))
            read_in_full(root, cpu, &covered, id, &seen);
}
