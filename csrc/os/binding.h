/* Confines a whole process to some CPUs. */
#ifndef HW_OS_BINDING_H
#define HW_OS_BINDING_H

#include "base/idset.h"
#include "base/status.h"

/* Moves every thread of this process to `cpus`; threads and processes started later inherit them.
 * HW_ABSENT where the OS has no way to, and HW_DENIED where it refuses. Then none has moved. */
hw_status hw_os_bind_process(const hw_idset *cpus);

#endif
