#define _GNU_SOURCE
#include "os/amx.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "os/platform.h"

/* ARCH_REQ_XCOMP_PERM and the number of the tiles' XSAVE component, which the headers of kernels
 * before 5.16 lack. */
#define REQUEST_PERMISSION 0x1023L
#define TILE_DATA 18L

/* Linux refuses if a thread has an alternate signal stack that is too small to save the tiles. */
bool hw_os_enable_amx(void) {
#ifdef HW_X86_64
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}
