/* An LD_PRELOAD library that makes reads misbehave in the way that the DISK_FAULT environment
 * variable names. Small reads, such as those of headers, are not affected. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HEADER_BYTES 4096

static bool fault_is(const char *name) {
    const char *fault = getenv("DISK_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static ssize_t fail(int code) {
    errno = code;
    return -1;
}

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    ssize_t (*real)(int, void *, size_t, off_t) = dlsym(RTLD_NEXT, "pread");
    if (nbytes < HEADER_BYTES)
        return real(fd, buf, nbytes, offset);
    if (fault_is("refuses direct") && fcntl(fd, F_GETFL) & O_DIRECT)
        return fail(EINVAL);
    if (fault_is("bad sector") && offset + (off_t)nbytes > 5 << 20)
        return fail(EIO);
    while (fault_is("stalls"))
        usleep(1000);
    return real(fd, buf, fault_is("short reads") ? nbytes / 2 + 1 : nbytes, offset);
}

/* Linux reports every page as cached to a user who has no permission to write the file. */
int mincore(void *start, size_t len, unsigned char *vec) {
    int (*real)(void *, size_t, unsigned char *) = dlsym(RTLD_NEXT, "mincore");
    if (!fault_is("hides the cache") && !fault_is("keeps the cache secret"))
        return real(start, len, vec);
    memset(vec, 1, len / (size_t)getpagesize());
    return 0;
}

/* Overlayfs also rejects a non-blocking read, the other way to query the page cache. */
long syscall(long sysno, ...) {
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    if (sysno == SYS_preadv2 && fault_is("keeps the cache secret"))
        return fail(EOPNOTSUPP);
    long given[6];
    va_list rest;
    va_start(rest, sysno);
    for (int i = 0; i < 6; i++)
        given[i] = va_arg(rest, long);
    va_end(rest);
    return real(sysno, given[0], given[1], given[2], given[3], given[4], given[5]);
}
