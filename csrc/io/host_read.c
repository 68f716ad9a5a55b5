#include "io/host_read.h"

#include <string.h>

#include "base/sizes.h"
#include "os/process.h"

/* Whole huge pages, so that no two threads fault on one and both clear it. */
#define CHUNK_BYTES (4 * HW_MIB)

/* `bounce` is the thread's aligned buffer, made when a direct read first needs it. */
static bool read_chunk(const hw_chunk *chunk, char **bounce, hw_error *error) {
    hw_file_range part = hw_chunk_part(chunk, 0);
    bool direct = hw_file_prefers_direct(part.file, part.offset, part.size);
    bool aligned = ((size_t)part.offset | part.size | (uintptr_t)part.to) % HW_DIRECT_BLOCK == 0;
    if (aligned || !direct)
        return hw_file_read(part.file, direct, part.offset, part.size, part.to, error);
    if (!*bounce)
        *bounce = hw_pages_allocate(CHUNK_BYTES, true);
    if (!*bounce)
        return hw_fail_host_full(error);
    const char *bytes = hw_chunk_read(chunk, true, *bounce, error);
    if (bytes)
        memcpy(part.to, bytes, part.size);
    return bytes != NULL;
}

static void read_chunks(void *argument) {
    hw_read_queue *queue = argument;
    char *bounce = NULL;
    hw_error error;
    for (hw_chunk chunk; hw_read_queue_take(queue, &chunk);) {
        if (read_chunk(&chunk, &bounce, &error))
            hw_atomic_add(&queue->request.progress->bytes_done, (int64_t)chunk.size);
        else
            hw_read_queue_fail(queue, &error);
    }
    hw_pages_free(bounce, CHUNK_BYTES);
}

bool hw_read_to_host(hw_read_request request, int threads, hw_error *error) {
    hw_read_queue queue;
    hw_read_queue_init(&queue, request, CHUNK_BYTES, false);
    size_t chunks = request.count + hw_read_request_size(request) / CHUNK_BYTES;
    size_t wanted = hw_smaller(hw_smaller((size_t)threads, HW_MAX_READ_THREADS), chunks);
    hw_thread others[HW_MAX_READ_THREADS];
    size_t started = 0;
    while (started + 1 < wanted && hw_thread_start(&others[started], read_chunks, &queue) == HW_OK)
        started++;
    read_chunks(&queue);
    while (started > 0)
        hw_thread_join(&others[--started]);
    return hw_read_queue_finish(&queue, error);
}
