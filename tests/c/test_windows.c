/* Tests the Windows decoder on records laid out as Microsoft documents them. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "decode/memory.h"
#include "decode/windows.h"

typedef struct {
    uint64_t mask;
    uint16_t group, reserved[3];
} group_affinity;

typedef struct {
    uint32_t relationship, size;
    union {
        struct {
            uint8_t flags, efficiency_class, reserved[20];
            uint16_t group_count;
            group_affinity groups[2];
        } processor;
        struct {
            uint32_t number;
            uint8_t reserved[20];
            group_affinity group;
        } node;
        struct {
            uint8_t level, associativity;
            uint16_t line;
            uint32_t size, type;
            uint8_t reserved[20];
            group_affinity group;
        } cache;
    };
} record;

#ifdef _WIN32
#include <windows.h>
#define SAME_PLACE(ours, theirs)                                                                   \
    _Static_assert(offsetof(record, ours) ==                                                       \
                       offsetof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, theirs),                  \
                   #theirs)
SAME_PLACE(processor.flags, Processor.Flags);
SAME_PLACE(processor.groups, Processor.GroupMask);
SAME_PLACE(node.group, NumaNode.GroupMask);
SAME_PLACE(cache.size, Cache.CacheSize);
SAME_PLACE(cache.type, Cache.Type);
#endif

enum { CORE, NODE, CACHE, PACKAGE };
enum { UNIFIED, INSTRUCTION, DATA, TRACE };

static record records[400];
static size_t count;

static void add_core(uint16_t group, uint64_t mask, uint8_t efficiency_class) {
    records[count++] = (record){CORE, sizeof(record),
                                .processor = {0, efficiency_class, {0}, 1, {{mask, group, {0}}}}};
}

static void add_cache(uint8_t level, uint32_t type, uint32_t kb) {
    records[count++] =
        (record){CACHE, sizeof(record), .cache = {level, 8, 64, kb << 10, type, {0}, {0}}};
}

/* Decodes a copy of exactly `size` bytes, so that a sanitizer catches any read past the end. */
static hw_cpu decode(size_t size, uint32_t rate_flags, uint32_t rate) {
    hw_raw_processors raw = {malloc(size), size, rate_flags, rate};
    if (!raw.records)
        abort();
    memcpy(raw.records, records, size);
    hw_cpu cpu;
    hw_cpu_init(&cpu);
    hw_windows_cpu(&raw, &cpu);
    free(cpu.places);
    free(raw.records);
    return cpu;
}

static void check_hybrid_desktop(void) {
    count = 0;
    for (int core = 0; core < 20; core++) {
        add_core(0, core < 8 ? UINT64_C(3) << 2 * core : UINT64_C(1) << (8 + core), core < 8);
        add_cache(1, DATA, core < 8 ? 48 : 32);
        add_cache(1, TRACE, 12);
    }
    add_cache(3, UNIFIED, 33792);
    hw_cpu cpu = decode(count * sizeof(record), 0, 0);
    CHECK(cpu.logical == 28 && cpu.physical == 20 && cpu.performance_cores == 8);
    CHECK(cpu.packages == HW_UNKNOWN && cpu.numa_nodes == HW_UNKNOWN && cpu.cache_count == 3);
    CHECK(cpu.caches[0].size_bytes == 32768 && cpu.caches[0].instances == 12);
    CHECK(cpu.caches[1].kind == HW_L1D && cpu.caches[1].instances == 8);
    CHECK(cpu.caches[2].kind == HW_L3 && cpu.caches[2].line_bytes == 64);

    CHECK(decode(sizeof(record) * 3 + 9, 0, 0).logical == 2); /* truncated in the second core */
    records[3].size = 0;
    CHECK(decode(count * sizeof(record), 0, 0).logical == 2);
}

static void check_one_package_in_two_groups(void) {
    const uint64_t all = (UINT64_C(1) << 48) - 1;
    count = 0;
    for (uint16_t group = 0; group < 2; group++) {
        for (int core = 0; core < 24; core++)
            add_core(group, UINT64_C(3) << 2 * core, 0);
        records[count++] = (record){NODE, sizeof(record), .node = {group, {0}, {all, group, {0}}}};
    }
    records[count++] = (record){PACKAGE, sizeof(record),
                                .processor = {0, 0, {0}, 2, {{all, 0, {0}}, {all, 1, {0}}}}};
    size_t size = count * sizeof(record);
    hw_cpu cpu = decode(size, 0, 0);
    CHECK(cpu.logical == 96 && cpu.physical == 48 && cpu.performance_cores == 48);
    CHECK(cpu.packages == 1 && cpu.numa_nodes == 2 && cpu.quota == 0);
    CHECK(hw_idset_has(&cpu.online, 64) && !hw_idset_has(&cpu.online, 48));

    CHECK(decode(size, 0x1 | 0x4, 2500).quota == 24); /* a hard cap */
    /* a minimum and a maximum rate */
    CHECK(decode(size, 0x1 | 0x10, 5000u << 16 | 10).quota == 48);
    CHECK(decode(size, 0x1 | 0x2, 5).quota == 0); /* a weight */
}

int main(void) {
    check_hybrid_desktop();
    check_one_package_in_two_groups();

    hw_memory memory =
        hw_memory_from_raw(&(hw_raw_memory){64, 50, HW_UNKNOWN, {8, 16}, {1, 14}, 0, 0});
    CHECK(memory.own == 8 && memory.shared == 16);
    CHECK(memory.limit == 8 && memory.usable == 8 && memory.usable_available == 2);

    hw_features features;
    hw_windows_arm_features((uint64_t[]){UINT64_C(1) << 43, 1u << (66 - 64)}, &features);
    CHECK(hw_features_has(&features, "asimd") && hw_features_has(&features, "asimddp"));
    CHECK(hw_features_has(&features, "i8mm") && !hw_features_has(&features, "sve"));
    return check_result();
}
