#include "io/host_read.h"

#include <string.h>

#include "base/sizes.h"
#include "os/process.h"

#define HUGE_PAGE (2 * HW_MIB)

/* A chunk is a whole number of huge pages, so that two threads never fault on the same page and
 * both zero it. */
static size_t chunk_bytes_for(size_t size, size_t threads) {
    return hw_smaller(hw_round_up(size / threads + 1, HUGE_PAGE), HW_LARGEST_HOST_CHUNK);
}

/* Touches the pages before the read. During a read, Linux zeroes new pages while holding the lock
 * of the whole address space, which the other threads need to query the page cache. A page fault
 * from here locks only this buffer. */
static void fault_in(volatile char *to, size_t size) {
    for (size_t at = 0; at < size; at += HUGE_PAGE)
        to[at] = 0;
}

/* `bounce` is this thread's aligned buffer. It is allocated when a direct read first needs it. */
static bool read_chunk(const hw_chunk *chunk, const hw_file_use *use, char **bounce,
                       hw_error *error) {
    hw_file_range part = hw_chunk_part(chunk, 0);
    bool direct = hw_file_prefers_direct(use, part.offset, part.size);
    fault_in(part.to, part.size);
    bool aligned = ((size_t)part.offset | part.size | (uintptr_t)part.to) % HW_DIRECT_BLOCK == 0;
    if (aligned || !direct)
        return hw_file_read(use, direct, part.offset, part.size, part.to, error);
    if (!*bounce)
        *bounce = hw_pages_allocate(HW_LARGEST_HOST_CHUNK, true);
    if (!*bounce)
        return hw_fail_host_full(error);
    const char *bytes = hw_chunk_read(chunk, use, true, *bounce, error);
    if (bytes)
        memcpy(part.to, bytes, part.size);
    return bytes != NULL;
}

static void read_chunks(void *argument) {
    hw_read_queue *queue = argument;
    char *bounce = NULL;
    hw_error error;
    for (hw_chunk chunk; hw_read_queue_take(queue, &chunk);) {
        hw_file_use use;
        bool ok = hw_file_begin(chunk.ranges->file, &use, &error);
        if (ok) {
            ok = read_chunk(&chunk, &use, &bounce, &error);
            hw_file_end(&use);
        }
        if (ok)
            hw_atomic_add(&queue->request.progress->bytes_done, (int64_t)chunk.size);
        else
            hw_read_queue_fail(queue, &error);
    }
    hw_pages_free(bounce, HW_LARGEST_HOST_CHUNK);
}

bool hw_read_to_host(hw_read_request request, int threads, hw_error *error) {
    size_t size = hw_read_request_size(request);
    size_t allowed = hw_smaller(hw_larger((size_t)threads, 1), HW_MAX_READ_THREADS);
    size_t chunk_bytes = chunk_bytes_for(size, allowed);
    size_t wanted = hw_smaller(allowed, request.count + size / chunk_bytes);
    hw_read_queue queue;
    hw_read_queue_init(&queue, request, chunk_bytes, false);
    hw_thread others[HW_MAX_READ_THREADS];
    size_t started = 0;
    while (started + 1 < wanted && hw_thread_start(&others[started], read_chunks, &queue) == HW_OK)
        started++;
    read_chunks(&queue);
    while (started > 0)
        hw_thread_join(&others[--started]);
    return hw_read_queue_finish(&queue, error);
}
