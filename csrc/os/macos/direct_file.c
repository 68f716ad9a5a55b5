#include "os/posix/direct_file.h"

#include <fcntl.h>

bool hw_posix_bypass_cache(int direct, int buffered) {
    (void)buffered;
    return fcntl(direct, F_NOCACHE, 1) != -1;
}

/* macOS has no second way to ask. */
bool hw_posix_probe_cache(int buffered, int64_t offset, size_t size) {
    (void)buffered;
    (void)offset;
    (void)size;
    return false;
}
