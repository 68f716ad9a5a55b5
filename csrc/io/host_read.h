/* Reading ranges of files into host memory on several threads. */
#ifndef HW_IO_HOST_READ_H
#define HW_IO_HOST_READ_H

#include "io/read_queue.h"

#define HW_MAX_READ_THREADS 64
/* The most bytes in one read. It is also the size of the bounce buffer that a thread needs for
 * direct reads to an unaligned destination. */
#define HW_LARGEST_HOST_CHUNK ((size_t)8 << 20)

/* The calling thread counts as one of the `threads`. A range whose offset, size and destination are
 * multiples of HW_DIRECT_BLOCK is read in place, without a copy. To allow that, a range may extend
 * past the end of its file. */
bool hw_read_to_host(hw_read_request request, int threads, hw_error *error);

#endif
