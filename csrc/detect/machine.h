/* Detects the CPU, memory and host by choosing among the decoders. `dump` is a CPUID table that
 * replaces the root's own, or NULL. */
#ifndef HW_DETECT_MACHINE_H
#define HW_DETECT_MACHINE_H

#include "decode/cpu.h"
#include "decode/cpuid.h"
#include "decode/memory.h"

typedef struct {
    char release[128], identity[192];
    const char *hypervisor, *container;
    int64_t max_clock_mhz;
} hw_host;

/* Free the result with hw_cpu_free. */
void hw_detect_cpu(hw_root *root, const hw_cpuid *dump, hw_cpu *cpu);
/* This can hang if `ask_driver` is true, so the user's process then calls it through
 * detect/watchdog.h. */
hw_memory hw_detect_memory(hw_root *root, bool ask_driver);
/* Adds the limit of a Slurm job: `live_grant` on the running machine, else the captured one. */
void hw_detect_job_memory(hw_root *root, int64_t live_grant, hw_memory *memory);
void hw_detect_host(hw_root *root, const hw_cpuid *dump, hw_host *host);

#endif
