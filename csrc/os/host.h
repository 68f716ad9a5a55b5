/* Raw facts that come from system calls and instructions instead of files. */
#ifndef HW_OS_HOST_H
#define HW_OS_HOST_H

#include "base/idset.h"
#include "base/raw.h"

/* The CPUs that the calling thread may run on; false if the OS does not restrict them. */
bool hw_os_affinity(hw_idset *cpus);
/* If an OpenMP runtime in this process has pinned the calling thread to `cpus`, adds the CPUs that
 * the runtime's other threads run on. It reads the environment, so no thread may be changing it. */
void hw_os_add_openmp_places(hw_idset *cpus);

/* Each fills in what its OS knows and leaves the other fields alone. */
void hw_os_fetch_host(hw_raw_host *host);
void hw_os_fetch_memory(hw_raw_memory *memory);
/* The caller frees `records`. */
void hw_os_fetch_processors(hw_raw_processors *processors);

/* EAX, EBX, ECX and EDX; zeros on other architectures. */
void hw_os_cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[4]);
/* The register states that the OS saves; 0 where it does not use XSAVE. */
uint64_t hw_os_xcr0(void);

#endif
