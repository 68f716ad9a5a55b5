#include "decode/limits.h"

#include "decode/cgroup.h"

double hw_group_cpu_quota(hw_root *root, const char *folder, bool v2) {
    int64_t quota, period;
    if (v2) {
        hw_text rest = hw_root_read(root, "%s/cpu.max", folder), word;
        hw_text_word(&rest, &word);
        quota = hw_text_number(word);
        period = hw_text_number(rest);
    } else {
        quota = hw_root_number(root, "%s/cpu.cfs_quota_us", folder);
        period = quota > 0 ? hw_root_number(root, "%s/cpu.cfs_period_us", folder) : HW_UNKNOWN;
    }
    /* The kernel allows no period under 1 ms, so a shorter one means that the file was
     * truncated. */
    return quota <= 0 || period < 1000 ? 0 : (double)quota / (double)period;
}

static bool tighten_quota(hw_root *root, const char *folder, bool v2, void *context) {
    double *tightest = context, cpus = hw_group_cpu_quota(root, folder, v2);
    if (cpus > 0 && (*tightest == 0 || cpus < *tightest))
        *tightest = cpus;
    return true;
}

double hw_linux_cpu_quota(hw_root *root) {
    double quota = 0;
    hw_cgroup_walk(root, "cpu", tighten_quota, &quota);
    return quota;
}

int64_t hw_group_throttled_ns(hw_text cpu_stat, bool v2) {
    int64_t unit = v2 ? 1000 : 1;
    int64_t count =
        hw_text_number(hw_text_field(cpu_stat, v2 ? "throttled_usec" : "throttled_time", ' '));
    return count >= 0 && count <= INT64_MAX / unit ? count * unit : HW_UNKNOWN;
}

static bool add_throttling(hw_root *root, const char *folder, bool v2, void *context) {
    int64_t *total = context, before = *total > 0 ? *total : 0;
    int64_t throttled = hw_group_throttled_ns(hw_root_read(root, "%s/cpu.stat", folder), v2);
    if (throttled >= 0 && throttled <= INT64_MAX - before)
        *total = before + throttled;
    return true;
}

int64_t hw_linux_throttled_ns(hw_root *root) {
    int64_t total = HW_UNKNOWN;
    hw_cgroup_walk(root, "cpu", add_throttling, &total);
    return total;
}

static bool take_nearest_cpuset(hw_root *root, const char *folder, bool v2, void *context) {
    static const char *const files[] = {"cpuset.cpus.effective", "cpuset.effective_cpus",
                                        "cpuset.cpus", "cpus"};
    hw_idset *cpus = context;
    (void)v2;
    for (size_t i = 0; i < HW_COUNT(files) && hw_idset_next(cpus, 0) < 0; i++)
        hw_idset_parse_list(hw_root_read(root, "%s/%s", folder, files[i]), cpus);
    return hw_idset_next(cpus, 0) < 0;
}

bool hw_linux_cpuset(hw_root *root, hw_idset *cpus) {
    *cpus = (hw_idset){0};
    hw_cgroup_walk(root, "cpuset", take_nearest_cpuset, cpus);
    return hw_idset_next(cpus, 0) >= 0;
}

bool hw_linux_affinity(hw_root *root, hw_idset *cpus) {
    hw_text status = hw_root_read(root, "proc/self/status");
    return hw_idset_parse_list(hw_text_field(status, "Cpus_allowed_list", ':'), cpus) ||
           hw_idset_parse_mask(hw_text_field(status, "Cpus_allowed", ':'), cpus) ||
           hw_linux_cpuset(root, cpus);
}
