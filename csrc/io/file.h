/* An open checkpoint file. Any number of threads may read it at once. */
#ifndef HW_IO_FILE_H
#define HW_IO_FILE_H

#include "base/error.h"
#include "os/atomic.h"
#include "os/direct_file.h"

typedef struct {
    hw_os_file handles;       /* unless `released` */
    hw_os_file_status opened; /* as it was when it was opened */
    bool direct, released;
    hw_atomic direct_failed;
    char path[];
} hw_file;

/* One thread's use of a file. */
typedef struct {
    hw_file *file;
    hw_os_file handles;
} hw_file_use;

/* Without `direct`, every read goes through the page cache. Only regular files open. */
hw_file *hw_file_open(const char *path, bool direct, hw_error *error);
/* Closes the descriptors, so that each use opens the path anew. No thread may be using the file. */
void hw_file_release(hw_file *file);
void hw_file_close(hw_file *file);

/* Fails if a released file's path no longer leads to it. Otherwise hw_file_end must follow. */
bool hw_file_begin(hw_file *file, hw_file_use *use, hw_error *error);
void hw_file_end(const hw_file_use *use);

/* Whether direct I/O works on this file, and the page cache does not hold the range. */
bool hw_file_prefers_direct(const hw_file_use *use, int64_t offset, size_t size);
/* Reads all of a range, less what lies past the end that the file had when it was opened. With
 * `direct`, the range and `to` must be aligned to HW_DIRECT_BLOCK. */
bool hw_file_read(const hw_file_use *use, bool direct, int64_t offset, size_t size, char *to,
                  hw_error *error);
/* Fails if the file was written since it was opened, so that its header may no longer apply. */
bool hw_file_check_unchanged(hw_file *file, hw_error *error);

#endif
