/* The limits on a Linux process's use of the CPUs. */
#ifndef HW_DECODE_LIMITS_H
#define HW_DECODE_LIMITS_H

#include "base/root.h"

/* One cgroup's own quota as a number of CPUs, or 0 if it has none. */
double hw_group_cpu_quota(hw_root *root, const char *folder, bool v2);
/* The throttled time in the text of a cgroup's cpu.stat, or HW_UNKNOWN. */
int64_t hw_group_throttled_ns(hw_text cpu_stat, bool v2);
/* The tightest cgroup quota as a number of CPUs, or 0 if there is none. */
double hw_linux_cpu_quota(hw_root *root);
/* The total time that quotas have throttled the process's cgroups, or HW_UNKNOWN. */
int64_t hw_linux_throttled_ns(hw_root *root);
/* Gets the CPUs that the process's cpuset allows, ignoring its affinity. False if they are
 * unknown. */
bool hw_linux_cpuset(hw_root *root, hw_idset *cpus);
/* Gets the affinity from a root's files: from proc/self/status, or else from the cpuset. */
bool hw_linux_affinity(hw_root *root, hw_idset *cpus);

#endif
