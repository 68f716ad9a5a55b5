#define _GNU_SOURCE
#include "os/posix/direct_file.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "os/thread.h"

#define READ_NOWAIT 8 /* RWF_NOWAIT, which older C libraries lack, as they do preadv2 */

bool hw_posix_bypass_cache(int direct, int buffered) {
    if (fcntl(direct, F_SETFL, O_DIRECT) != 0)
        return false;
    /* Read-ahead would fetch what the direct reads are about to fetch. */
    posix_fadvise(buffered, 0, 0, POSIX_FADV_RANDOM);
    return true;
}

/* A read that may not wait succeeds only on a cached page. A miss may fetch that page, so the clock
 * picks a different one each time. */
bool hw_posix_probe_cache(int buffered, int64_t offset, size_t size) {
    char byte = 0;
    struct iovec into = {&byte, 1};
    int64_t at = offset + hw_clock_ns() % (int64_t)size;
    return syscall(SYS_preadv2, (long)buffered, &into, 1L, at, 0L, (long)READ_NOWAIT) == 1;
}
