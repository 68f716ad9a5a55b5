/* The ring: staging buffers for copies between a GPU and pageable host memory or files. The buffers
 * (slots) are pinned once and then reused.
 *
 * The driver stages a pageable copy on a single thread, which is slower than the bus. Here each
 * worker thread has a few slots of its own, and fills or empties one while the bus transfers the
 * others. A ring serves one copy at a time, and its GPU must be current. */
#ifndef HW_CUDA_RING_H
#define HW_CUDA_RING_H

#include "cuda/layout.h"
#include "cuda/runtime.h"
#include "io/read_queue.h"

#define HW_RING_MAX_THREADS 64
#define HW_RING_MAX_DEPTH 16
#define HW_RING_MAX_CHUNK (256 * HW_MIB)

typedef struct {
    int threads;
    int depth;          /* slots for each thread */
    size_t chunk_bytes; /* at least HW_DIRECT_BLOCK */
} hw_ring_shape;

typedef struct hw_ring hw_ring;

hw_ring *hw_ring_create(hw_ring_shape shape, hw_context context, hw_stream stream, hw_error *error);
/* The stream must be idle. */
void hw_ring_destroy(hw_ring *ring);
/* Returns once the source has been read. The last chunks may still be in flight on the stream. */
bool hw_ring_upload(hw_ring *ring, char *device, const hw_layout *source, hw_error *error);
/* Like hw_ring_upload, but for ranges of files, which are read straight into the pinned slots. */
bool hw_ring_upload_files(hw_ring *ring, hw_read_request request, hw_error *error);
bool hw_ring_download(hw_ring *ring, char *host, const char *device, size_t size, hw_error *error);

#endif
