/* What Linux and macOS each supply to posix/direct_file.c. */
#ifndef HW_OS_POSIX_DIRECT_FILE_H
#define HW_OS_POSIX_DIRECT_FILE_H

#include "os/direct_file.h"

/* Turns direct I/O on for `direct`. `buffered` is the same file's other descriptor. */
bool hw_posix_bypass_cache(int direct, int buffered);
/* For a file on which mincore does not work: 1 if a range is cached, 0 if not, -1 if unknown. */
int hw_posix_probe_cache(int buffered, int64_t offset, size_t size);

#endif
