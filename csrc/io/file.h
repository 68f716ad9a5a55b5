/* An open checkpoint file. Any number of threads may read it at once. */
#ifndef HW_IO_FILE_H
#define HW_IO_FILE_H

#include "base/error.h"
#include "os/atomic.h"
#include "os/direct_file.h"

typedef struct {
    hw_os_file handles;       /* valid unless `released` */
    hw_os_file_status opened; /* the file's status when it was opened */
    bool direct, released;
    hw_atomic direct_failed;
    char path[];
} hw_file;

/* The handles that one thread reads with, between hw_file_begin and hw_file_end. */
typedef struct {
    hw_file *file;
    hw_os_file handles;
} hw_file_use;

/* Without `direct`, every read goes through the page cache. Fails unless the file is a regular
 * file. */
hw_file *hw_file_open(const char *path, bool direct, hw_error *error);
/* Closes the descriptors, so that hw_file_begin reopens the path each time. No thread may be using
 * the file. */
void hw_file_release(hw_file *file);
void hw_file_close(hw_file *file);

/* Fails if a released file has been changed, replaced or deleted. On success the caller must call
 * hw_file_end. */
bool hw_file_begin(hw_file *file, hw_file_use *use, hw_error *error);
void hw_file_end(const hw_file_use *use);

/* Returns true if direct I/O works on this file and the range is not in the page cache. */
bool hw_file_prefers_direct(const hw_file_use *use, int64_t offset, size_t size);
/* Reads a whole range, except for any part beyond the size that the file had when it was opened.
 * With `direct`, the range and `to` must be aligned to HW_DIRECT_BLOCK. */
bool hw_file_read(const hw_file_use *use, bool direct, int64_t offset, size_t size, char *to,
                  hw_error *error);
/* Fails if the file has been modified since it was opened, as its header may then be out of
 * date. */
bool hw_file_check_unchanged(hw_file *file, hw_error *error);

#endif
