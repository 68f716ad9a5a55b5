#define _GNU_SOURCE
#include "os/posix/direct_file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "os/thread.h"

#define READ_NOWAIT 8 /* RWF_NOWAIT, which older C libraries lack, as they do preadv2 */
#define TWO_CLOCK_TICKS_NS 20000000 /* of the slowest clock for file timestamps */

bool hw_posix_bypass_cache(int direct, int buffered) {
    if (fcntl(direct, F_SETFL, O_DIRECT) != 0)
        return false;
    /* Read-ahead would fetch what the direct reads are about to fetch. */
    posix_fadvise(buffered, 0, 0, POSIX_FADV_RANDOM);
    return true;
}

/* A non-blocking (RWF_NOWAIT) read succeeds only on a cached page. A miss may fetch that page, so
 * the clock picks a different one each time. Overlayfs and FUSE, among others, refuse such a read.
 */
int hw_posix_probe_cache(int buffered, int64_t offset, size_t size) {
    char byte = 0;
    struct iovec into = {&byte, 1};
    int64_t at = offset + hw_clock_ns() % (int64_t)size;
    long count = syscall(SYS_preadv2, (long)buffered, &into, 1L, at, 0L, (long)READ_NOWAIT);
    return count >= 0 ? (int)count : errno == EAGAIN ? 0 : -1;
}

/* A read lease is refused with EAGAIN while the file is open for writing. Only the file's owner and
 * root may ask. A writer that opens it during the lease raises a signal, which by default would be
 * the fatal SIGIO; SIGURG is ignored. */
static bool has_writer(int descriptor) {
    if (fcntl(descriptor, F_SETSIG, SIGURG) != 0)
        return false;
    if (fcntl(descriptor, F_SETLEASE, F_RDLCK) != 0)
        return errno == EAGAIN;
    fcntl(descriptor, F_SETLEASE, F_UNLCK);
    return false;
}

/* A write through a mapping updates the file's mtime only if the page was clean, so dirty pages are
 * flushed first. The wait makes the next mtime differ from the last. Both steps are skipped if the
 * file has no writer, because flushing a file that was just saved takes seconds. */
void hw_os_file_expose_writes(const hw_os_file *file) {
    if (!has_writer((int)file->buffered))
        return;
    hw_sleep_ns(TWO_CLOCK_TICKS_NS);
    fdatasync((int)file->buffered);
}
