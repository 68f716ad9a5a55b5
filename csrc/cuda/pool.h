/* A caching allocator for one GPU. It cuts blocks from a few large cudaMalloc allocations (slabs).
 *
 * Kernels on streams that hwcfg does not know about may still be using a freed block. So a block is
 * not reused until the whole GPU has been synchronised, which is done once for many blocks. The GPU
 * must be current (hw_device_enter) for every call except hw_pool_init and hw_pool_free. */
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
    hw_mutex slow_lock; /* held during CUDA calls, so that `lock` never has to be */
    hw_mutex lock;
    hw_link bins[HW_POOL_BINS]; /* free blocks, by the logarithm of their size */
    hw_link deferred;           /* freed blocks that wait for the next synchronisation */
    size_t slab_bytes, idle_bytes, deferred_bytes; /* an idle slab is entirely free */
    size_t gpu_bytes, keep_bytes;
} hw_pool;

/* The pool keeps up to `keep_bytes` of unused memory for later tensors. */
void hw_pool_init(hw_pool *pool, size_t gpu_bytes, size_t keep_bytes);
/* Synchronises the GPU only if much memory is deferred or unused, or the GPU is full. */
hw_block *hw_pool_allocate(hw_pool *pool, size_t size, hw_error *error);
/* Makes no CUDA call, because a tensor may be dropped during CUDA graph capture, or at exit. */
void hw_pool_free(hw_pool *pool, hw_block *block);
/* Returns unused slabs to the driver, until at most `keep_bytes` of them are left. */
bool hw_pool_trim(hw_pool *pool, size_t keep_bytes, hw_error *error);

#endif
