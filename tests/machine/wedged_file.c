/* Preloaded, this makes a read of a file that says "wedged" hang, as one of a stuck driver does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

ssize_t read(int fd, void *buf, size_t nbytes) {
    ssize_t (*real)(int, void *, size_t) = dlsym(RTLD_NEXT, "read");
    ssize_t count = real(fd, buf, nbytes);
    while (count >= 6 && memcmp(buf, "wedged", 6) == 0)
        pause();
    return count;
}
