/* Finds the folders of a process's control groups, version 1 or 2. */
#ifndef HW_DECODE_CGROUP_H
#define HW_DECODE_CGROUP_H

#include "base/root.h"

/* Returns true to go on to the group's parent, and false to stop the walk. */
typedef bool hw_cgroup_callback(hw_root *root, const char *folder, bool v2, void *context);

/* Calls `callback` with the folder of the process's cgroup for one controller ("cpu", "cpuset",
 * "memory"), and then with that of each mounted ancestor. A folder may not exist, and may be passed
 * twice. */
void hw_cgroup_walk(hw_root *root, const char *controller, hw_cgroup_callback *callback,
                    void *context);
/* Does the same for another process. `process` is its PID as text. */
void hw_cgroup_walk_process(hw_root *root, const char *process, const char *controller,
                            hw_cgroup_callback *callback, void *context);

#endif
