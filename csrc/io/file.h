/* An open checkpoint file. Any number of threads may read it at once. */
#ifndef HW_IO_FILE_H
#define HW_IO_FILE_H

#include "base/error.h"
#include "os/atomic.h"
#include "os/direct_file.h"

typedef struct {
    hw_os_file handles;
    hw_os_file_status opened; /* as it was when it was opened */
    hw_atomic direct_failed;
    char path[];
} hw_file;

/* Without `direct`, every read goes through the page cache. Only regular files open. */
hw_file *hw_file_open(const char *path, bool direct, hw_error *error);
void hw_file_close(hw_file *file);

/* Whether direct I/O works on this file, and the page cache does not hold the range. */
bool hw_file_prefers_direct(const hw_file *file, int64_t offset, size_t size);
/* Reads all of a range, less what lies past the end that the file had when it was opened. With
 * `direct`, the range and `to` must be aligned to HW_DIRECT_BLOCK. */
bool hw_file_read(hw_file *file, bool direct, int64_t offset, size_t size, char *to,
                  hw_error *error);
/* Fails if the file was written since it was opened, so that its header may no longer apply. */
bool hw_file_check_unchanged(const hw_file *file, hw_error *error);

#endif
