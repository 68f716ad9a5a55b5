/* Decodes Windows's processor records. */
#ifndef HW_DECODE_WINDOWS_H
#define HW_DECODE_WINDOWS_H

#include "base/raw.h"
#include "decode/cpu.h"

/* Sets the core counts, each CPU's location, the caches and the job object's quota. Bit B of
 * processor group G is CPU number 64 * G + B. */
void hw_windows_cpu(const hw_raw_processors *processors, hw_cpu *cpu);
void hw_windows_arm_features(const uint64_t processor_features[2], hw_features *features);

#endif
