#include "decode/sysfs.h"

#define SYS_NODE "sys/devices/system/node"

bool hw_sysfs_online(hw_root *root, hw_idset *online) {
    if (hw_idset_parse_list(hw_root_read(root, HW_SYS_CPU "/online"), online))
        return true;
    /* A CPU that cannot be taken offline has no file of its own. */
    hw_idset present;
    hw_root_numbered(root, &present, "cpu", HW_SYS_CPU);
    HW_FOR_EACH_ID(id, &present)
        if (hw_root_number(root, HW_SYS_CPU "/cpu%d/online", id) != 0)
            hw_idset_add(online, id);
    return hw_idset_next(online, 0) >= 0;
}

/* Reads a set of sibling CPUs. Its file has an old and a new name, each in list and in mask
 * form. */
static bool read_group(hw_root *root, int id, const char *const names[2], hw_idset *group) {
    for (int i = 0; i < 2; i++) {
        if (hw_idset_parse_list(
                hw_root_read(root, HW_SYS_CPU "/cpu%d/topology/%s_list", id, names[i]), group) ||
            hw_idset_parse_mask(hw_root_read(root, HW_SYS_CPU "/cpu%d/topology/%s", id, names[i]),
                                group)) {
            hw_idset_add(group, id);
            return true;
        }
    }
    return false;
}

static int32_t *core_of(hw_place *place) {
    return &place->core;
}

static int32_t *package_of(hw_place *place) {
    return &place->package;
}

/* One file is read for each group, not for each CPU. */
static void place_groups(hw_root *root, hw_cpu *cpu, const char *const names[2],
                         int32_t *(*slot_of)(hw_place *)) {
    HW_FOR_EACH_ID(id, &cpu->online) {
        hw_idset group;
        if (*slot_of(&cpu->places[id]) >= 0 || !read_group(root, id, names, &group))
            continue;
        hw_idset_intersect(&group, &cpu->online);
        HW_FOR_EACH_ID(member, &group)
            *slot_of(&cpu->places[member]) = id;
    }
}

static int64_t topology_id(hw_root *root, int id, const char *name) {
    return hw_root_number(root, HW_SYS_CPU "/cpu%d/topology/%s", id, name);
}

/* Without lists of siblings, CPUs with the same physical_package_id share a package. */
static void place_packages_by_id(hw_root *root, hw_cpu *cpu) {
    struct {
        int64_t id;
        int32_t cpu;
    } packages[256];
    size_t count = 0;
    HW_FOR_EACH_ID(id, &cpu->online) {
        int64_t package = topology_id(root, id, "physical_package_id");
        size_t at = 0;
        while (at < count && packages[at].id != package)
            at++;
        if (package < 0 || at == HW_COUNT(packages))
            return;
        if (at == count) {
            packages[count].id = package;
            packages[count++].cpu = id;
        }
        cpu->places[id].package = packages[at].cpu;
    }
}

void hw_sysfs_places(hw_root *root, hw_cpu *cpu) {
    static const char *const core_names[] = {"thread_siblings", "core_cpus"};
    static const char *const package_names[] = {"core_siblings", "package_cpus"};
    place_groups(root, cpu, core_names, core_of);
    place_groups(root, cpu, package_names, package_of);

    int first = hw_idset_next(&cpu->online, 0);
    if (cpu->places[first].package < 0)
        place_packages_by_id(root, cpu);
}

void hw_sysfs_nodes(hw_root *root, hw_cpu *cpu) {
    hw_idset nodes, members;
    if (!hw_root_numbered(root, &nodes, "node", SYS_NODE) &&
        !hw_idset_parse_list(hw_root_read(root, SYS_NODE "/online"), &nodes))
        return;
    cpu->numa_nodes = hw_idset_count(&nodes);
    HW_FOR_EACH_ID(node, &nodes) {
        if (!hw_idset_parse_list(hw_root_read(root, SYS_NODE "/node%d/cpulist", node), &members))
            hw_idset_parse_mask(hw_root_read(root, SYS_NODE "/node%d/cpumap", node), &members);
        hw_idset_intersect(&members, &cpu->online);
        HW_FOR_EACH_ID(id, &members)
            if (cpu->places[id].node < 0)
                cpu->places[id].node = node;
    }
}

int64_t hw_sysfs_max_clock_mhz(hw_root *root, const hw_idset *online) {
    int64_t highest = 0;
    HW_FOR_EACH_ID(id, online) {
        int64_t khz = hw_root_number(root, HW_SYS_CPU "/cpu%d/cpufreq/cpuinfo_max_freq", id);
        highest = khz > highest ? khz : highest;
    }
    return highest >= 1000 ? highest / 1000 : HW_UNKNOWN;
}
