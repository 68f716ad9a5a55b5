/* What hwcfg keeps for each GPU that it has used, for the life of the process. */
#ifndef HW_CUDA_DEVICE_H
#define HW_CUDA_DEVICE_H

#include "cuda/pool.h"
#include "cuda/ring.h"
#include "os/atomic.h"

#define HW_MAX_DEVICES 64
#define HW_FENCE_EVENTS 64

typedef struct {
    hw_ring_shape ring;
    int64_t pool_keep_bytes; /* HW_UNKNOWN for a share of the GPU's memory */
} hw_device_settings;

/* A numbered point in a GPU's `stream`. Fences count up from 1, and 0 is always complete. */
typedef int64_t hw_fence;

typedef struct {
    int index;
    hw_atomic ready;
    hw_context context;
    hw_stream stream; /* the ring's */
    /* For copies that are waited for at once, so that they skip the ring's queue. */
    hw_stream direct_stream;
    hw_pool pool;
    hw_atomic peer_tried[HW_MAX_DEVICES];

    hw_mutex ring_lock;
    hw_ring *ring;
    hw_ring_shape ring_shape;

    hw_mutex fence_lock;
    hw_event fence_events[HW_FENCE_EVENTS];
    hw_fence last_fence;
    hw_atomic completed_fence;
} hw_device;

/* Rings take the new shape at their next copy; a pool keeps the setting it started with. */
void hw_device_configure(hw_device_settings wanted);
/* Starts CUDA and the GPU on first use. */
hw_device *hw_device_get(int index, hw_error *error);
/* Returns the GPU's unused memory to the driver. Starts nothing. */
bool hw_device_trim(int index, hw_error *error);

/* What hw_device_enter changed on the calling thread. */
typedef struct {
    hw_context previous;
    bool switched;
    unsigned capture_mode;
} hw_device_guard;

/* Makes the GPU current for this thread and relaxes its capture mode, until hw_device_leave puts
 * both back. In the default mode, most CUDA calls would fail any thread's capture of a graph. */
bool hw_device_enter(const hw_device *gpu, hw_device_guard *guard, hw_error *error);
/* Returns `ok`, the outcome of the work in between, unless leaving fails. Keeps the first error. */
bool hw_device_leave(const hw_device_guard *guard, bool ok, hw_error *error);

/* The rest need the GPU to be current. */

/* Makes the ring if need be. On success the caller must call hw_device_unlock_ring. */
hw_ring *hw_device_lock_ring(hw_device *gpu, hw_error *error);
void hw_device_unlock_ring(hw_device *gpu);

/* A fence after all that is queued on the GPU's `stream`. */
bool hw_device_record_fence(hw_device *gpu, hw_fence *fence, hw_error *error);
/* Makes `stream` wait for the fence. The calling thread waits instead if `stream` is NULL, or is
 * being captured into a graph. */
bool hw_device_wait_for_fence(hw_device *gpu, hw_fence fence, hw_stream stream, hw_error *error);

#endif
