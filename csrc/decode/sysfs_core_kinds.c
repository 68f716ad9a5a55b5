/* Finds the efficiency cores. Speed alone does not identify them: cores of one design differ by a
 * few percent, and many CPUs let their best cores clock higher. */
#include "decode/arm.h"
#include "decode/sysfs.h"

#define MAX_DESIGNS 8

static const char *const CAPACITY_FILES[] = {"cpu_capacity", "cpufreq/cpuinfo_max_freq",
                                             "acpi_cppc/highest_perf"};

typedef struct {
    uint32_t ids[MAX_DESIGNS];
    int first_cpu[MAX_DESIGNS];
    int count;
} design_list;

void hw_sysfs_designs(hw_root *root, hw_cpu *cpu) {
    HW_FOR_EACH_ID(id, &cpu->online) {
        if (cpu->places[id].design != 0)
            continue;
        int64_t midr = hw_root_number(root, HW_SYS_CPU "/cpu%d/regs/identification/midr_el1", id);
        if (midr < 0)
            return;
        cpu->places[id].design = hw_arm_design_of_midr((uint64_t)midr);
    }
}

/* Intel's hybrid CPUs have a performance monitor for each kind of core. */
static bool mark_by_intel_pmu(hw_root *root, hw_cpu *cpu) {
    hw_idset big;
    if (!hw_idset_parse_list(hw_root_read(root, "sys/devices/cpu_core/cpus"), &big))
        return false;
    hw_idset_intersect(&big, &cpu->online);
    bool any_big = hw_idset_next(&big, 0) >= 0;
    HW_FOR_EACH_ID(id, &cpu->online)
        cpu->places[id].efficiency = any_big && !hw_idset_has(&big, id);
    return true;
}

static uint32_t design_of(const hw_place *place, bool by_midr) {
    return by_midr ? place->design : place->l1d_kb;
}

static design_list list_designs(const hw_cpu *cpu, bool by_midr) {
    design_list designs = {0};
    HW_FOR_EACH_ID(id, &cpu->online) {
        uint32_t design = design_of(&cpu->places[id], by_midr);
        int at = 0;
        while (at < designs.count && designs.ids[at] != design)
            at++;
        if (design != 0 && at == designs.count && at < MAX_DESIGNS) {
            designs.ids[at] = design;
            designs.first_cpu[designs.count++] = id;
        }
    }
    return designs;
}

static int64_t capacity(hw_root *root, int id, const char *file) {
    return hw_root_number(root, HW_SYS_CPU "/cpu%d/%s", id, file);
}

/* The index of the least value; -1 if one is unknown or all are equal. */
static int weakest(const int64_t *values, int count) {
    int least = 0, most = 0;
    for (int i = 0; i < count; i++) {
        least = values[i] < values[least] ? i : least;
        most = values[i] > values[most] ? i : most;
    }
    return values[least] > 0 && values[least] < values[most] ? least : -1;
}

static void mark_weakest_design(hw_root *root, hw_cpu *cpu, const design_list *designs,
                                bool by_midr) {
    int64_t values[MAX_DESIGNS] = {0};
    int found = -1;
    for (size_t file = 0; found < 0 && file <= HW_COUNT(CAPACITY_FILES); file++) {
        for (int i = 0; i < designs->count; i++) {
            int id = designs->first_cpu[i];
            values[i] = file < HW_COUNT(CAPACITY_FILES) ? capacity(root, id, CAPACITY_FILES[file])
                                                        : cpu->places[id].l1d_kb;
        }
        found = weakest(values, designs->count);
    }
    HW_FOR_EACH_ID(id, &cpu->online)
        cpu->places[id].efficiency =
            found >= 0 && design_of(&cpu->places[id], by_midr) == designs->ids[found];
}

/* When the core designs are unknown, only a capacity gap of 25% or more indicates a second
 * design. */
static void mark_by_capacity_gap(hw_root *root, hw_cpu *cpu, const char *file) {
    int64_t least = INT64_MAX, most = 0;
    HW_FOR_EACH_ID(id, &cpu->online) {
        int64_t value = capacity(root, id, file);
        if (value <= 0)
            return;
        least = value < least ? value : least;
        most = value > most ? value : most;
    }
    if (most - least >= least / 4 && most > least)
        HW_FOR_EACH_ID(id, &cpu->online)
            cpu->places[id].efficiency = capacity(root, id, file) - least <= least / 10;
}

static bool has_unequal_l3(const hw_cpu *cpu) {
    int sizes = 0;
    for (int i = 0; i < cpu->cache_count; i++)
        sizes += cpu->caches[i].kind == HW_L3;
    return sizes > 1;
}

void hw_sysfs_efficiency(hw_root *root, hw_cpu *cpu) {
    if (mark_by_intel_pmu(root, cpu))
        return;
    bool by_midr = list_designs(cpu, true).count > 0;
    design_list designs = list_designs(cpu, by_midr);
    if (designs.count > 1)
        mark_weakest_design(root, cpu, &designs, by_midr);
    else if (!by_midr) /* AMD's compact cores show only as a smaller L3 and a lower clock. */
        mark_by_capacity_gap(root, cpu, CAPACITY_FILES[has_unequal_l3(cpu) ? 1 : 0]);
}
