/* A large file that many threads read at once, through the page cache or around it (direct I/O).
 * Functions that return an int return 0 or an errno. */
#ifndef HW_OS_DIRECT_FILE_H
#define HW_OS_DIRECT_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The offset, size and address of a direct read are multiples of this. */
#define HW_DIRECT_BLOCK ((size_t)4096)
#define HW_NO_HANDLE ((intptr_t)-1)

typedef struct {
    intptr_t buffered;
    intptr_t direct; /* HW_NO_HANDLE where every read goes through the cache */
    bool mincore_works;
} hw_os_file;

typedef struct {
    bool regular;
    int64_t size;
    int64_t modified;       /* in the OS's own unit */
    uint64_t device, inode; /* distinguish this file from a replacement at the same path */
} hw_os_file_status;

/* `path` is UTF-8 on Windows. Opening a pipe does not wait for its writer. `direct` takes effect
 * only if the OS reports which pages are cached, because a direct read would fetch those from disk
 * again. */
int hw_os_file_open(hw_os_file *file, const char *path, bool direct);
void hw_os_file_close(const hw_os_file *file);
int hw_os_file_stat(const hw_os_file *file, hw_os_file_status *status);
/* As far as the OS allows, makes every later write change `modified`, even through a mapping. */
void hw_os_file_expose_writes(const hw_os_file *file);
/* One read from `buffered` or `direct`. `count` may be short, and is 0 at the end of the file. */
int hw_os_file_read(intptr_t handle, int64_t offset, size_t size, char *to, size_t *count);
/* Whether most of a range is in the page cache, judging by a sample. True if that is unknown. */
bool hw_os_file_is_cached(const hw_os_file *file, int64_t offset, size_t size);

#endif
