#include "cuda/ring.h"

#include <stdlib.h>
#include <string.h>

#include "cuda/workers.h"
#include "os/atomic.h"

/* Below this, the fixed cost of a transfer rivals its time on the bus. */
#define SMALLEST_PIECE (512 * HW_KIB)

typedef struct {
    char *data;
    hw_event idle;  /* follows the last transfer that uses `data` */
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

/* Pieces go to whichever thread is free, so a thread that is descheduled holds up only its own. */
static bool claim(transfer *job, int worker, piece *claimed) {
    size_t offset = (size_t)(hw_atomic_add(&job->pieces_claimed, 1) - 1) * job->piece_bytes;
    if (offset >= job->source->size || hw_atomic_load(&job->failures))
        return false;
    hw_ring *ring = job->ring;
    int index = ring->next_slots[worker];
    ring->next_slots[worker] = (index + 1) % ring->shape.depth;
    *claimed = (piece){offset, hw_smaller(job->piece_bytes, job->source->size - offset),
                       &ring->slots[worker * ring->shape.depth + index]};
    return true;
}

static bool set_up_worker(const transfer *job, int worker, hw_error *error) {
    return worker == 0 || HW_CUDA(error, cuCtxSetCurrent, job->ring->context);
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
    if (p.slot->uploading && !HW_CUDA(error, cudaEventSynchronize, p.slot->idle))
        return false;
    hw_layout_gather(job->source, p.offset, p.size, p.slot->data);
    p.slot->uploading = true;
    return enqueue(job->ring, p, job->destination + p.offset, p.slot->data, HW_CUDA_HOST_TO_DEVICE,
                   error);
}

static void upload_pieces(void *argument, int worker) {
    transfer *job = argument;
    hw_error error;
    bool ok = set_up_worker(job, worker, &error);
    for (piece p; ok && claim(job, worker, &p);)
        ok = upload_piece(job, p, &error);
    if (!ok)
        keep_first_error(job, &error);
}

/* The stream's order keeps a download from overwriting a slot that an upload still reads. */
static void download_pieces(void *argument, int worker) {
    transfer *job = argument;
    size_t depth = (size_t)job->ring->shape.depth;
    /* Queueing ahead in a short copy would take pieces from threads that have none yet. */
    bool is_long = job->source->size > job->piece_bytes * (size_t)job->ring->shape.threads;
    size_t ahead = is_long ? depth : 1, asked = 0, emptied = 0;
    piece pending[HW_RING_MAX_DEPTH];
    hw_error error;
    bool ok = set_up_worker(job, worker, &error);
    while (ok) {
        piece p;
        if (asked - emptied < ahead && claim(job, worker, &p)) {
            pending[asked++ % depth] = p;
            ok = enqueue(job->ring, p, p.slot->data, job->source->data + p.offset,
                         HW_CUDA_DEVICE_TO_HOST, &error);
        } else if (emptied < asked) {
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

static bool run(hw_ring *ring, hw_worker_task task, char *destination, const hw_layout *source,
                hw_error *error) {
    size_t threads = (size_t)ring->shape.threads;
    size_t share = hw_round_up(source->size / threads + 1, 4 * HW_KIB);
    size_t piece_bytes = hw_smaller(hw_larger(share, SMALLEST_PIECE), ring->shape.chunk_bytes);
    size_t pieces = (source->size + piece_bytes - 1) / piece_bytes;
    transfer job = {ring, source, destination, piece_bytes, .error = error};
    hw_workers_run(ring->workers, (int)hw_smaller(pieces, threads), task, &job);
    if (!hw_atomic_load(&job.failures))
        return true;
    /* A transfer may have been queued without its event. */
    hw_error ignored;
    HW_CUDA(&ignored, cudaStreamSynchronize, ring->stream);
    return false;
}

bool hw_ring_upload(hw_ring *ring, char *device, const hw_layout *source, hw_error *error) {
    return run(ring, upload_pieces, device, source, error);
}

bool hw_ring_download(hw_ring *ring, char *host, const char *device, size_t size, hw_error *error) {
    hw_layout source;
    hw_layout_init_flat(&source, device, size);
    return run(ring, download_pieces, host, &source, error);
}
