#include "decode/windows.h"

/* SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX as 64-bit Windows lays it out. It is read by offset, so
 * that this file needs no Windows header and is tested on every system. */
enum { CORE = 0, NODE = 1, CACHE = 2, PACKAGE = 3, NODE_EX = 6 };
enum {
    RELATIONSHIP_AT = 0,
    SIZE_AT = 4,
    HEADER_SIZE = 8,
    EFFICIENCY_CLASS_AT = 9,
    NODE_NUMBER_AT = 8,
    GROUP_COUNT_AT = 30,
    GROUP_AFFINITY_SIZE = 16,
    CACHE_LEVEL_AT = 8,
    CACHE_LINE_AT = 10,
    CACHE_SIZE_AT = 12,
    CACHE_TYPE_AT = 16,
};
enum { CACHE_UNIFIED, CACHE_INSTRUCTION, CACHE_DATA };

/* JOBOBJECT_CPU_RATE_CONTROL_INFORMATION's flags. */
enum { RATE_ENABLED = 0x1, RATE_HARD_CAP = 0x4, RATE_MIN_MAX = 0x10 };

typedef struct {
    const unsigned char *bytes;
    size_t size;
} span;

/* A little-endian field; 0 past the record's end. */
static uint64_t field(span record, size_t at, size_t width) {
    uint64_t value = 0;
    for (size_t i = 0; i < width && at + width <= record.size; i++)
        value |= (uint64_t)record.bytes[at + i] << 8 * i;
    return value;
}

static bool next_record(span *rest, span *record, uint64_t *relationship) {
    size_t size = (size_t)field(*rest, SIZE_AT, 4);
    if (size < HEADER_SIZE || size > rest->size)
        return false;
    *record = (span){rest->bytes, size};
    *rest = (span){rest->bytes + size, rest->size - size};
    *relationship = field(*record, RELATIONSHIP_AT, 4);
    return true;
}

static hw_idset cpus_of(span record) {
    hw_idset cpus = {0};
    /* Before Windows 11 a node has one mask and leaves the count at 0. */
    size_t groups = (size_t)field(record, GROUP_COUNT_AT, 2), at = GROUP_COUNT_AT + 2;
    for (size_t i = 0; (i == 0 || i < groups) && at < record.size; i++, at += GROUP_AFFINITY_SIZE) {
        uint64_t group = field(record, at + 8, 2);
        if (group < HW_COUNT(cpus.words))
            cpus.words[group] |= field(record, at, 8);
    }
    return cpus;
}

static void add_cache(span record, hw_cpu *cpu) {
    uint64_t type = field(record, CACHE_TYPE_AT, 4);
    hw_cache_use use = type == CACHE_INSTRUCTION ? HW_HOLDS_CODE : HW_HOLDS_DATA;
    if (type <= CACHE_DATA)
        hw_cpu_add_cache(
            cpu, (hw_cache){hw_cache_kind_of((int64_t)field(record, CACHE_LEVEL_AT, 1), use),
                            (int64_t)field(record, CACHE_SIZE_AT, 4),
                            (int64_t)field(record, CACHE_LINE_AT, 2), 1});
}

static void place_cpus(span record, uint64_t relationship, bool efficiency, hw_cpu *cpu) {
    hw_idset members = cpus_of(record);
    hw_idset_intersect(&members, &cpu->online);
    int first = hw_idset_next(&members, 0);
    HW_FOR_EACH_ID(id, &members) {
        hw_place *place = &cpu->places[id];
        if (relationship == CORE) {
            place->core = first;
            place->efficiency = efficiency;
        } else if (relationship == PACKAGE) {
            place->package = first;
        } else {
            place->node = (int32_t)field(record, NODE_NUMBER_AT, 2);
        }
    }
}

/* Rates are hundredths of a percent of the whole machine. Weights and soft caps limit nothing. */
static double job_quota(const hw_raw_processors *processors, int64_t logical) {
    uint32_t flags = processors->rate_flags;
    uint32_t rate = flags & RATE_MIN_MAX    ? processors->rate >> 16
                    : flags & RATE_HARD_CAP ? processors->rate
                                            : 0;
    return (flags & RATE_ENABLED) && rate < 10000 ? (double)(rate * logical) / 10000 : 0;
}

void hw_windows_cpu(const hw_raw_processors *processors, hw_cpu *cpu) {
    const span all = {processors->records, processors->size};
    hw_idset online = {0}, nodes = {0};
    uint64_t relationship, lowest_class = UINT64_MAX, highest_class = 0;
    for (span rest = all, record; next_record(&rest, &record, &relationship);) {
        if (relationship != CORE)
            continue;
        hw_idset members = cpus_of(record);
        hw_idset_unite(&online, &members);
        uint64_t core_class = field(record, EFFICIENCY_CLASS_AT, 1);
        lowest_class = core_class < lowest_class ? core_class : lowest_class;
        highest_class = core_class > highest_class ? core_class : highest_class;
    }
    if (!hw_cpu_set_online(cpu, &online))
        return;

    for (span rest = all, record; next_record(&rest, &record, &relationship);) {
        bool is_node = relationship == NODE || relationship == NODE_EX;
        bool slowest = field(record, EFFICIENCY_CLASS_AT, 1) == lowest_class;
        if (is_node)
            hw_idset_add(&nodes, (int64_t)field(record, NODE_NUMBER_AT, 4));
        if (is_node || relationship == CORE || relationship == PACKAGE)
            place_cpus(record, relationship, slowest && lowest_class < highest_class, cpu);
        else if (relationship == CACHE)
            add_cache(record, cpu);
    }
    hw_cpu_count_places(cpu);
    if (hw_idset_count(&nodes) > 0)
        cpu->numa_nodes = hw_idset_count(&nodes);
    cpu->quota = job_quota(processors, cpu->logical);
}

void hw_windows_arm_features(const uint64_t processor_features[2], hw_features *features) {
    /* The PF_ARM_ constants of winnt.h, in mingw-w64 15 (checked 2026-12). */
    static const struct {
        int number;
        const char *names;
    } known[] = {
        {30, "aes pmull sha1 sha2"},
        {31, "crc32"},
        {34, "atomics"},
        {43, "asimddp"},
        {44, "jscvt"},
        {45, "lrcpc"},
        {46, "sve"},
        {47, "sve2"},
        {48, "sve2p1"},
        {49, "sveaes"},
        {50, "svepmull"},
        {51, "svebitperm"},
        {52, "svebf16"},
        {55, "svesha3"},
        {56, "svesm4"},
        {57, "svei8mm"},
        {58, "svef32mm"},
        {59, "svef64mm"},
        {62, "uscat"},
        {64, "sha3"},
        {65, "sha512"},
        {66, "i8mm"},
        {67, "fphp asimdhp"},
        {68, "bf16"},
        {69, "ebf16"},
        {70, "sme"},
        {71, "sme2"},
    };
    features->size = 0;
    hw_features_add(features, hw_text_of("fp asimd")); /* Windows on Arm requires both */
    for (size_t i = 0; i < HW_COUNT(known); i++)
        if (processor_features[known[i].number / 64] >> known[i].number % 64 & 1)
            hw_features_add(features, hw_text_of(known[i].names));
}
