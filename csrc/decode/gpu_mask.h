/* Parses GPU masks: the environment variables that choose which GPUs a process sees. */
#ifndef HW_DECODE_GPU_MASK_H
#define HW_DECODE_GPU_MASK_H

#include "decode/gpu.h"

/* The positions of the selected GPUs in the full list, in the order that the process sees them. */
typedef struct {
    int count;
    int at[HW_MAX_GPUS];
} hw_gpu_choice;

/* Both functions select among `count` GPUs (at most HW_MAX_GPUS). `uuids` has each GPU's UUID, or
 * absent text if it is unknown. */

/* CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, as torch reads them. Items past the 1,024th are
 * not read. */
void hw_decode_cuda_mask(hw_text mask, const hw_text *uuids, int count, hw_gpu_choice *choice);
/* ROCR_VISIBLE_DEVICES, as ROCm's runtime reads it: numbers and UUIDs can be mixed, letter case
 * does not matter, and a repeated GPU ends the list instead of invalidating it. */
void hw_decode_rocr_mask(hw_text mask, const hw_text *uuids, int count, hw_gpu_choice *choice);

#endif
