/* Permission to use Intel's Advanced Matrix Extensions. */
#ifndef HW_OS_AMX_H
#define HW_OS_AMX_H

#include <stdbool.h>

/* Asks the OS to let this process use the tile registers, on a CPU that has them. The permission
 * lasts until the process calls exec. */
bool hw_os_enable_amx(void);

#endif
