/* Decodes macOS's sysctl values. */
#ifndef HW_DECODE_MACOS_H
#define HW_DECODE_MACOS_H

#include "base/raw.h"
#include "decode/cpu.h"

/* Sets the CPU's name, core counts and caches. */
void hw_macos_cpu(hw_sysctl *sysctl, hw_cpu *cpu);
void hw_macos_arm_features(hw_sysctl *sysctl, hw_features *features);
/* Adds AVX-512's bits to `xcr0` if the CPU supports it. macOS sets them only after a thread has
 * first used AVX-512. */
uint64_t hw_macos_xcr0(hw_sysctl *sysctl, uint64_t xcr0);
/* Returns "Rosetta 2", HW_SOME_HYPERVISOR in a virtual machine, or NULL. */
const char *hw_macos_hypervisor(hw_sysctl *sysctl);
int64_t hw_macos_max_clock_mhz(hw_sysctl *sysctl);

#endif
