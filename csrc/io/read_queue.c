#include "io/read_queue.h"

#include <errno.h>

#include "base/sizes.h"

#define THROTTLED_WAIT_NS 1000000

static int64_t end_of(const hw_file_range *range) {
    return range->offset + (int64_t)range->size;
}

static size_t offset_in_block(int64_t offset) {
    return (size_t)offset % HW_DIRECT_BLOCK;
}

size_t hw_read_request_size(hw_read_request request) {
    size_t size = 0;
    for (size_t i = 0; i < request.count; i++)
        size += request.ranges[i].size;
    return size;
}

void hw_read_queue_init(hw_read_queue *queue, hw_read_request request, size_t chunk_bytes,
                        bool merge) {
    *queue = (hw_read_queue){.request = request,
                             .chunk_bytes = chunk_bytes / HW_DIRECT_BLOCK * HW_DIRECT_BLOCK,
                             .merge = merge};
    hw_mutex_init(&queue->lock);
}

static bool next_range_follows(const hw_read_queue *queue) {
    if (!queue->merge || queue->next_range == queue->request.count)
        return false;
    const hw_file_range *next = &queue->request.ranges[queue->next_range], *previous = next - 1;
    return next->file == previous->file && next->offset == end_of(previous);
}

static hw_chunk cut_chunk(hw_read_queue *queue, size_t max_bytes) {
    const hw_file_range *first = &queue->request.ranges[queue->next_range];
    hw_chunk chunk = {.ranges = first, .offset = first->offset + (int64_t)queue->taken_bytes};
    size_t room = max_bytes - offset_in_block(chunk.offset);
    do {
        const hw_file_range *range = &first[chunk.count++];
        size_t size = hw_smaller(range->size - queue->taken_bytes, room - chunk.size);
        chunk.size += size;
        queue->taken_bytes += size;
        if (queue->taken_bytes == range->size) {
            queue->next_range++;
            queue->taken_bytes = 0;
        }
    } while (chunk.size < room && next_range_follows(queue));
    return chunk;
}

/* Returns the largest size that the next chunk may have, or 0 if the reader must wait. */
static size_t allowed_bytes(const hw_read_queue *queue) {
    const hw_progress *progress = queue->request.progress;
    int64_t limit = hw_atomic_load(&progress->limit);
    if (limit == 0)
        return queue->chunk_bytes;
    int64_t left = limit - hw_atomic_load(&progress->bytes_started);
    size_t steps = left > 0 ? (size_t)left / HW_READ_STEP : 0;
    return hw_smaller(steps * HW_READ_STEP, queue->chunk_bytes);
}

bool hw_read_queue_take(hw_read_queue *queue, hw_chunk *chunk) {
    hw_progress *progress = queue->request.progress;
    for (;;) {
        hw_mutex_lock(&queue->lock);
        bool more = queue->next_range < queue->request.count && !queue->failed &&
                    !hw_atomic_load(&progress->cancelled);
        size_t max_bytes = more ? allowed_bytes(queue) : 0;
        if (max_bytes) {
            *chunk = cut_chunk(queue, max_bytes);
            hw_atomic_add(&progress->bytes_started, (int64_t)chunk->size);
        }
        hw_mutex_unlock(&queue->lock);
        if (max_bytes || !more)
            return more;
        hw_sleep_ns(THROTTLED_WAIT_NS);
    }
}

void hw_read_queue_fail(hw_read_queue *queue, const hw_error *error) {
    hw_mutex_lock(&queue->lock);
    if (!queue->failed)
        queue->error = *error;
    queue->failed = true;
    hw_mutex_unlock(&queue->lock);
}

bool hw_read_queue_finish(hw_read_queue *queue, hw_error *error) {
    hw_mutex_destroy(&queue->lock);
    const hw_file_range *ranges = queue->request.ranges;
    if (queue->failed) {
        *error = queue->error;
        return false;
    }
    if (queue->next_range < queue->request.count) {
        *error = (hw_error){
            .kind = HW_ERROR_IO, .path = ranges[queue->next_range].file->path, .code = ECANCELED};
        return false;
    }
    for (size_t i = 0; i < queue->request.count; i++)
        if ((i == 0 || ranges[i].file != ranges[i - 1].file) &&
            !hw_file_check_unchanged(ranges[i].file, error))
            return false;
    return true;
}

char *hw_chunk_read(const hw_chunk *chunk, const hw_file_use *use, bool direct, char *buffer,
                    hw_error *error) {
    size_t lead = offset_in_block(chunk->offset);
    size_t size = hw_round_up(lead + chunk->size, HW_DIRECT_BLOCK);
    bool ok = hw_file_read(use, direct, chunk->offset - (int64_t)lead, size, buffer, error);
    return ok ? buffer + lead : NULL;
}

hw_file_range hw_chunk_part(const hw_chunk *chunk, size_t index) {
    hw_file_range part = chunk->ranges[index];
    size_t before = part.offset < chunk->offset ? (size_t)(chunk->offset - part.offset) : 0;
    part.offset += (int64_t)before;
    part.to += before;
    part.size = hw_smaller(part.size - before, chunk->size - (size_t)(part.offset - chunk->offset));
    return part;
}
