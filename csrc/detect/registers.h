/* The values that come from registers and system calls rather than files. They are fetched from
 * this machine or read from a capture. */
#ifndef HW_DETECT_REGISTERS_H
#define HW_DETECT_REGISTERS_H

#include "base/raw.h"
#include "base/root.h"
#include "decode/cpuid.h"
#include "decode/features.h"

/* The folder in which a capture stores these values. */
#define HW_CAPTURED "hwcfg/"

typedef struct {
    hw_raw_host host;
    hw_cpuid cpuid;
    uint64_t xcr0;
} hw_registers;

void hw_registers_fetch(hw_registers *registers);
/* Gets the registers of `root`, which are empty for a plain folder. A `dump` that is not NULL
 * replaces CPUID. */
void hw_registers_of(hw_root *root, const hw_cpuid *dump, hw_registers *registers);
/* Leaves `features` unchanged if the registers have no feature bits. */
void hw_registers_features(const hw_registers *registers, hw_features *features);

#endif
