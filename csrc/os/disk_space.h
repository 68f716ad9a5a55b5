/* Reserves space on a disk for a file that will grow. */
#ifndef HW_OS_DISK_SPACE_H
#define HW_OS_DISK_SPACE_H

#include <stdbool.h>
#include <stdint.h>

/* Allocates a range of an open file and leaves its size as it is, so that appending there succeeds
 * even after the disk has filled. Returns false if it cannot. Only Linux does this, since only
 * there is a job watched. */
bool hw_os_reserve_space(int descriptor, int64_t offset, int64_t size);

#endif
