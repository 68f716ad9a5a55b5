#define _GNU_SOURCE
#include "os/disk_space.h"

#include <fcntl.h>

bool hw_os_reserve_space(int descriptor, int64_t offset, int64_t size) {
    return fallocate(descriptor, FALLOC_FL_KEEP_SIZE, offset, size) == 0;
}
