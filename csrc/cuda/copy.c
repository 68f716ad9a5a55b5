#include "cuda/copy.h"

#include <stdlib.h>

/* A copy of up to this size is dominated by latency, so it skips the ring: the driver's own staging
 * has the lowest latency. */
#define DIRECT_BYTES (64 * HW_KIB)
#define BOUNCE_BYTES (64 * HW_MIB)

size_t hw_source_size(const hw_source *source) {
    return source->tensor ? source->tensor->size : source->layout.size;
}

static bool is_pinned(const char *address) {
    hw_pointer_attributes attributes = {0};
    hw_error ignored;
    return HW_CUDA(&ignored, cudaPointerGetAttributes, (struct cudaPointerAttributes *)&attributes,
                   address) &&
           attributes.type == HW_CUDA_MEMORY_PINNED;
}

/* Waits for the direct stream. The caller frees both buffers next, so if that wait fails, this also
 * tries to synchronise the whole GPU. */
static bool wait_for_direct_stream(const hw_device *gpu, hw_error *error) {
    if (HW_CUDA(error, cudaStreamSynchronize, gpu->direct_stream))
        return true;
    hw_error ignored;
    hw_cuda_check(hw_cuda.cudaDeviceSynchronize(), "cudaDeviceSynchronize", &ignored);
    return false;
}

static bool copy_direct(const hw_device *gpu, void *to, const void *from, size_t size,
                        unsigned direction, hw_error *error) {
    return HW_CUDA(error, cudaMemcpyAsync, to, from, size, direction, gpu->direct_stream) &&
           wait_for_direct_stream(gpu, error);
}

/* Fills `to` starting at byte `offset`. Its GPU must be current. */
static bool upload(hw_tensor *to, size_t offset, const hw_layout *from, hw_error *error) {
    hw_device *gpu = to->gpu;
    char *device = to->data + offset;
    if (from->axes == 0 && (from->size <= DIRECT_BYTES || is_pinned(from->data))) {
        hw_cuda_result result = hw_cuda.cudaMemcpyAsync(device, from->data, from->size,
                                                        HW_CUDA_HOST_TO_DEVICE, gpu->direct_stream);
        if (hw_cuda_check(result, "cudaMemcpyAsync", error))
            return wait_for_direct_stream(gpu, error);
        /* CUDA rejects a range that is only partly pinned. The ring can copy any range. */
        if (result != HW_CUDA_INVALID_VALUE)
            return false;
    }
    hw_ring *ring = hw_device_lock_ring(gpu, error);
    if (!ring)
        return false;
    bool ok = hw_ring_upload(ring, device, from, error) &&
              hw_device_record_fence(gpu, &to->filled, error);
    hw_device_unlock_ring(gpu);
    return ok;
}

/* The tensors' GPU must be current. */
static bool upload_files(hw_tensor *const *tensors, hw_read_request request, hw_error *error) {
    hw_device *gpu = tensors[0]->gpu;
    hw_ring *ring = hw_device_lock_ring(gpu, error);
    if (!ring)
        return false;
    hw_fence filled = 0;
    bool ok =
        hw_ring_upload_files(ring, request, error) && hw_device_record_fence(gpu, &filled, error);
    hw_device_unlock_ring(gpu);
    for (size_t i = 0; i < request.count; i++)
        tensors[i]->filled = filled;
    return ok;
}

bool hw_copy_from_files(hw_tensor *const *tensors, hw_read_request request, hw_error *error) {
    if (request.count == 0)
        return true;
    hw_device_guard guard;
    return hw_device_enter(tensors[0]->gpu, &guard, error) &&
           hw_device_leave(&guard, upload_files(tensors, request, error), error);
}

/* Waits for every write to the tensor, even another library's. Its GPU must be current. */
static bool wait_for_writes(const hw_tensor *tensor, hw_error *error) {
    if (hw_atomic_load(&tensor->shared))
        return hw_cuda_check(hw_cuda.cudaDeviceSynchronize(), "cudaDeviceSynchronize", error);
    return hw_device_wait_for_fence(tensor->gpu, tensor->filled, NULL, error);
}

static bool download_bytes(hw_device *gpu, char *host, const char *device, size_t size,
                           hw_error *error) {
    if (size <= DIRECT_BYTES)
        return copy_direct(gpu, host, device, size, HW_CUDA_DEVICE_TO_HOST, error);
    hw_ring *ring = hw_device_lock_ring(gpu, error);
    if (!ring)
        return false;
    bool ok = hw_ring_download(ring, host, device, size, error);
    hw_device_unlock_ring(gpu);
    return ok;
}

static bool download(const hw_tensor *from, size_t offset, size_t size, char *host,
                     hw_error *error) {
    hw_device_guard guard;
    if (!hw_device_enter(from->gpu, &guard, error))
        return false;
    bool ok = wait_for_writes(from, error) &&
              (size == 0 || download_bytes(from->gpu, host, from->data + offset, size, error));
    return hw_device_leave(&guard, ok, error);
}

bool hw_copy_to_host(const hw_tensor *tensor, void *host, hw_error *error) {
    return download(tensor, 0, tensor->size, host, error);
}

static bool copy_through_host(hw_tensor *to, const hw_tensor *from, hw_error *error) {
    char *bounce = malloc(hw_smaller(from->size, BOUNCE_BYTES));
    bool ok = bounce || hw_fail_host_full(error);
    for (size_t offset = 0; ok && offset < from->size; offset += BOUNCE_BYTES) {
        hw_layout part;
        hw_layout_init_flat(&part, bounce, hw_smaller(from->size - offset, BOUNCE_BYTES));
        ok = download(from, offset, part.size, bounce, error) && upload(to, offset, &part, error);
    }
    free(bounce);
    return ok;
}

/* Enables peer access if possible. Without it a peer copy still works, but does not use NVLink. */
static void try_peer_access(hw_device *gpu, int peer) {
    int possible = 0;
    hw_error ignored;
    if (hw_atomic_add(&gpu->peer_tried[peer], 1) == 1 &&
        HW_CUDA(&ignored, cudaDeviceCanAccessPeer, &possible, gpu->index, peer) && possible)
        HW_CUDA(&ignored, cudaDeviceEnablePeerAccess, peer, 0);
}

/* The GPU of `to` must be current. */
static bool copy_between_tensors(hw_tensor *to, const hw_tensor *from, hw_error *error) {
    hw_device_guard guard;
    if (!hw_device_enter(from->gpu, &guard, error) ||
        !hw_device_leave(&guard, wait_for_writes(from, error), error))
        return false;
    hw_device *gpu = to->gpu;
    if (gpu == from->gpu)
        return copy_direct(gpu, to->data, from->data, to->size, HW_CUDA_DEVICE_TO_DEVICE, error);
    try_peer_access(gpu, from->gpu->index);
    if (HW_CUDA(error, cudaMemcpyPeerAsync, to->data, gpu->index, from->data, from->gpu->index,
                to->size, gpu->direct_stream) &&
        wait_for_direct_stream(gpu, error))
        return true;
    return copy_through_host(to, from, error);
}

/* The GPU of `to` must be current. */
static bool fill_from_source(hw_tensor *to, const hw_source *source, hw_error *error) {
    if (source->tensor)
        return copy_between_tensors(to, source->tensor, error);
    if (!source->file)
        return upload(to, 0, &source->layout, error);
    hw_file_range range = {source->file, source->file_offset, to->size, to->data};
    hw_progress unwatched = {0};
    return upload_files(&to, (hw_read_request){&range, 1, &unwatched}, error);
}

static hw_tensor *create_like(const hw_source *source, int index, bool copy_data, hw_error *error) {
    hw_device *gpu = hw_device_get(index, error);
    hw_device_guard guard;
    if (!gpu || !hw_device_enter(gpu, &guard, error))
        return NULL;
    const hw_tensor *from = source->tensor;
    hw_spec spec = from ? from->spec : (hw_spec){source->dtype, source->dimensions, source->shape};
    hw_tensor *to = hw_tensor_allocate(gpu, &spec, error);
    bool ok = to && (!copy_data || to->size == 0 || fill_from_source(to, source, error));
    if (hw_device_leave(&guard, ok, error))
        return to;
    hw_tensor_release(to);
    return NULL;
}

hw_tensor *hw_copy_to_gpu(const hw_source *source, int index, hw_error *error) {
    return create_like(source, index, true, error);
}

hw_tensor *hw_allocate_like(const hw_source *source, int index, hw_error *error) {
    return create_like(source, index, false, error);
}
