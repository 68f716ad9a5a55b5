/* Roots backed by the file system, and single paths of the running machine. */
#ifndef HW_OS_FILES_H
#define HW_OS_FILES_H

#include "base/root.h"

/* Opens `folder` (UTF-8 on Windows), or the running machine if it is NULL. Only regular files are
 * read from a folder, and no link leads out of it. Close with hw_root_close. */
hw_status hw_os_open_root(hw_root *root, const char *folder);

/* Whether the running machine has a file or folder at `path`, which is UTF-8 on Windows. */
bool hw_os_exists(const char *path);

/* Reads up to `capacity` bytes from the start of a file of the running machine into `buffer`. The
 * text is absent if the file cannot be opened. The path is UTF-8 on Windows. */
hw_text hw_os_read_start(const char *path, char *buffer, size_t capacity);

/* HW_OK if this process may read and write the device at an absolute path, else HW_ABSENT or
 * HW_DENIED. The device is not opened. */
hw_status hw_os_device_access(const char *path);

#endif
