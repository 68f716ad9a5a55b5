#include "cuda/device.h"

/* By default the pool keeps up to 1/32 of the GPU's memory unused, for the next tensors. */
#define POOL_KEEP_DIVISOR 32

static hw_device gpus[HW_MAX_DEVICES];
static hw_mutex start_lock = HW_MUTEX_INIT, settings_lock = HW_MUTEX_INIT;
static hw_device_settings settings = {{1, 2, 4 * HW_MIB}, HW_UNKNOWN};

void hw_device_configure(hw_device_settings wanted) {
    hw_mutex_lock(&settings_lock);
    settings = wanted;
    hw_mutex_unlock(&settings_lock);
}

static hw_device_settings current_settings(void) {
    hw_mutex_lock(&settings_lock);
    hw_device_settings now = settings;
    hw_mutex_unlock(&settings_lock);
    return now;
}

static bool restore_context(const hw_device_guard *guard, bool ok, hw_error *error) {
    hw_error second;
    return (!guard->switched || HW_CUDA(ok ? error : &second, cuCtxSetCurrent, guard->previous)) &&
           ok;
}

/* The runtime API uses whichever primary context is current. cudaSetDevice would work too, but on a
 * thread that had no context, undoing it would create a context on another GPU. */
bool hw_device_enter(const hw_device *gpu, hw_device_guard *guard, hw_error *error) {
    if (!hw_runtime_refuse_fork(error) || !HW_CUDA(error, cuCtxGetCurrent, &guard->previous))
        return false;
    guard->switched = guard->previous != gpu->context;
    if (guard->switched && !HW_CUDA(error, cuCtxSetCurrent, gpu->context))
        return false;
    /* The context is set first, because this call would create one on a thread that has none. */
    guard->capture_mode = HW_CUDA_CAPTURE_RELAXED;
    return HW_CUDA(error, cudaThreadExchangeStreamCaptureMode, &guard->capture_mode) ||
           restore_context(guard, false, error);
}

bool hw_device_leave(const hw_device_guard *guard, bool ok, hw_error *error) {
    hw_error second;
    unsigned mode = guard->capture_mode;
    ok = HW_CUDA(ok ? error : &second, cudaThreadExchangeStreamCaptureMode, &mode) && ok;
    return restore_context(guard, ok, error);
}

static bool ensure_context(hw_device *gpu, hw_error *error) {
    int device = 0;
    hw_context context = gpu->context;
    if (!context && !(HW_CUDA(error, cuDeviceGet, &device, gpu->index) &&
                      HW_CUDA(error, cuDevicePrimaryCtxRetain, &context, device)))
        return false;
    gpu->context = context;
    return true;
}

/* Creates the stream if it does not exist. It is non-blocking, because otherwise every copy would
 * wait for torch's default stream, and that stream would wait for every copy. */
static bool ensure_stream(hw_stream *stored, hw_error *error) {
    hw_stream stream = *stored;
    if (!stream && !HW_CUDA(error, cudaStreamCreateWithFlags, &stream, HW_CUDA_STREAM_NON_BLOCKING))
        return false;
    *stored = stream;
    return true;
}

/* If this fails, the context and streams that it has created are kept for the next attempt. */
static bool initialise_gpu(hw_device *gpu, int index, hw_error *error) {
    gpu->index = index;
    hw_device_guard guard;
    if (!ensure_context(gpu, error) || !hw_device_enter(gpu, &guard, error))
        return false;
    size_t free_bytes = 0, total_bytes = 0;
    bool ok = ensure_stream(&gpu->stream, error) && ensure_stream(&gpu->direct_stream, error) &&
              HW_CUDA(error, cudaMemGetInfo, &free_bytes, &total_bytes);
    if (!hw_device_leave(&guard, ok, error))
        return false;
    int64_t keep = current_settings().pool_keep_bytes;
    hw_pool_init(&gpu->pool, total_bytes,
                 keep < 0 ? total_bytes / POOL_KEEP_DIVISOR : (size_t)keep);
    hw_mutex_init(&gpu->ring_lock);
    hw_mutex_init(&gpu->fence_lock);
    hw_atomic_store(&gpu->ready, 1);
    return true;
}

hw_device *hw_device_get(int index, hw_error *error) {
    int count = 0;
    if (!hw_runtime_start(&count, error))
        return NULL;
    if (count > HW_MAX_DEVICES)
        count = HW_MAX_DEVICES;
    if (index < 0 || index >= count) {
        hw_fail(error, HW_ERROR_DEVICE, "there is no cuda:%d: this process sees %d GPU%s", index,
                count, count == 1 ? "" : "s");
        return NULL;
    }
    hw_device *gpu = &gpus[index];
    if (hw_atomic_load(&gpu->ready))
        return gpu;
    hw_mutex_lock(&start_lock);
    bool ok = hw_atomic_load(&gpu->ready) || initialise_gpu(gpu, index, error);
    hw_mutex_unlock(&start_lock);
    return ok ? gpu : NULL;
}

bool hw_device_trim(int index, hw_error *error) {
    if (index < 0 || index >= HW_MAX_DEVICES || !hw_atomic_load(&gpus[index].ready))
        return true;
    hw_device_guard guard;
    if (!hw_device_enter(&gpus[index], &guard, error))
        return false;
    return hw_device_leave(&guard, hw_pool_trim(&gpus[index].pool, 0, error), error);
}

static bool ensure_ring(hw_device *gpu, hw_error *error) {
    hw_ring_shape wanted = current_settings().ring, existing = gpu->ring_shape;
    if (gpu->ring) {
        if (existing.threads == wanted.threads && existing.depth == wanted.depth &&
            existing.chunk_bytes == wanted.chunk_bytes)
            return true;
        if (!HW_CUDA(error, cudaStreamSynchronize, gpu->stream))
            return false;
        hw_ring_destroy(gpu->ring);
    }
    gpu->ring_shape = wanted;
    gpu->ring = hw_ring_create(wanted, gpu->context, gpu->stream, error);
    return gpu->ring != NULL;
}

hw_ring *hw_device_lock_ring(hw_device *gpu, hw_error *error) {
    hw_mutex_lock(&gpu->ring_lock);
    if (ensure_ring(gpu, error))
        return gpu->ring;
    hw_mutex_unlock(&gpu->ring_lock);
    return NULL;
}

void hw_device_unlock_ring(hw_device *gpu) {
    hw_mutex_unlock(&gpu->ring_lock);
}

static void note_completed(hw_device *gpu, hw_fence fence) {
    if (fence > hw_atomic_load(&gpu->completed_fence))
        hw_atomic_store(&gpu->completed_fence, fence);
}

/* Fences share a small set of CUDA events, so that a tensor does not need its own. An event is
 * reused only when its old fence is complete, so using a weight that was uploaded long ago never
 * waits for a newer upload. */
static bool record_fence(hw_device *gpu, hw_error *error) {
    hw_fence next = gpu->last_fence + 1;
    hw_event event = gpu->fence_events[next % HW_FENCE_EVENTS];
    if (!(event ? HW_CUDA(error, cudaEventSynchronize, event)
                : HW_CUDA(error, cudaEventCreateWithFlags, &event, HW_CUDA_EVENT_NO_TIMING)))
        return false;
    if (!gpu->fence_events[next % HW_FENCE_EVENTS])
        gpu->fence_events[next % HW_FENCE_EVENTS] = event;
    note_completed(gpu, next - HW_FENCE_EVENTS);
    if (!HW_CUDA(error, cudaEventRecord, event, gpu->stream))
        return false;
    gpu->last_fence = next;
    return true;
}

bool hw_device_record_fence(hw_device *gpu, hw_fence *fence, hw_error *error) {
    hw_mutex_lock(&gpu->fence_lock);
    bool ok = record_fence(gpu, error);
    *fence = gpu->last_fence;
    hw_mutex_unlock(&gpu->fence_lock);
    return ok;
}

/* A stream that is being captured may not wait for an event from outside its graph. */
static bool stream_can_wait(hw_stream stream) {
    unsigned status = 0;
    hw_error ignored;
    return stream && HW_CUDA(&ignored, cudaStreamIsCapturing, stream, &status) &&
           status == HW_CUDA_NOT_CAPTURING;
}

bool hw_device_wait_for_fence(hw_device *gpu, hw_fence fence, hw_stream stream, hw_error *error) {
    if (fence <= hw_atomic_load(&gpu->completed_fence))
        return true;
    /* If another thread reuses the event meanwhile, this waits for a later fence, which is safe. */
    hw_event event = gpu->fence_events[fence % HW_FENCE_EVENTS];
    hw_cuda_result state = hw_cuda.cudaEventQuery(event);
    if (!hw_cuda_check(state, "cudaEventQuery", error)) {
        if (state != HW_CUDA_NOT_READY)
            return false;
        if (stream_can_wait(stream))
            return HW_CUDA(error, cudaStreamWaitEvent, stream, event, 0);
        if (!HW_CUDA(error, cudaEventSynchronize, event))
            return false;
    }
    hw_mutex_lock(&gpu->fence_lock);
    note_completed(gpu, fence);
    hw_mutex_unlock(&gpu->fence_lock);
    return true;
}
