/* A GPU's description, shared by all drivers, and the properties that its architecture implies. */
#ifndef HW_DECODE_GPU_H
#define HW_DECODE_GPU_H

#include "base/root.h"

/* The limit on cards, partitions and MIG slices combined. Any more are left out. */
#define HW_MAX_GPUS 256

/* Unknown text is empty. Unknown numbers and flags are HW_UNKNOWN. */
typedef struct {
    char name[96], uuid[96], pci_bus_id[24], arch[24];
    int64_t major, minor, total_bytes, free_bytes, numa_node, device_id;
    int64_t units; /* NVIDIA's streaming multiprocessors, or AMD's compute units */
    int64_t bf16, tf32, fp8, unified_memory;
    /* The driver's own number for the GPU: NVML's index of the card, or the DRM render node's
     * minor. */
    int64_t number;
    /* `mig` marks a MIG slice. `mig_mode` marks a card in MIG mode, of which only the slices are
     * usable. */
    bool mig, mig_mode;
    /* The error that makes the GPU unusable, or 0: an NVML error code, or for AMD a hw_status. */
    int error;
} hw_gpu;

typedef struct {
    int count;
    char driver_version[80];
    int64_t cuda_version; /* the newest that the driver runs, as 1000 * major + 10 * minor */
    hw_gpu at[HW_MAX_GPUS];
} hw_gpu_list;

/* The values that only hwcfg.specs needs. Most of them change while the GPU runs. */
typedef struct {
    char vbios[64], performance_level[32];
    int64_t core_mhz, memory_mhz;
} hw_gpu_state;

#define HW_UNKNOWN_GPU_STATE ((hw_gpu_state){.core_mhz = HW_UNKNOWN, .memory_mhz = HW_UNKNOWN})

void hw_gpu_list_clear(hw_gpu_list *list);
/* Appends an entry whose fields are all unknown and returns it, or NULL if the list is full. */
hw_gpu *hw_gpu_list_add(hw_gpu_list *list);

/* These two set the compute capability, the arch and the supported number formats, and mark
 * integrated GPUs as having unified memory. `target` is KFD's gfx_target_version. */
void hw_gpu_set_nvidia_arch(hw_gpu *gpu, int major, int minor);
void hw_gpu_set_amd_arch(hw_gpu *gpu, int64_t target);

/* Sets the units from NVML's count of float32 lanes, if the architecture's SM is a known one. */
void hw_gpu_set_nvidia_units(hw_gpu *gpu, int64_t lanes);

/* Sets the PCI bus id in Linux's format, and the NUMA node that `root` has for that address. */
void hw_gpu_set_address(hw_gpu *gpu, hw_root *root, uint32_t domain, uint32_t bus, uint32_t device,
                        uint32_t function);

#endif
