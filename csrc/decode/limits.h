/* What a Linux process may use of the CPUs. */
#ifndef HW_DECODE_LIMITS_H
#define HW_DECODE_LIMITS_H

#include "base/root.h"

/* The tightest quota in CPUs, or 0. */
double hw_linux_cpu_quota(hw_root *root);
/* How long quotas have held the process's groups back so far, or HW_UNKNOWN. */
int64_t hw_linux_throttled_ns(hw_root *root);
/* The CPUs that the process's group allows, whatever its affinity is; false if no file says. */
bool hw_linux_cpuset(hw_root *root, hw_idset *cpus);
/* The affinity that a root's files show: from the process's status, else its cpuset. */
bool hw_linux_affinity(hw_root *root, hw_idset *cpus);

#endif
