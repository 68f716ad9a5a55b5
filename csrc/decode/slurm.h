/* The memory that Slurm granted a job on this node, read from Slurm's environment variables because
 * a container may hide the cgroup that enforces it. */
#ifndef HW_DECODE_SLURM_H
#define HW_DECODE_SLURM_H

#include "decode/memory.h"

/* The value of an environment variable, or absent text. */
typedef hw_text hw_variable_reader(const char *name);

/* The grant in bytes. HW_UNKNOWN outside a job's own processes and for a job with the whole
 * node. */
int64_t hw_slurm_grant(hw_variable_reader *variable);
/* Applies the grant as a limit, unless Slurm's own cgroup limit or a tighter one is visible. */
void hw_slurm_apply_grant(hw_root *root, int64_t grant, hw_memory *memory);

#endif
