/* Linux's mount table, as mountinfo or in the older format of proc/mounts. */
#ifndef HW_DECODE_MOUNTS_H
#define HW_DECODE_MOUNTS_H

#include "base/root.h"

/* Paths keep the kernel's octal escapes. */
typedef struct {
    hw_text root, point, type, options;
} hw_mount;

hw_text hw_mounts_read(hw_root *root);
/* Consumes the next well-formed line of `table`, in either format. Returns false at the end. */
bool hw_mounts_next(hw_text *table, hw_mount *mount);
/* Undoes the escapes and drops a final slash, so "/" becomes "". False if it does not fit. */
bool hw_mounts_path(hw_text escaped, char *out, size_t capacity);
/* Whether something such as LXCFS is mounted over proc/meminfo, which then describes a
 * container. */
bool hw_mounts_cover_meminfo(hw_text table);
/* The size option of the file system at /dev/shm, or HW_UNKNOWN. */
int64_t hw_mounts_shm_bytes(hw_text table);

#endif
