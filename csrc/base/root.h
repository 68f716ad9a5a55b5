/* A tree of Linux's proc/ and sys/ files: the live machine, a folder, or a capture in memory.
 * Decoders read only through it, so the same code detects and replays. It is not thread-safe. */
#ifndef HW_BASE_ROOT_H
#define HW_BASE_ROOT_H

#include "base/idset.h"
#include "base/status.h"

#define HW_MAX_PATH 4096
/* Room for the cpuinfo of 16,384 CPUs. A larger file counts as unreadable. */
#define HW_MAX_FILE_BYTES ((size_t)64 << 20)

typedef struct hw_root hw_root;
typedef void hw_entry_visitor(void *context, hw_text name);

struct hw_root {
    /* Fills `buffer` with the file, or with at least its first `enough` bytes. */
    hw_status (*read)(hw_root *root, const char *path, size_t enough);
    hw_status (*list)(hw_root *root, const char *path, hw_entry_visitor *visit, void *context);
    /* Fills `buffer` with a symbolic link's target; NULL for a backend without links. */
    hw_status (*read_link)(hw_root *root, const char *path);
    /* Frees what the backend holds; may be NULL. */
    void (*release)(hw_root *root);
    void *backend;
    /* True for the running machine, where system calls may be used alongside these files. */
    bool live;
    /* The outcome of the last read or listing. */
    hw_status status;
    char *buffer;
    size_t size, capacity;
};

/* Paths are printf formats relative to the root: "sys/devices/system/cpu/cpu%d/online".
 * Text is valid until the next read, and absent if the file cannot be read. */
hw_text hw_root_read(hw_root *root, const char *format, ...) HW_PRINTF(2);
/* Reads at least the first `enough` bytes. Use it for files that the kernel generates slowly. */
hw_text hw_root_read_start(hw_root *root, size_t enough, const char *format, ...) HW_PRINTF(3);
int64_t hw_root_number(hw_root *root, const char *format, ...) HW_PRINTF(2);
/* Reads a symbolic link's target without following it. */
hw_text hw_root_read_link(hw_root *root, const char *format, ...) HW_PRINTF(2);
/* Visits a folder's entries in no particular order. The visitor may read files. */
bool hw_root_list(hw_root *root, hw_entry_visitor *visit, void *context, const char *format, ...)
    HW_PRINTF(4);
/* Collects the N of every entry named `prefix` + N. Returns false if there is none. */
bool hw_root_numbered(hw_root *root, hw_idset *ids, const char *prefix, const char *format, ...)
    HW_PRINTF(4);
void hw_root_close(hw_root *root);

/* For backends: the first makes room for `extra` bytes after `size`, and the second replaces the
 * buffer's contents. */
hw_status hw_root_reserve(hw_root *root, size_t extra);
hw_status hw_root_fill(hw_root *root, hw_text contents);

#endif
