#include "os/disk_space.h"

bool hw_os_reserve_space(int descriptor, int64_t offset, int64_t size) {
    (void)descriptor;
    (void)offset;
    (void)size;
    return false;
}
