#include "cuda/ring.h"

#include <stdlib.h>
#include <string.h>

#include "cuda/workers.h"
#include "os/atomic.h"

/* Below this size, a transfer's fixed cost is comparable to its time on the bus. */
#define SMALLEST_PIECE (512 * HW_KIB)

typedef struct {
    char *data;
    hw_event idle;  /* recorded after the last transfer that uses `data` */
    bool uploading; /* `idle` must be waited for before the host writes here */
} slot;

struct hw_ring {
    hw_ring_shape shape;
    hw_context context;
    hw_stream stream;
    hw_workers *workers;
    void *pinned;
    int next_slots[HW_RING_MAX_THREADS]; /* the slot that each thread uses next */
    slot slots[];
};

typedef struct {
    hw_ring *ring;
    const hw_layout *source;
    char *destination;
    size_t piece_bytes;
    hw_atomic pieces_claimed, failures;
    hw_error *error;
} transfer;

typedef struct {
    size_t offset, size;
    slot *slot;
} piece;

hw_ring *hw_ring_create(hw_ring_shape shape, hw_context context, hw_stream stream,
                        hw_error *error) {
    size_t count = (size_t)shape.threads * (size_t)shape.depth;
    hw_ring *ring = calloc(1, sizeof *ring + count * sizeof(slot));
    if (!ring) {
        hw_fail_host_full(error);
        return NULL;
    }
    ring->shape = shape;
    ring->context = context;
    ring->stream = stream;

    void *pinned = NULL;
    bool ok = HW_CUDA(error, cudaHostAlloc, &pinned, count * shape.chunk_bytes, 0);
    if (ok)
        ring->pinned = pinned;
    else if (error->kind == HW_ERROR_GPU_FULL)
        hw_fail(error, HW_ERROR_DEVICE,
                "cannot pin %zu KiB of host memory; lower HWCFG_COPY_THREADS or "
                "HWCFG_COPY_CHUNK_KIB",
                count * shape.chunk_bytes / HW_KIB);
    for (size_t i = 0; ok && i < count; i++) {
        hw_event event = NULL;
        ok = HW_CUDA(error, cudaEventCreateWithFlags, &event, HW_CUDA_EVENT_NO_TIMING);
        ring->slots[i] = (slot){(char *)pinned + i * shape.chunk_bytes, ok ? event : NULL, false};
    }
    if (ok) {
        ring->workers = hw_workers_create(shape.threads);
        ok = ring->workers || hw_fail_host_full(error);
    }
    if (ok)
        return ring;
    hw_ring_destroy(ring);
    return NULL;
}

void hw_ring_destroy(hw_ring *ring) {
    hw_error ignored;
    if (ring->workers)
        hw_workers_destroy(ring->workers);
    for (int i = 0; i < ring->shape.threads * ring->shape.depth; i++)
        if (ring->slots[i].idle)
            HW_CUDA(&ignored, cudaEventDestroy, ring->slots[i].idle);
    if (ring->pinned)
        HW_CUDA(&ignored, cudaFreeHost, ring->pinned);
    free(ring);
}

static slot *next_slot(hw_ring *ring, int worker) {
    int index = ring->next_slots[worker];
    ring->next_slots[worker] = (index + 1) % ring->shape.depth;
    return &ring->slots[worker * ring->shape.depth + index];
}

/* Waits for the slot's previous upload, so that the host may overwrite it for the next one. */
static bool begin_upload(slot *s, hw_error *error) {
    bool was_uploading = s->uploading;
    s->uploading = true;
    return !was_uploading || HW_CUDA(error, cudaEventSynchronize, s->idle);
}

/* Pieces go to whichever thread is free, so a descheduled thread delays only its own piece. */
static bool claim_piece(transfer *job, int worker, piece *claimed) {
    size_t offset = (size_t)(hw_atomic_add(&job->pieces_claimed, 1) - 1) * job->piece_bytes;
    if (offset >= job->source->size || hw_atomic_load(&job->failures))
        return false;
    *claimed = (piece){offset, hw_smaller(job->piece_bytes, job->source->size - offset),
                       next_slot(job->ring, worker)};
    return true;
}

/* The caller, which is worker 0, already has the context and the relaxed capture mode. */
static bool set_up_worker(const hw_ring *ring, int worker, hw_error *error) {
    unsigned mode = HW_CUDA_CAPTURE_RELAXED;
    return worker == 0 || (HW_CUDA(error, cuCtxSetCurrent, ring->context) &&
                           HW_CUDA(error, cudaThreadExchangeStreamCaptureMode, &mode));
}

static void keep_first_error(transfer *job, const hw_error *error) {
    if (hw_atomic_add(&job->failures, 1) == 1)
        *job->error = *error;
}

static bool enqueue(const hw_ring *ring, piece p, void *to, const void *from, unsigned direction,
                    hw_error *error) {
    return HW_CUDA(error, cudaMemcpyAsync, to, from, p.size, direction, ring->stream) &&
           HW_CUDA(error, cudaEventRecord, p.slot->idle, ring->stream);
}

static bool upload_piece(const transfer *job, piece p, hw_error *error) {
    if (!begin_upload(p.slot, error))
        return false;
    hw_layout_gather(job->source, p.offset, p.size, p.slot->data);
    return enqueue(job->ring, p, job->destination + p.offset, p.slot->data, HW_CUDA_HOST_TO_DEVICE,
                   error);
}

static void upload_pieces(void *argument, int worker) {
    transfer *job = argument;
    hw_error error;
    bool ok = set_up_worker(job->ring, worker, &error);
    for (piece p; ok && claim_piece(job, worker, &p);)
        ok = upload_piece(job, p, &error);
    if (!ok)
        keep_first_error(job, &error);
}

/* Transfers on the stream run in order, so a download cannot overwrite a slot that an earlier
 * upload is still reading. */
static void download_pieces(void *argument, int worker) {
    transfer *job = argument;
    size_t depth = (size_t)job->ring->shape.depth;
    /* Queueing ahead in a short copy would take pieces from threads that have none yet. */
    bool is_long = job->source->size > job->piece_bytes * (size_t)job->ring->shape.threads;
    size_t ahead = is_long ? depth : 1, queued = 0, emptied = 0;
    piece pending[HW_RING_MAX_DEPTH];
    hw_error error;
    bool ok = set_up_worker(job->ring, worker, &error);
    while (ok) {
        piece p;
        if (queued - emptied < ahead && claim_piece(job, worker, &p)) {
            pending[queued++ % depth] = p;
            ok = enqueue(job->ring, p, p.slot->data, job->source->data + p.offset,
                         HW_CUDA_DEVICE_TO_HOST, &error);
        } else if (emptied < queued) {
            p = pending[emptied++ % depth];
            ok = HW_CUDA(&error, cudaEventSynchronize, p.slot->idle);
            if (ok)
                memcpy(job->destination + p.offset, p.slot->data, p.size);
        } else {
            return;
        }
    }
    keep_first_error(job, &error);
}

static size_t piece_bytes_for(const hw_ring *ring, size_t size) {
    size_t per_thread = hw_round_up(size / (size_t)ring->shape.threads + 1, 4 * HW_KIB);
    return hw_smaller(hw_larger(per_thread, SMALLEST_PIECE), ring->shape.chunk_bytes);
}

static int workers_for(const hw_ring *ring, size_t size) {
    size_t piece_bytes = piece_bytes_for(ring, size);
    return (int)hw_smaller((size + piece_bytes - 1) / piece_bytes, (size_t)ring->shape.threads);
}

/* Waits for the stream after a failure, because a transfer may have been queued without its event.
 * Always returns false. */
static bool drain_after_failure(const hw_ring *ring) {
    hw_error ignored;
    HW_CUDA(&ignored, cudaStreamSynchronize, ring->stream);
    return false;
}

static bool run_transfer(hw_ring *ring, hw_worker_task task, char *destination,
                         const hw_layout *source, hw_error *error) {
    transfer job = {ring, source, destination, piece_bytes_for(ring, source->size), .error = error};
    hw_workers_run(ring->workers, workers_for(ring, source->size), task, &job);
    return !hw_atomic_load(&job.failures) || drain_after_failure(ring);
}

bool hw_ring_upload(hw_ring *ring, char *device, const hw_layout *source, hw_error *error) {
    return run_transfer(ring, upload_pieces, device, source, error);
}

typedef struct {
    hw_ring *ring;
    hw_read_queue queue;
} file_transfer;

static bool upload_chunk(const hw_ring *ring, slot *s, const hw_chunk *chunk, hw_error *error) {
    hw_file_use use;
    if (!begin_upload(s, error) || !hw_file_begin(chunk->ranges->file, &use, error))
        return false;
    bool direct = hw_file_prefers_direct(&use, chunk->offset, chunk->size);
    const char *bytes = hw_chunk_read(chunk, &use, direct, s->data, error);
    hw_file_end(&use);
    if (!bytes)
        return false;
    for (size_t i = 0; i < chunk->count; i++) {
        hw_file_range part = hw_chunk_part(chunk, i);
        if (!HW_CUDA(error, cudaMemcpyAsync, part.to, bytes + (part.offset - chunk->offset),
                     part.size, HW_CUDA_HOST_TO_DEVICE, ring->stream))
            return false;
    }
    return HW_CUDA(error, cudaEventRecord, s->idle, ring->stream);
}

static void upload_chunks(void *argument, int worker) {
    file_transfer *job = argument;
    hw_error error;
    bool ok = set_up_worker(job->ring, worker, &error);
    for (hw_chunk chunk; ok && hw_read_queue_take(&job->queue, &chunk);) {
        ok = upload_chunk(job->ring, next_slot(job->ring, worker), &chunk, &error);
        hw_atomic_add(&job->queue.request.progress->bytes_done, ok ? (int64_t)chunk.size : 0);
    }
    if (!ok)
        hw_read_queue_fail(&job->queue, &error);
}

bool hw_ring_upload_files(hw_ring *ring, hw_read_request request, hw_error *error) {
    size_t size = hw_read_request_size(request);
    file_transfer job = {.ring = ring};
    hw_read_queue_init(&job.queue, request, piece_bytes_for(ring, size), true);
    hw_workers_run(ring->workers, workers_for(ring, size), upload_chunks, &job);
    return hw_read_queue_finish(&job.queue, error) || drain_after_failure(ring);
}

bool hw_ring_download(hw_ring *ring, char *host, const char *device, size_t size, hw_error *error) {
    hw_layout source;
    hw_layout_init_flat(&source, device, size);
    return run_transfer(ring, download_pieces, host, &source, error);
}
