/* Decodes arm64's HWCAP bits and its MIDR register. */
#ifndef HW_DECODE_ARM_H
#define HW_DECODE_ARM_H

#include "decode/cpu.h"

void hw_arm_features(const uint64_t hwcap[2], hw_features *features);

/* A core's "design" is an id made of its implementer and part numbers, without its revision. */
uint32_t hw_arm_design(int64_t implementer, int64_t part);
uint32_t hw_arm_design_of_midr(uint64_t midr);
/* Sets the vendor and the name ("Cortex-A55 + Cortex-A76") from the designs in `cpu->places`, or
 * from the design `fallback` if those are all unknown. */
void hw_arm_identity(hw_cpu *cpu, uint32_t fallback);

#endif
