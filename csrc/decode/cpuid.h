/* A table of CPUID leaves, filled from the CPU or from the output of `cpuid -r`. */
#ifndef HW_DECODE_CPUID_H
#define HW_DECODE_CPUID_H

#include "base/text.h"

enum { HW_EAX, HW_EBX, HW_ECX, HW_EDX };

#define HW_CPUID_HYPERVISOR UINT32_C(0x40000000)

typedef struct {
    uint32_t leaf, subleaf, registers[4];
} hw_cpuid_leaf;

/* Only the leaves that decoders use are kept. */
typedef struct {
    int count;
    hw_cpuid_leaf leaves[48];
} hw_cpuid;

typedef void hw_cpuid_source(uint32_t leaf, uint32_t subleaf, uint32_t registers[4]);

/* Calls `source` once for each leaf. The table stays empty if it returns only zeros. */
void hw_cpuid_collect(hw_cpuid *cpuid, hw_cpuid_source *source);
/* Reads the first CPU of a dump; false if the text has no leaf 0. */
bool hw_cpuid_parse(hw_cpuid *cpuid, hw_text dump);
/* Returns a leaf's four registers. They are zeros if the leaf is absent or is above the highest
 * leaf that the CPU reports. */
const uint32_t *hw_cpuid_get(const hw_cpuid *cpuid, uint32_t leaf, uint32_t subleaf);

#endif
