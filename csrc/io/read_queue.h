/* A queue that splits ranges of files into chunks for several reader threads. */
#ifndef HW_IO_READ_QUEUE_H
#define HW_IO_READ_QUEUE_H

#include "io/file.h"
#include "os/thread.h"

/* A non-empty range of a file, and its destination on the host or on a GPU. */
typedef struct {
    hw_file *file;
    int64_t offset;
    size_t size;
    char *to;
} hw_file_range;

/* The readers share this with a thread that watches them. That thread may stop the read by setting
 * `cancelled`, and throttle it by setting `limit`. Unless `limit` is 0, no chunk starts that would
 * take `bytes_started` past it. */
typedef struct {
    hw_atomic bytes_started, bytes_done, limit, cancelled;
} hw_progress;

/* A throttled chunk is rounded down to whole huge pages, so a limit must allow at least one. */
#define HW_READ_STEP ((size_t)2 << 20)

/* The ranges to read, and the progress so far. */
typedef struct {
    const hw_file_range *ranges;
    size_t count;
    hw_progress *progress;
} hw_read_request;

/* One read: `size` bytes at `offset`, which overlap `count` neighbouring ranges. */
typedef struct {
    const hw_file_range *ranges;
    size_t count;
    int64_t offset;
    size_t size;
} hw_chunk;

typedef struct {
    hw_read_request request;
    size_t chunk_bytes;
    bool merge;
    hw_mutex lock;                  /* guards the fields below */
    size_t next_range, taken_bytes; /* `taken_bytes` of range `next_range` are handed out */
    bool failed;
    hw_error error;
} hw_read_queue;

size_t hw_read_request_size(hw_read_request request);

/* Each chunk fits in `chunk_bytes` even after it is widened to whole blocks. `chunk_bytes` must be
 * at least HW_DIRECT_BLOCK. With `merge`, one chunk may cover several ranges that are adjacent in a
 * file. */
void hw_read_queue_init(hw_read_queue *queue, hw_read_request request, size_t chunk_bytes,
                        bool merge);
/* Takes the next chunk, waiting until the limit allows one. Returns false once nothing is left, a
 * thread has failed or the read is cancelled. */
bool hw_read_queue_take(hw_read_queue *queue, hw_chunk *chunk);
/* Stops the other threads. The first error is kept. */
void hw_read_queue_fail(hw_read_queue *queue, const hw_error *error);
/* Destroys the queue once every thread is done. Returns true if every byte was read and no file has
 * changed. */
bool hw_read_queue_finish(hw_read_queue *queue, hw_error *error);

/* Reads the blocks around a chunk into an aligned `buffer` of `chunk_bytes`. Returns the address of
 * the chunk's first byte, or NULL. */
char *hw_chunk_read(const hw_chunk *chunk, const hw_file_use *use, bool direct, char *buffer,
                    hw_error *error);
/* Returns the part of the chunk's range `index` that lies within the chunk. */
hw_file_range hw_chunk_part(const hw_chunk *chunk, size_t index);

#endif
