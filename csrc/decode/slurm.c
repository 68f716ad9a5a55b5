#include "decode/slurm.h"

#include <string.h>

#include "decode/cgroup.h"

/* Slurm's default MinRAMSpace. A smaller grant means that the node's memory was never
 * configured. */
#define MIN_MIB 30
#define MAX_MIB (INT64_MAX >> 20)

/* The largest count in a list such as "72(x2),36". */
static int64_t most_on_a_node(hw_text list) {
    int64_t most = HW_UNKNOWN;
    for (hw_text entry, digits; hw_text_split(&list, ',', &entry);)
        if (hw_text_split(&entry, '(', &digits) && hw_text_number(digits) > most)
            most = hw_text_number(digits);
    return most;
}

/* Under --threads-per-core=1, SLURM_CPUS_ON_NODE also counts the idle hardware threads, for which
 * Slurm grants no memory. */
static int64_t granted_cpus(hw_variable_reader *variable) {
    int64_t here = hw_text_number(variable("SLURM_CPUS_ON_NODE"));
    int64_t most = most_on_a_node(variable("SLURM_JOB_CPUS_PER_NODE"));
    return here <= 0 || (most > 0 && most < here) ? most : here;
}

int64_t hw_slurm_grant(hw_variable_reader *variable) {
    /* The shell that salloc starts on a login node has the memory variables, but neither of these
     * two. */
    if (!variable("SLURMD_NODENAME").size && !variable("SLURM_PROCID").size)
        return HW_UNKNOWN;
    const struct {
        const char *name;
        int64_t count;
    } requests[] = {
        {"SLURM_MEM_PER_NODE", 1},
        {"SLURM_MEM_PER_CPU", granted_cpus(variable)},
        {"SLURM_MEM_PER_GPU", hw_text_number(variable("SLURM_GPUS_ON_NODE"))},
    };
    /* A job inherits the variables of the job that submitted it, so several may be set and only the
     * largest is a safe upper bound. */
    int64_t largest = 0;
    for (size_t i = 0; i < HW_COUNT(requests); i++) {
        int64_t each = hw_text_number(variable(requests[i].name)), count = requests[i].count;
        if (each < 0)
            continue;
        if (each == 0 || count <= 0 || each > MAX_MIB / count)
            return HW_UNKNOWN;
        largest = each * count > largest ? each * count : largest;
    }
    return largest >= MIN_MIB ? largest << 20 : HW_UNKNOWN;
}

typedef struct {
    bool shows_limit;
    /* The memory use of the outermost visible cgroup that contains only this job, or HW_UNKNOWN. */
    int64_t used;
    bool at_top;
} step_view;

static bool inspect_cgroup(hw_root *root, const char *folder, bool v2, void *context) {
    step_view *view = context;
    bool in_step = strstr(folder, "/step_") != NULL;
    if (in_step && hw_group_memory_limit(root, folder, v2) >= 0)
        view->shows_limit = true;
    /* Inside a container the process's own cgroup is called "/". The machine's real v2 root cgroup
     * has no usage counter, so it is not mistaken for that. */
    if (in_step || (view->at_top && v2))
        view->used = hw_group_memory_used(root, folder, v2);
    return in_step && !view->shows_limit;
}

static int64_t process_memory_used(hw_root *root) {
    hw_text status = hw_root_read(root, "proc/self/status");
    int64_t anonymous = hw_text_size(hw_text_field(status, "RssAnon", ':'));
    int64_t shared = hw_text_size(hw_text_field(status, "RssShmem", ':'));
    return shared > 0 && anonymous <= INT64_MAX - shared ? anonymous + shared : anonymous;
}

void hw_slurm_apply_grant(hw_root *root, int64_t grant, hw_memory *memory) {
    if (grant <= 0 || (memory->limit >= 0 && memory->limit <= grant))
        return;
    bool at_top = hw_text_has_item(hw_root_read(root, "proc/self/cgroup"), '\n', "0::/");
    step_view view = {.used = HW_UNKNOWN, .at_top = at_top};
    hw_cgroup_walk(root, "memory", inspect_cgroup, &view);
    if (view.shows_limit)
        return;
    /* A cgroup that uses more than the grant must contain other jobs too. */
    bool counted = view.used >= 0 && view.used <= grant;
    hw_memory_add_limit(memory, grant, counted ? view.used : process_memory_used(root));
}
