/* AMD GPUs from the kernel's KFD and DRM files, with no ROCm. */
#ifndef HW_DECODE_KFD_H
#define HW_DECODE_KFD_H

#include "decode/gpu.h"

/* Whether the kernel lists any compute node. */
bool hw_kfd_loaded(hw_root *root);

/* Lists every card and partition in ROCm's order. A GPU that a device cgroup forbids gets an entry
 * with the error HW_DENIED and no other values. */
void hw_decode_kfd(hw_root *root, hw_gpu_list *list);

/* Reads the clocks, VBIOS and performance level. This is separate from hw_decode_kfd because
 * reading those files wakes a sleeping card. */
hw_gpu_state hw_decode_drm_state(hw_root *root, int render_minor);

#endif
