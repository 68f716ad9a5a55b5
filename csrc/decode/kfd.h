/* AMD GPUs from the kernel's KFD and DRM files, with no ROCm. */
#ifndef HW_DECODE_KFD_H
#define HW_DECODE_KFD_H

#include "decode/gpu.h"

/* Whether the kernel lists any compute node. */
bool hw_kfd_loaded(hw_root *root);

/* Every card and partition in ROCm's order. One that a device cgroup forbids is an entry with the
 * error HW_DENIED and no facts. */
void hw_decode_kfd(hw_root *root, hw_gpu_list *list);

/* Reading these wakes a sleeping card, so they are apart from the rest. */
hw_gpu_state hw_decode_drm_state(hw_root *root, int render_minor);

#endif
