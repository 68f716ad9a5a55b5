#include "cuda/pool.h"

#include <stdlib.h>

#define BLOCK_UNIT 512         /* torch's alignment, which kernels may rely on */
#define SLAB_UNIT (2 * HW_MIB) /* the GPU's page size */
#define SMALL_BLOCK HW_MIB
#define SMALL_SLAB (8 * HW_MIB)
#define FIRST_SLAB (32 * HW_MIB)
#define SHARED_SLAB_LIMIT (256 * HW_MIB)
#define RECLAIM_BATCH (256 * HW_MIB)

void hw_pool_init(hw_pool *pool, size_t gpu_bytes, size_t keep_bytes) {
    *pool = (hw_pool){.gpu_bytes = gpu_bytes, .keep_bytes = keep_bytes};
    hw_mutex_init(&pool->slow_lock);
    hw_mutex_init(&pool->lock);
    hw_list_init(&pool->deferred);
    for (int bin = 0; bin < HW_POOL_BINS; bin++)
        hw_list_init(&pool->bins[bin]);
}

static int bin_of(size_t size) {
    int bin = 0;
    while (size >>= 1)
        bin++;
    return bin;
}

static bool is_whole_slab(const hw_block *block) {
    return block->size == block->slab_size;
}

static void add_free(hw_pool *pool, hw_block *block) {
    block->free = true;
    hw_list_insert_after(&pool->bins[bin_of(block->size)], &block->link);
    if (is_whole_slab(block))
        pool->idle_bytes += block->size;
}

static void remove_free(hw_pool *pool, hw_block *block) {
    block->free = false;
    hw_list_remove(&block->link);
    if (is_whole_slab(block))
        pool->idle_bytes -= block->size;
}

static void absorb_next(hw_block *block) {
    hw_block *next = block->after;
    block->size += next->size;
    block->after = next->after;
    if (block->after)
        block->after->before = block;
    free(next);
}

static void merge_and_add_free(hw_pool *pool, hw_block *block) {
    if (block->after && block->after->free) {
        remove_free(pool, block->after);
        absorb_next(block);
    }
    if (block->before && block->before->free) {
        block = block->before;
        remove_free(pool, block);
        absorb_next(block);
    }
    add_free(pool, block);
}

/* Shrinks a block to `size` and frees the rest. If malloc fails, the block stays larger than
 * needed. */
static hw_block *split_block(hw_pool *pool, hw_block *block, size_t size) {
    hw_block *rest = block->size > size ? malloc(sizeof *rest) : NULL;
    if (!rest)
        return block;
    *rest = (hw_block){.before = block,
                       .after = block->after,
                       .data = block->data + size,
                       .size = block->size - size,
                       .slab_size = block->slab_size};
    if (rest->after)
        rest->after->before = rest;
    block->after = rest;
    block->size = size;
    add_free(pool, rest);
    return block;
}

/* A small tensor in a large slab would prevent the whole slab from being returned to the driver. */
static size_t largest_slab_for(size_t size) {
    return size < SMALL_BLOCK ? SMALL_SLAB : hw_larger(SHARED_SLAB_LIMIT, 2 * size);
}

static hw_block *take_best_fit(hw_pool *pool, size_t size, size_t largest_slab) {
    hw_block *best = NULL;
    hw_mutex_lock(&pool->lock);
    for (int bin = bin_of(size); bin < HW_POOL_BINS && !best; bin++) {
        const hw_link *head = &pool->bins[bin];
        for (hw_link *link = head->next; link != head; link = link->next) {
            hw_block *block = (hw_block *)link;
            if (block->size < size || block->slab_size > largest_slab)
                continue;
            if (!best || block->size < best->size)
                best = block;
            if (best->size == size)
                break;
        }
    }
    if (best) {
        remove_free(pool, best);
        split_block(pool, best, size);
    }
    hw_mutex_unlock(&pool->lock);
    return best;
}

/* Synchronises the GPU and makes the deferred blocks reusable, if they total at least `at_least`
 * bytes. Blocks that are freed during this call stay deferred. */
static bool reclaim_deferred(hw_pool *pool, size_t at_least, hw_error *error) {
    hw_mutex_lock(&pool->lock);
    size_t bytes = pool->deferred_bytes;
    hw_mutex_unlock(&pool->lock);
    if (bytes == 0 || bytes < at_least)
        return true;
    if (!hw_cuda_check(hw_cuda.cudaDeviceSynchronize(), "cudaDeviceSynchronize", error))
        return false;
    hw_mutex_lock(&pool->lock);
    pool->deferred_bytes -= bytes;
    while (bytes > 0) {
        hw_block *block = (hw_block *)pool->deferred.next;
        bytes -= block->size;
        hw_list_remove(&block->link);
        merge_and_add_free(pool, block);
    }
    hw_mutex_unlock(&pool->lock);
    return true;
}

static hw_block *take_idle_slab(hw_pool *pool, size_t keep_bytes) {
    hw_block *slab = NULL;
    hw_mutex_lock(&pool->lock);
    for (int bin = HW_POOL_BINS - 1; bin >= 0 && !slab && pool->idle_bytes > keep_bytes; bin--) {
        const hw_link *head = &pool->bins[bin];
        for (hw_link *link = head->previous; link != head && !slab; link = link->previous)
            if (is_whole_slab((hw_block *)link))
                slab = (hw_block *)link;
    }
    if (slab)
        remove_free(pool, slab);
    hw_mutex_unlock(&pool->lock);
    return slab;
}

static bool free_idle_slabs(hw_pool *pool, size_t keep_bytes, hw_error *error) {
    for (;;) {
        hw_block *slab = take_idle_slab(pool, keep_bytes);
        if (!slab)
            return true;
        if (!HW_CUDA(error, cudaFree, slab->data)) {
            hw_mutex_lock(&pool->lock);
            add_free(pool, slab);
            hw_mutex_unlock(&pool->lock);
            return false;
        }
        pool->slab_bytes -= slab->size;
        free(slab);
    }
}

static hw_block *take_new_slab(hw_pool *pool, size_t slab_size, size_t size, hw_error *error) {
    hw_block *slab = malloc(sizeof *slab);
    void *data = NULL;
    if (!slab)
        hw_fail_host_full(error);
    if (!slab || !HW_CUDA(error, cudaMalloc, &data, slab_size)) {
        free(slab);
        return NULL;
    }
    *slab = (hw_block){.data = data, .size = slab_size, .slab_size = slab_size};
    pool->slab_bytes += slab_size;
    hw_mutex_lock(&pool->lock);
    split_block(pool, slab, size);
    hw_mutex_unlock(&pool->lock);
    return slab;
}

/* Slabs get larger as the pool grows. A slab is a whole multiple of `size`, because a model has
 * many weights of the same size. */
static size_t slab_size_for(const hw_pool *pool, size_t size) {
    if (size < SMALL_BLOCK)
        return SMALL_SLAB;
    size_t target = hw_smaller(hw_larger(pool->slab_bytes / 4, FIRST_SLAB), SHARED_SLAB_LIMIT);
    return hw_round_up(hw_larger(target / size, 1) * size, SLAB_UNIT);
}

static hw_block *allocate_slow_path(hw_pool *pool, size_t size, hw_error *error) {
    /* Synchronising stalls every stream and invalidates CUDA graph capture, so it is put off until
     * a large batch of blocks is deferred. */
    size_t slab_size = slab_size_for(pool, size);
    if (!reclaim_deferred(pool, hw_larger(size, hw_smaller(pool->keep_bytes, RECLAIM_BATCH)),
                          error))
        return NULL;
    hw_block *block = take_best_fit(pool, size, largest_slab_for(size));
    if (!block)
        block = take_new_slab(pool, slab_size, size, error);
    if (block || error->kind != HW_ERROR_GPU_FULL)
        return block;

    /* The GPU is nearly full, so accept a gap in a slab of any size, or else a new slab of exactly
     * the size needed. */
    if (!reclaim_deferred(pool, 0, error))
        return NULL;
    block = take_best_fit(pool, size, SIZE_MAX);
    if (block || !free_idle_slabs(pool, 0, error))
        return block;
    return take_new_slab(pool, size, size, error);
}

/* Trims to half of the limit, so that the next allocations do not each need a synchronisation.
 * Memory that cannot be freed now stays in the pool. */
static void trim_excess(hw_pool *pool) {
    hw_mutex_lock(&pool->lock);
    bool excess = pool->deferred_bytes + pool->idle_bytes > pool->keep_bytes;
    hw_mutex_unlock(&pool->lock);
    hw_error ignored;
    if (excess)
        hw_pool_trim(pool, pool->keep_bytes / 2, &ignored);
}

hw_block *hw_pool_allocate(hw_pool *pool, size_t size, hw_error *error) {
    if (size > pool->gpu_bytes) {
        hw_fail(error, HW_ERROR_GPU_FULL, "larger than the GPU");
        return NULL;
    }
    size = hw_round_up(size, BLOCK_UNIT);
    hw_block *block = take_best_fit(pool, size, largest_slab_for(size));
    if (!block) {
        hw_mutex_lock(&pool->slow_lock);
        block = allocate_slow_path(pool, size, error);
        hw_mutex_unlock(&pool->slow_lock);
    }
    trim_excess(pool);
    return block;
}

void hw_pool_free(hw_pool *pool, hw_block *block) {
    hw_mutex_lock(&pool->lock);
    hw_list_append(&pool->deferred, &block->link);
    pool->deferred_bytes += block->size;
    hw_mutex_unlock(&pool->lock);
}

bool hw_pool_trim(hw_pool *pool, size_t keep_bytes, hw_error *error) {
    hw_mutex_lock(&pool->slow_lock);
    bool ok = reclaim_deferred(pool, 0, error) && free_idle_slabs(pool, keep_bytes, error);
    hw_mutex_unlock(&pool->slow_lock);
    return ok;
}
