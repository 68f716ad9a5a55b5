/* Sets the CPU affinity of a whole process. */
#ifndef HW_OS_BINDING_H
#define HW_OS_BINDING_H

#include "base/idset.h"
#include "base/status.h"

/* Moves every thread of this process to `cpus`; threads and processes started later inherit them.
 * Returns HW_ABSENT if the OS cannot do this and HW_DENIED if it refuses; no thread moves then. */
hw_status hw_os_bind_process(const hw_idset *cpus);

#endif
