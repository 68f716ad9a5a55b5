/* Weights on one GPU, by key, within a budget. Every tensor returned is a new reference. */
#ifndef HW_CUDA_WEIGHT_CACHE_H
#define HW_CUDA_WEIGHT_CACHE_H

#include "cuda/cache_table.h"
#include "cuda/copy.h"

typedef struct hw_weight_cache hw_weight_cache;

typedef struct {
    int64_t hits, misses, uploads, uploaded_bytes, evictions, prefetch_failures;
    int64_t entries, bytes, pending;
} hw_weight_cache_stats;

/* Starts nothing. `capacity` is SIZE_MAX for no budget. NULL without host memory. */
hw_weight_cache *hw_weight_cache_create(int gpu, size_t capacity);
/* After hw_weight_cache_stop, once every finished owner has been taken and no other call is
 * running. */
void hw_weight_cache_destroy(hw_weight_cache *cache);

/* The calls in this group never wait for an upload or for the GPU. */

/* The cached tensor, or NULL. Sets `uploading` instead of counting a miss during an upload. */
hw_tensor *hw_weight_cache_try_get(hw_weight_cache *cache, hw_key key, bool *uploading);
bool hw_weight_cache_contains(hw_weight_cache *cache, hw_key key);
hw_weight_cache_stats hw_weight_cache_statistics(hw_weight_cache *cache);
/* Whether the key is cached or being uploaded. A cached tensor is marked as prefetched. */
bool hw_weight_cache_mark_prefetched(hw_weight_cache *cache, hw_key key);
/* Queues an upload unless the key is cached or being uploaded. If it was `queued`, the source must
 * stay valid until hw_weight_cache_take_finished gives `owner` back. */
bool hw_weight_cache_prefetch(hw_weight_cache *cache, hw_key key, const hw_source *source,
                              void *owner, bool *queued, hw_error *error);
void *hw_weight_cache_take_finished(hw_weight_cache *cache);

/* The calls in this group may wait. */

hw_tensor *hw_weight_cache_get(hw_weight_cache *cache, hw_key key);
/* The key's tensor, uploaded unless it is cached or being uploaded. With `replace`, always from
 * `source`, and the old tensor stays if that fails. A source that is on the cache's GPU is kept
 * without a copy. */
hw_tensor *hw_weight_cache_load(hw_weight_cache *cache, hw_key key, const hw_source *source,
                                bool replace, hw_error *error);
/* Forgets everything, pending uploads too, and waits for the prefetch that is running. */
void hw_weight_cache_clear(hw_weight_cache *cache);
/* Ends the prefetch thread for good. */
void hw_weight_cache_stop(hw_weight_cache *cache);

#endif
