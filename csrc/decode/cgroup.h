/* Finds the folders of a process's control groups, version 1 or 2. */
#ifndef HW_DECODE_CGROUP_H
#define HW_DECODE_CGROUP_H

#include "base/root.h"

/* Returns whether the group's ancestors are still of interest. */
typedef bool hw_cgroup_callback(hw_root *root, const char *folder, bool v2, void *context);

/* Calls back with the process's group under a controller ("cpu", "cpuset", "memory") and then with
 * each ancestor that is mounted. A folder need not exist, and may come twice. */
void hw_cgroup_walk(hw_root *root, const char *controller, hw_cgroup_callback *callback,
                    void *context);

#endif
