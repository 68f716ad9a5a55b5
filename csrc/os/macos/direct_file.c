#include "os/posix/direct_file.h"

#include <fcntl.h>

bool hw_posix_bypass_cache(int direct, int buffered) {
    (void)buffered;
    return fcntl(direct, F_NOCACHE, 1) != -1;
}

/* macOS has no alternative to mincore. */
int hw_posix_probe_cache(int buffered, int64_t offset, size_t size) {
    (void)buffered;
    (void)offset;
    (void)size;
    return -1;
}

/* macOS cannot be asked whether a file has a writer. */
void hw_os_file_expose_writes(const hw_os_file *file) {
    (void)file;
}
