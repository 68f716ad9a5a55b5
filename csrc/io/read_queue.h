/* Ranges of files, handed out to threads as chunks of a size that suits a disk. */
#ifndef HW_IO_READ_QUEUE_H
#define HW_IO_READ_QUEUE_H

#include "io/file.h"
#include "os/thread.h"

/* Bytes of a file and their destination, on the host or on a GPU. Never empty. */
typedef struct {
    hw_file *file;
    int64_t offset;
    size_t size;
    char *to;
} hw_file_range;

/* Shared with a thread that watches the read. It may stop the read by setting `cancelled`, and pace
 * it by `limit`: unless that is 0, no chunk starts that would take `bytes_started` past it. */
typedef struct {
    hw_atomic bytes_started, bytes_done, limit, cancelled;
} hw_progress;

/* A paced chunk is cut to whole huge pages, so a limit must leave room for one. */
#define HW_READ_STEP ((size_t)2 << 20)

/* What to read, and how far that has come. */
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
    hw_mutex lock;                  /* guards the rest */
    size_t next_range, taken_bytes; /* the latter of that range */
    bool failed;
    hw_error error;
} hw_read_queue;

size_t hw_read_request_size(hw_read_request request);

/* A chunk, widened to whole blocks, fits in `chunk_bytes`, which is at least HW_DIRECT_BLOCK. With
 * `merge`, one chunk may cover several ranges that follow each other in a file. */
void hw_read_queue_init(hw_read_queue *queue, hw_read_request request, size_t chunk_bytes,
                        bool merge);
/* Waits for the limit to allow a chunk. False once nothing is left, a thread has failed or the read
 * is cancelled. */
bool hw_read_queue_take(hw_read_queue *queue, hw_chunk *chunk);
/* Stops the other threads. The first error is kept. */
void hw_read_queue_fail(hw_read_queue *queue, const hw_error *error);
/* Ends the queue once every thread is done. True if every byte was read from unchanged files. */
bool hw_read_queue_finish(hw_read_queue *queue, hw_error *error);

/* Reads the blocks around a chunk into an aligned `buffer` of `chunk_bytes`. Returns the address of
 * the chunk's first byte, or NULL. */
char *hw_chunk_read(const hw_chunk *chunk, const hw_file_use *use, bool direct, char *buffer,
                    hw_error *error);
/* The part of the chunk's range `index` that lies within the chunk. */
hw_file_range hw_chunk_part(const hw_chunk *chunk, size_t index);

#endif
