/* Everything known about a machine's CPUs. Every decoder adds to the one struct hw_cpu. */
#ifndef HW_DECODE_CPU_H
#define HW_DECODE_CPU_H

#include "base/idset.h"
#include "base/status.h"
#include "decode/features.h"

typedef enum { HW_L1D, HW_L1I, HW_L2, HW_L3, HW_L4, HW_CACHE_KINDS } hw_cache_kind;
typedef enum { HW_HOLDS_DATA, HW_HOLDS_CODE } hw_cache_use;

typedef struct {
    hw_cache_kind kind;
    int64_t size_bytes, line_bytes, instances;
} hw_cache;

/* The location of one logical CPU. A core or package is identified by the number of one of its
 * CPUs. -1 means unknown. */
typedef struct {
    int32_t core, package, node;
    /* Arm's implementer and part, or 0. */
    uint32_t design;
    /* The size of the CPU's L1 data cache, or 0. It distinguishes x86 core designs. */
    uint32_t l1d_kb;
    bool efficiency;
} hw_place;

typedef struct {
    char arch[32], vendor[64], name[128];
    int64_t family, model;
    hw_features features;

    hw_idset online;
    /* Indexed by CPU number, up to the highest online. */
    hw_place *places;
    int place_count;
    int64_t logical, physical, packages, numa_nodes, performance_cores;

    /* Sorted by kind, then size. */
    hw_cache caches[32];
    int cache_count;

    hw_idset affinity;
    /* The CPU quota as a number of CPUs, or 0 if there is no quota. */
    double quota;
} hw_cpu;

void hw_cpu_init(hw_cpu *cpu);
void hw_cpu_free(hw_cpu *cpu);

/* Sets `online` and `logical`, and allocates `places`. Returns false if the set is empty or the
 * allocation fails. */
bool hw_cpu_set_online(hw_cpu *cpu, const hw_idset *online);
/* The location of CPU `id`, or NULL if that CPU is not online. */
hw_place *hw_cpu_place(const hw_cpu *cpu, int64_t id);
/* Counts cores and packages from `places`. A count stays unknown unless every CPU's core, or
 * package, is known. */
void hw_cpu_count_places(hw_cpu *cpu);
/* The number of threads worth starting under the affinity and the quota, or HW_UNKNOWN. */
int64_t hw_cpu_usable(const hw_cpu *cpu);

/* Returns HW_CACHE_KINDS for a cache that hw_cache_kind does not cover, such as an L2 instruction
 * cache. */
hw_cache_kind hw_cache_kind_of(int64_t level, hw_cache_use use);
/* Adds a cache, merging it with any of the same kind and size. Returns its entry, or NULL if its
 * kind or size is unknown or the list is full. */
hw_cache *hw_cpu_add_cache(hw_cpu *cpu, hw_cache cache);

#endif
