#include "decode/memory.h"

#include "decode/cgroup.h"
#include "decode/mounts.h"
#include "decode/node_memory.h"
#include "decode/zfs.h"

/* cgroup v1 and gVisor represent "no limit" as the largest whole number of pages. */
#define UNLIMITED (INT64_C(1) << 62)

static int64_t min_known(int64_t a, int64_t b) {
    return a < 0 || (b >= 0 && b < a) ? b : a;
}

static bool is_below_total(const hw_memory *memory, int64_t limit) {
    return limit >= 0 && limit < (memory->total >= 0 ? memory->total : UNLIMITED);
}

/* Lowers the usable and available memory to a limit. A higher limit can leave less available than a
 * lower one, if more is counted against it. `kind` points to the field `shared` or `own`. */
static void cap_usable(hw_memory *memory, int64_t *kind, int64_t limit, int64_t used) {
    int64_t left = used > limit ? 0 : limit - (used > 0 ? used : 0);
    *kind = min_known(*kind, limit);
    memory->usable = min_known(memory->usable, limit);
    if (used < 0 && memory->usable_available < 0)
        return;
    memory->usable_available = min_known(memory->usable_available, left);
    if (kind == &memory->shared)
        memory->resident_available = min_known(memory->resident_available, left);
}

static void apply_limit(hw_memory *memory, int64_t *kind, int64_t limit, int64_t used) {
    if (!is_below_total(memory, limit))
        return;
    memory->limit = min_known(memory->limit, limit);
    cap_usable(memory, kind, limit, used);
}

void hw_memory_add_limit(hw_memory *memory, int64_t limit, int64_t used) {
    apply_limit(memory, &memory->shared, limit, used);
}

hw_raw_memory hw_raw_memory_unknown(void) {
    const int64_t none = HW_UNKNOWN;
    return (hw_raw_memory){none, none, none, {none, none}, {none, none}, 0, 0};
}

hw_memory hw_memory_from_raw(const hw_raw_memory *raw) {
    hw_memory memory = {.shm = raw->shm < UNLIMITED ? raw->shm : HW_UNKNOWN};
    memory.total = memory.usable = memory.shared = raw->total;
    memory.available = memory.usable_available = raw->available;
    memory.limit = memory.own = memory.huge_pages = memory.cards = HW_UNKNOWN;
    apply_limit(&memory, &memory.own, raw->limit[0], raw->used[0]);
    apply_limit(&memory, &memory.shared, raw->limit[1], raw->used[1]);
    memory.resident_available = memory.usable_available;
    return memory;
}

static int64_t counter(hw_text counters, const char *name) {
    return hw_text_number(hw_text_field(counters, name, ' '));
}

int64_t hw_group_memory_limit(hw_root *root, const char *folder, bool v2) {
    int64_t limit = hw_root_number(root, "%s/memory.%s", folder, v2 ? "max" : "limit_in_bytes");
    /* A process above memory.high is not killed, but sleeps for seconds as it takes more. */
    if (v2 && root->status == HW_OK)
        limit = min_known(limit, hw_root_number(root, "%s/memory.high", folder));
    return limit < UNLIMITED ? limit : HW_UNKNOWN;
}

int64_t hw_group_memory_used(hw_root *root, const char *folder, bool v2) {
    int64_t shared;
    return hw_group_memory_used_and_shared(root, folder, v2, &shared);
}

int64_t hw_group_memory_used_and_shared(hw_root *root, const char *folder, bool v2,
                                        int64_t *shared) {
    static const char *const cache_names[2][2] = {{"total_active_file", "total_inactive_file"},
                                                  {"active_file", "inactive_file"}};
    int64_t used = hw_root_number(root, "%s/memory.%s", folder, v2 ? "current" : "usage_in_bytes");
    hw_text counters = hw_root_read(root, "%s/memory.stat", folder);
    *shared = counter(counters, v2 ? "shmem" : "total_shmem");
    for (int i = 0; i < 2 && used > 0; i++) {
        int64_t cached = counter(counters, cache_names[v2][i]);
        if (cached > 0)
            used -= cached < used ? cached : used;
    }
    return used;
}

static bool apply_group(hw_root *root, const char *folder, bool v2, void *context) {
    hw_memory *memory = context;
    int64_t limit = hw_group_memory_limit(root, folder, v2);
    /* cgroup v1 also reports the limit inherited from ancestors that a container's mount hides. */
    int64_t inherited = HW_UNKNOWN;
    if (!v2)
        inherited =
            counter(hw_root_read(root, "%s/memory.stat", folder), "hierarchical_memory_limit");
    limit = min_known(limit, inherited);
    if (!is_below_total(memory, limit))
        return inherited < 0; /* An ancestor's memory.stat is slow: it sums every group below. */
    hw_memory_add_limit(memory, limit, hw_group_memory_used(root, folder, v2));
    return true;
}

/* The line is "Max data size    4294967296    unlimited    bytes", with the soft limit first. */
static int64_t listed_limit(hw_text lines, const char *name) {
    hw_text line, soft;
    while (hw_text_split(&lines, '\n', &line))
        if (hw_text_skip(&line, name) && hw_text_word(&line, &soft) && hw_text_number(soft) > 0)
            return hw_text_number(soft);
    return 0;
}

void hw_linux_resource_limits(hw_root *root, hw_raw_memory *raw) {
    hw_text lines = hw_root_read(root, "proc/self/limits");
    raw->address_space_limit = listed_limit(lines, "Max address space");
    raw->data_limit = listed_limit(lines, "Max data size");
}

static int64_t size_field(hw_text lines, const char *name) {
    return hw_text_size(hw_text_field(lines, name, ':'));
}

/* These limits count what the process has mapped, whether or not it has touched it. */
static void apply_resource_limits(hw_root *root, const hw_raw_memory *raw, hw_memory *memory) {
    if (raw->address_space_limit <= 0 && raw->data_limit <= 0)
        return;
    hw_text status = hw_root_read(root, "proc/self/status");
    if (raw->address_space_limit > 0)
        cap_usable(memory, &memory->own, raw->address_space_limit, size_field(status, "VmSize"));
    if (raw->data_limit > 0)
        cap_usable(memory, &memory->own, raw->data_limit, size_field(status, "VmData"));
}

/* Hugetlb sums the pools of every page size. Before Linux 4.16 only the default pool is listed. */
static int64_t huge_page_bytes(hw_text meminfo) {
    int64_t bytes = size_field(meminfo, "Hugetlb");
    if (bytes >= 0)
        return bytes;
    int64_t pages = hw_text_number(hw_text_field(meminfo, "HugePages_Total", ':'));
    int64_t page = size_field(meminfo, "Hugepagesize");
    return pages >= 0 && page > 0 && pages <= INT64_MAX / page ? pages * page : HW_UNKNOWN;
}

/* MemAvailable, plus ZFS's evictable cache, minus the NUMA nodes that this process cannot use. */
static int64_t available_ram(hw_root *root, const hw_memory *memory, const hw_node_memory *nodes) {
    int64_t evictable = hw_zfs_evictable(root), available = memory->available;
    int64_t elsewhere = nodes->cards.spare + nodes->forbidden.spare;
    if (available < 0 || (evictable == 0 && elsewhere == 0))
        return available;
    /* Under LXCFS, MemAvailable is what is left of the container's limit, while the figures for ZFS
     * and the nodes are the host's. */
    if (hw_mounts_cover_meminfo(hw_mounts_read(root)))
        return min_known(available, nodes->allowed.total > 0 ? nodes->allowed.spare : HW_UNKNOWN);
    available = available > elsewhere ? available - elsewhere : 0;
    /* ZFS does not report which nodes its cache is on, so all the memory in use on the forbidden
     * nodes is assumed to be that cache. */
    int64_t used_on_forbidden_nodes = nodes->forbidden.total - nodes->forbidden.spare;
    if (used_on_forbidden_nodes > 0)
        evictable = evictable > used_on_forbidden_nodes ? evictable - used_on_forbidden_nodes : 0;
    int64_t gain = min_known(evictable, INT64_MAX - available);
    return min_known(available + gain, memory->total);
}

static void leave_out_reserved(hw_memory *memory, const hw_node_memory *nodes, int64_t host_total) {
    int64_t in_nodes = nodes->cards.total + nodes->forbidden.total + nodes->allowed.total;
    int64_t ram = (in_nodes > host_total ? in_nodes : host_total) - nodes->cards.total;
    if (memory->huge_pages > 0 && memory->huge_pages < ram)
        ram -= memory->huge_pages;
    if (ram > 0)
        cap_usable(memory, &memory->shared, ram, HW_UNKNOWN);
}

static void apply_cpuset(hw_memory *memory, const hw_node_memory *nodes, int64_t huge_page) {
    int64_t ram = nodes->allowed.total;
    if (nodes->forbidden.total == 0 || ram == 0)
        return;
    if (huge_page > 0 && nodes->allowed.huge_pages < ram / huge_page)
        ram -= nodes->allowed.huge_pages * huge_page;
    hw_memory_add_limit(memory, ram, HW_UNKNOWN);
}

hw_memory hw_memory_from_linux(hw_root *root, hw_raw_memory raw, bool ask_driver) {
    hw_text meminfo = hw_root_read(root, "proc/meminfo");
    int64_t total = size_field(meminfo, "MemTotal");
    /* LXCFS shows a container's limit as MemTotal, beside the huge pages of the whole host. */
    int64_t host_total = raw.total > total ? raw.total : total;
    if (total > 0)
        raw.total = total;
    raw.available = size_field(meminfo, "MemAvailable");
    hw_memory memory = hw_memory_from_raw(&raw);
    memory.huge_pages = huge_page_bytes(meminfo);
    int64_t huge_page = size_field(meminfo, "Hugepagesize");

    hw_node_memory nodes = hw_linux_node_memory(root, ask_driver);
    memory.needs_driver = nodes.needs_driver;
    memory.cards = nodes.cards.total;
    memory.usable_available = memory.resident_available = available_ram(root, &memory, &nodes);
    leave_out_reserved(&memory, &nodes, host_total);
    apply_cpuset(&memory, &nodes, huge_page);
    hw_cgroup_walk(root, "memory", apply_group, &memory);
    apply_resource_limits(root, &raw, &memory);
    return memory;
}
