/* The state of each GPU that hwcfg has used. It lasts for the life of the process. */
#ifndef HW_CUDA_DEVICE_H
#define HW_CUDA_DEVICE_H

#include "cuda/pool.h"
#include "cuda/ring.h"
#include "os/atomic.h"

#define HW_MAX_DEVICES 64
#define HW_FENCE_EVENTS 64

typedef struct {
    hw_ring_shape ring;
    int64_t pool_keep_bytes; /* HW_UNKNOWN selects a fraction of the GPU's memory */
} hw_device_settings;

/* A fence is a numbered point in a GPU's `stream`, and is complete once the stream has passed it.
 * Fences count up from 1, and fence 0 is always complete. */
typedef int64_t hw_fence;

typedef struct {
    int index;
    hw_atomic ready;
    hw_context context;
    hw_stream stream; /* for copies through the ring */
    /* For copies that are waited for immediately, so that they do not queue behind the ring's. */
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

/* A ring is rebuilt with the new shape at its next copy. A pool that already exists keeps its old
 * setting. */
void hw_device_configure(hw_device_settings wanted);
/* Returns a GPU's state. The first call initialises CUDA and that GPU. */
hw_device *hw_device_get(int index, hw_error *error);
/* Returns the GPU's unused memory to the driver. Does nothing if hwcfg has not used that GPU. */
bool hw_device_trim(int index, hw_error *error);

/* What hw_device_enter changed on the calling thread. */
typedef struct {
    hw_context previous;
    bool switched;
    unsigned capture_mode;
} hw_device_guard;

/* Makes the GPU current for this thread and sets the thread's stream capture mode to relaxed, until
 * hw_device_leave restores both. In the default mode, most CUDA calls would invalidate a CUDA graph
 * that any thread is capturing. */
bool hw_device_enter(const hw_device *gpu, hw_device_guard *guard, hw_error *error);
/* `ok` is the result of the work done since hw_device_enter. Returns it, or false if restoring the
 * thread fails. An earlier error is not overwritten. */
bool hw_device_leave(const hw_device_guard *guard, bool ok, hw_error *error);

/* The GPU must be current for the functions below. */

/* Locks the ring, creating it if necessary. On success the caller must call
 * hw_device_unlock_ring. */
hw_ring *hw_device_lock_ring(hw_device *gpu, hw_error *error);
void hw_device_unlock_ring(hw_device *gpu);

/* Records a fence after all the work that is queued on the GPU's `stream`. */
bool hw_device_record_fence(hw_device *gpu, hw_fence *fence, hw_error *error);
/* Makes `stream` wait for the fence. The calling thread waits instead if `stream` is NULL, or is
 * being captured into a graph. */
bool hw_device_wait_for_fence(hw_device *gpu, hw_fence fence, hw_stream stream, hw_error *error);

#endif
