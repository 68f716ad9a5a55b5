/* Reads what an NVIDIA GPU is doing. None of these calls starts CUDA or creates a context. */
#ifndef HW_DETECT_NVML_USAGE_H
#define HW_DETECT_NVML_USAGE_H

#include "decode/gpu_usage.h"

/* Reads one part for the card with NVML index `index`; call hw_nvml_start first. `slice` is -1 for
 * the whole card, or else counts its MIG slices in the order of hw_nvml_list. A slice has its own
 * memory and processes and its card's faults, but no known use, power or energy. */
void hw_nvml_usage(unsigned index, int slice, hw_gpu_usage_part part, hw_gpu_usage *usage);

#endif
