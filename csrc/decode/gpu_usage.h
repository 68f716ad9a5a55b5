/* What one GPU is doing at this moment, with field names that suit every vendor. */
#ifndef HW_DECODE_GPU_USAGE_H
#define HW_DECODE_GPU_USAGE_H

#include "base/root.h"

/* Any more processes on one GPU are left out. */
#define HW_MAX_GPU_PROCESSES 256

/* The readings come in parts, because some cost far more than others. */
typedef enum { HW_GPU_ACTIVITY, HW_GPU_COUNTERS, HW_GPU_PROCESSES } hw_gpu_usage_part;

/* The bits of `slowdowns`, which SLOWDOWN_FIELDS in hwcfg._gpu.vendors.meter names in order. */
enum {
    HW_SLOWED_BY_HARDWARE = 1,
    HW_SLOWED_BY_HEAT = 2,
    HW_SLOWED_BY_POWER_BRAKE = 4,
    HW_SLOWED_BY_DRIVER_FOR_HEAT = 8
};

/* A number that is unknown, or belongs to a part that was not read, is HW_UNKNOWN. */
typedef struct {
    /* The driver's code for the first call that failed, or 0. A reading that is unsupported or
     * forbidden is no failure. */
    int error;
    /* HW_GPU_ACTIVITY */
    int64_t busy_percent, memory_bytes, power_mw, slowdowns;
    /* HW_GPU_COUNTERS, which start from 0 when the driver is loaded */
    int64_t energy_mj, ecc_uncorrected;
    /* HW_GPU_PROCESSES. The driver may give the PIDs of another PID namespace. */
    int64_t process_count;
    uint32_t pids[HW_MAX_GPU_PROCESSES];
} hw_gpu_usage;

void hw_gpu_usage_clear(hw_gpu_usage *usage);
void hw_gpu_usage_add_process(hw_gpu_usage *usage, uint32_t pid);

/* Reads one part from the files of the amdgpu driver and of KFD. */
void hw_decode_amd_usage(hw_root *root, int render_minor, hw_gpu_usage_part part,
                         hw_gpu_usage *usage);

#endif
