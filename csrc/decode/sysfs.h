/* CPU topology from Linux's sys/. Except for hw_sysfs_online, these functions need the online CPUs
 * to be set already. */
#ifndef HW_DECODE_SYSFS_H
#define HW_DECODE_SYSFS_H

#include "base/root.h"
#include "decode/cpu.h"

#define HW_SYS_CPU "sys/devices/system/cpu"

bool hw_sysfs_online(hw_root *root, hw_idset *online);
/* Sets each CPU's core and package. */
void hw_sysfs_places(hw_root *root, hw_cpu *cpu);
void hw_sysfs_nodes(hw_root *root, hw_cpu *cpu);
void hw_sysfs_caches(hw_root *root, hw_cpu *cpu);
/* Gets the CPUs that share CPU `id`'s cache number `index`, and returns their count. */
int hw_sysfs_cache_sharers(hw_root *root, int id, int index, hw_idset *sharers);
/* Sets the Arm core design of each CPU whose design is still unknown. */
void hw_sysfs_designs(hw_root *root, hw_cpu *cpu);
/* Marks the efficiency cores; call it after the caches and designs are known. */
void hw_sysfs_efficiency(hw_root *root, hw_cpu *cpu);
int64_t hw_sysfs_max_clock_mhz(hw_root *root, const hw_idset *online);

#endif
