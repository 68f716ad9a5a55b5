#include "decode/surroundings.h"

#include <stdlib.h>
#include <string.h>

#include "decode/cgroup.h"
#include "decode/limits.h"
#include "decode/memory.h"
#include "decode/process.h"
#include "decode/zfs.h"

static int64_t field(hw_text lines, const char *name) {
    return hw_text_number(hw_text_field(lines, name, ' '));
}

static int64_t capped_sum(int64_t total, int64_t rise) {
    return rise < HW_MAX_COUNTER - total ? total + rise : HW_MAX_COUNTER;
}

/* Returns how much the counter has risen since its last reading. */
static int64_t advance(hw_counter *counter, int64_t value) {
    if (value < 0)
        return 0;
    int64_t rise = counter->has_last && value > counter->last ? value - counter->last : 0;
    *counter = (hw_counter){value, capped_sum(counter->total, rise), true};
    return rise;
}

/* Returns the counter's total, or HW_UNKNOWN if it cannot be read now. */
static int64_t total_of(hw_counter *counter, int64_t value) {
    advance(counter, value);
    return value < 0 ? HW_UNKNOWN : counter->total;
}

static void clear_levels(hw_levels *levels) {
    for (int i = 0; i < levels->count; i++)
        free(levels->at[i].folder);
    *levels = (hw_levels){0};
}

static bool add_level(hw_root *root, const char *folder, bool v2, void *context) {
    hw_levels *levels = context;
    (void)root;
    if (levels->count > 0 && strcmp(levels->at[levels->count - 1].folder, folder) == 0)
        return true;
    size_t size = strlen(folder) + 1;
    char *copy = malloc(size);
    if (!copy)
        return false;
    memcpy(copy, folder, size);
    levels->v2 = v2;
    levels->at[levels->count++] = (hw_level){.folder = copy, .limit = HW_UNKNOWN};
    return levels->count < HW_MAX_LEVELS;
}

/* Returns true if the process is in another cgroup than before. */
static bool find_levels(hw_levels *levels, hw_root *root, const char *process,
                        const char *controller) {
    hw_levels found = {0};
    hw_cgroup_walk_process(root, process, controller, add_level, &found);
    /* A process that has just ended has no cgroup, so the known ones are kept. */
    bool moved = found.count > 0 &&
                 (levels->count == 0 || strcmp(found.at[0].folder, levels->at[0].folder) != 0);
    clear_levels(moved ? levels : &found);
    if (moved)
        *levels = found;
    return moved;
}

void hw_surroundings_locate(hw_surroundings *around, hw_root *root, const char *process) {
    find_levels(&around->cpu, root, process, "cpu");
    if (find_levels(&around->memory, root, process, "memory")) {
        around->group_oom_kills.has_last = false;
        for (size_t i = 0; i < HW_COUNT(around->pressure_us); i++)
            around->pressure_us[i].has_last = false;
    }
    hw_surroundings_read_limits(around, root);
}

static void read_memory_limits(hw_levels *levels, hw_root *root) {
    int64_t host = hw_text_size(hw_text_field(hw_root_read(root, "proc/meminfo"), "MemTotal", ':'));
    /* LXCFS shows a container's limit as MemTotal, so a limit of just that size still counts. */
    int64_t tightest = host > 0 && host < HW_MAX_COUNTER ? host + 1 : HW_MAX_COUNTER;
    const int64_t too_high = tightest;
    for (int i = 0; i < levels->count; i++) {
        int64_t limit = hw_group_memory_limit(root, levels->at[i].folder, levels->v2);
        levels->at[i].limit = limit > 0 && limit < too_high ? limit : HW_UNKNOWN;
        if (limit > 0 && limit < tightest)
            tightest = limit;
    }
    if (levels->v2 || levels->count <= 0)
        return;
    /* cgroup v1 also reports the limit of ancestors that a container's mount hides. */
    int64_t inherited = field(hw_root_read(root, "%s/memory.stat", levels->at[0].folder),
                              "hierarchical_memory_limit");
    if (inherited > 0 && inherited < tightest)
        levels->at[levels->count - 1].limit = inherited;
}

void hw_surroundings_read_limits(hw_surroundings *around, hw_root *root) {
    read_memory_limits(&around->memory, root);
    for (int i = 0; i < around->cpu.count; i++) {
        hw_level *level = &around->cpu.at[i];
        double cpus = hw_group_cpu_quota(root, level->folder, around->cpu.v2);
        level->limit = cpus > 0 && cpus < 1e9 ? (int64_t)(cpus * 1000) : HW_UNKNOWN;
    }
}

static void read_host_memory(hw_root *root, hw_system_sample *sample) {
    int64_t evictable = hw_zfs_evictable(root);
    hw_text meminfo = hw_root_read(root, "proc/meminfo");
    int64_t total = hw_text_size(hw_text_field(meminfo, "MemTotal", ':'));
    int64_t available = hw_text_size(hw_text_field(meminfo, "MemAvailable", ':'));
    sample->shared_bytes = hw_text_size(hw_text_field(meminfo, "Shmem", ':'));
    sample->host_limit = total;
    sample->host_bytes = available >= 0 && available <= total ? total - available : HW_UNKNOWN;
    if (sample->host_bytes > evictable)
        sample->host_bytes -= evictable;
}

/* Under cgroup v2, a group without the memory controller is counted in its nearest ancestor. */
static int64_t read_oom_kills(const hw_levels *levels, hw_root *root) {
    int64_t kills = HW_UNKNOWN;
    for (int i = 0; i < levels->count && kills < 0 && (i == 0 || levels->v2); i++) {
        const char *name = levels->v2 ? "events" : "oom_control";
        kills = field(hw_root_read(root, "%s/memory.%s", levels->at[i].folder, name), "oom_kill");
    }
    return kills;
}

static int64_t read_limit_hits(hw_root *root, const char *folder, bool v2) {
    if (v2) {
        /* Before Linux 5.2 there is no local file, and the other one excludes the descendants. */
        int64_t hits = field(hw_root_read(root, "%s/memory.events.local", folder), "oom");
        return hits >= 0 ? hits : field(hw_root_read(root, "%s/memory.events", folder), "oom");
    }
    /* Where swap is limited too, the combined limit is tried first and counts the failure. */
    int64_t hits = hw_root_number(root, "%s/memory.failcnt", folder);
    int64_t with_swap = hw_root_number(root, "%s/memory.memsw.failcnt", folder);
    return hits >= 0 && with_swap > 0 ? capped_sum(hits, with_swap) : hits;
}

static void note_limit_hits(hw_surroundings *around, hw_root *root, int index) {
    hw_level *level = &around->memory.at[index];
    bool v2 = around->memory.v2;
    int64_t hits = advance(&level->limit_hits, read_limit_hits(root, level->folder, v2));
    if (hits == 0)
        return;
    /* The level's `limit` may be memory.high, at which nothing is killed. */
    int64_t hard_limit = v2 ? hw_root_number(root, "%s/memory.max", level->folder) : HW_UNKNOWN;
    around->limit_hits = capped_sum(around->limit_hits, hits);
    around->hit_limit = hard_limit > 0 ? hard_limit : level->limit;
    around->hit_level = index;
}

static void read_group_memory(hw_surroundings *around, hw_root *root, hw_system_sample *sample) {
    const hw_levels *levels = &around->memory;
    /* The kills are read first, so that the limit that caused one is never missing beside it. */
    sample->group_oom_kills = total_of(&around->group_oom_kills, read_oom_kills(levels, root));
    sample->group_bytes = sample->group_limit = sample->group_level = HW_UNKNOWN;
    for (int i = 0; i < levels->count; i++) {
        int64_t limit = levels->at[i].limit, shared;
        if (limit < 0)
            continue;
        note_limit_hits(around, root, i);
        int64_t used =
            hw_group_memory_used_and_shared(root, levels->at[i].folder, levels->v2, &shared);
        if (used >= 0 &&
            (sample->group_limit < 0 || limit - used < sample->group_limit - sample->group_bytes)) {
            sample->group_bytes = used;
            sample->group_limit = limit;
            sample->group_level = i;
            sample->shared_bytes = shared;
        }
    }
    sample->limit_hits = around->limit_hits;
    sample->hit_limit = around->limit_hits ? around->hit_limit : HW_UNKNOWN;
    sample->hit_level = around->limit_hits ? around->hit_level : HW_UNKNOWN;
}

/* Each quota counts only its own throttling, so the one that throttled most is reported. */
static void read_throttling(hw_surroundings *around, hw_root *root, hw_system_sample *sample) {
    int64_t periods = 0, throttled_periods = 0, throttled_ns = -1;
    sample->quota_millicpus = HW_UNKNOWN;
    for (int i = 0; i < around->cpu.count; i++) {
        hw_level *level = &around->cpu.at[i];
        if (level->limit <= 0)
            continue;
        if (sample->quota_millicpus < 0 || level->limit < sample->quota_millicpus)
            sample->quota_millicpus = level->limit;
        hw_text stat = hw_root_read(root, "%s/cpu.stat", level->folder);
        int64_t new_periods = advance(&level->periods, field(stat, "nr_periods"));
        int64_t new_throttled = advance(&level->throttled_periods, field(stat, "nr_throttled"));
        int64_t new_ns = advance(&level->throttled_ns, hw_group_throttled_ns(stat, around->cpu.v2));
        if (new_ns > throttled_ns) {
            periods = new_periods;
            throttled_periods = new_throttled;
            throttled_ns = new_ns;
        }
    }
    sample->periods = around->periods = capped_sum(around->periods, periods);
    around->throttled_periods = capped_sum(around->throttled_periods, throttled_periods);
    sample->throttled_periods = around->throttled_periods;
    around->throttled_ns = capped_sum(around->throttled_ns, throttled_ns > 0 ? throttled_ns : 0);
    sample->throttled_ms = around->throttled_ns / 1000000;
}

/* The first line is "some avg10=0.00 avg60=0.00 avg300=0.00 total=12345", in microseconds. */
static int64_t stalled_us(hw_text pressure) {
    hw_text line = HW_NO_TEXT, word;
    if (hw_text_split(&pressure, '\n', &line) && hw_text_skip(&line, "some "))
        while (hw_text_word(&line, &word))
            if (hw_text_skip(&word, "total="))
                return hw_text_number(word);
    return HW_UNKNOWN;
}

static void read_pressure(hw_surroundings *around, hw_root *root, hw_system_sample *sample) {
    static const char *const resources[] = {"cpu", "memory", "io"};
    int64_t *fields[] = {&sample->cpu_pressure_ms, &sample->memory_pressure_ms,
                         &sample->io_pressure_ms};
    for (size_t i = 0; i < HW_COUNT(resources); i++) {
        hw_text text = around->memory.v2 ? hw_root_read(root, "%s/%s.pressure",
                                                        around->memory.at[0].folder, resources[i])
                                         : hw_root_read(root, "proc/pressure/%s", resources[i]);
        int64_t total = total_of(&around->pressure_us[i], stalled_us(text));
        *fields[i] = total < 0 ? HW_UNKNOWN : total / 1000;
    }
}

void hw_surroundings_read(hw_surroundings *around, hw_root *root, bool is_thorough,
                          hw_system_sample *sample) {
    read_host_memory(root, sample);
    read_group_memory(around, root, sample);
    read_throttling(around, root, sample);
    if (is_thorough)
        read_pressure(around, root, sample);
    if (is_thorough || sample->group_oom_kills < 0) {
        int64_t kills = field(hw_root_read(root, "proc/vmstat"), "oom_kill");
        sample->host_oom_kills = total_of(&around->host_oom_kills, kills);
    }
}

void hw_surroundings_free(hw_surroundings *around) {
    clear_levels(&around->memory);
    clear_levels(&around->cpu);
}
