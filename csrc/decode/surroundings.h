/* Follows the memory, OOM kills, CPU quota and pressure of a job's cgroups and of its host. */
#ifndef HW_DECODE_SURROUNDINGS_H
#define HW_DECODE_SURROUNDINGS_H

#include "base/root.h"
#include "decode/sample.h"

/* Ancestors beyond this depth are ignored. Kubernetes and Slurm nest about six. */
#define HW_MAX_LEVELS 16

/* A counter of the kernel, and how much it has risen while it was followed. */
typedef struct {
    int64_t last, total;
    bool has_last;
} hw_counter;

typedef struct {
    char *folder;
    /* A memory limit in bytes or a quota in thousandths of a CPU, or HW_UNKNOWN. */
    int64_t limit;
    hw_counter limit_hits, periods, throttled_periods, throttled_ns;
} hw_level;

/* The job's own cgroup for one controller, and then its ancestors. */
typedef struct {
    hw_level at[HW_MAX_LEVELS];
    int count;
    bool v2;
} hw_levels;

/* A zeroed one follows no cgroup yet. */
typedef struct {
    hw_levels memory, cpu;
    hw_counter group_oom_kills, host_oom_kills, pressure_us[3];
    int64_t limit_hits, hit_limit, hit_level, periods, throttled_periods, throttled_ns;
} hw_surroundings;

/* Finds the cgroups of a process, whose PID is given as text, and reads their limits. The totals
 * carry over from any cgroups that were followed before. */
void hw_surroundings_locate(hw_surroundings *around, hw_root *root, const char *process);
/* Reads the limits again, since they can change while a job runs. */
void hw_surroundings_read_limits(hw_surroundings *around, hw_root *root);
/* Fills the fields of `sample` that concern the cgroups and the host. Unless it `is_thorough`, it
 * leaves the pressure as it was, and the host's OOM kills too if the cgroup counts its own. */
void hw_surroundings_read(hw_surroundings *around, hw_root *root, bool is_thorough,
                          hw_system_sample *sample);
void hw_surroundings_free(hw_surroundings *around);

#endif
