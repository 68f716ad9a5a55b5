/* One GPU's memory, cut from a few large allocations (slabs).
 *
 * A freed block may still be in use by kernels on streams that hwcfg has never seen. So its reuse
 * is deferred until the whole GPU has been synchronised, once for many blocks. The GPU must be
 * current (hw_device_enter) for every call but init and free. */
#ifndef HW_CUDA_POOL_H
#define HW_CUDA_POOL_H

#include "cuda/list.h"
#include "cuda/runtime.h"
#include "os/thread.h"

#define HW_POOL_BINS 64

typedef struct hw_block {
    hw_link link;                    /* in a bin while free, or in `deferred` */
    struct hw_block *before, *after; /* neighbours in the slab */
    char *data;
    size_t size, slab_size;
    bool free;
} hw_block;

typedef struct {
    hw_mutex slow_lock; /* held across CUDA calls, so that `lock` never is */
    hw_mutex lock;
    hw_link bins[HW_POOL_BINS]; /* free blocks, by the logarithm of their size */
    hw_link deferred;
    size_t slab_bytes, idle_bytes, deferred_bytes;
    size_t gpu_bytes, keep_bytes;
} hw_pool;

/* Up to `keep_bytes` that no tensor uses stay in the pool for the next one. */
void hw_pool_init(hw_pool *pool, size_t gpu_bytes, size_t keep_bytes);
/* Synchronises the GPU only if much memory is deferred or unused, or the GPU is full. */
hw_block *hw_pool_allocate(hw_pool *pool, size_t size, hw_error *error);
/* Calls nothing in CUDA: a tensor may be dropped during a graph's capture, or at exit. */
void hw_pool_free(hw_pool *pool, hw_block *block);
/* Returns unused slabs to the driver, until at most `keep_bytes` of them are left. */
bool hw_pool_trim(hw_pool *pool, size_t keep_bytes, hw_error *error);

#endif
