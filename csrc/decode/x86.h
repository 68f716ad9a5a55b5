/* Decodes CPUID leaves. */
#ifndef HW_DECODE_X86_H
#define HW_DECODE_X86_H

#include "decode/cpu.h"
#include "decode/cpuid.h"

/* XCR0's bits for the registers that each group of instructions needs saved. */
#define HW_XCR0_AVX UINT64_C(0x6)
#define HW_XCR0_AVX512 UINT64_C(0xe6)
#define HW_XCR0_AMX UINT64_C(0x60000)

void hw_x86_features(const hw_cpuid *cpuid, uint64_t xcr0, hw_features *features);
/* Sets the vendor, name, family and model. */
void hw_x86_identity(const hw_cpuid *cpuid, hw_cpu *cpu);
/* Adds the caches of the one CPU that ran CPUID. The number of instances stays unknown. */
void hw_x86_caches(const hw_cpuid *cpuid, hw_cpu *cpu);
int64_t hw_x86_max_clock_mhz(const hw_cpuid *cpuid);
/* Returns the hypervisor's name, HW_SOME_HYPERVISOR if it is not recognised, or NULL on bare
 * metal. */
const char *hw_x86_hypervisor(const hw_cpuid *cpuid);

#define HW_SOME_HYPERVISOR "unknown hypervisor"

#endif
