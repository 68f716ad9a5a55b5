/* A cache of weights on one GPU, with a memory budget. Every tensor returned is a new reference. */
#ifndef HW_CUDA_WEIGHT_CACHE_H
#define HW_CUDA_WEIGHT_CACHE_H

#include "cuda/cache_table.h"
#include "cuda/copy.h"

typedef struct hw_weight_cache hw_weight_cache;

typedef struct {
    int64_t hits, misses, uploads, uploaded_bytes, evictions, prefetch_failures;
    int64_t entries, bytes, pending;
} hw_weight_cache_stats;

/* Starts neither CUDA nor a thread. `capacity` is SIZE_MAX for no budget. Returns NULL if the host
 * is out of memory. */
hw_weight_cache *hw_weight_cache_create(int gpu, size_t capacity);
/* Call this after hw_weight_cache_stop, once hw_weight_cache_take_finished has returned every owner
 * and no other call is running. */
void hw_weight_cache_destroy(hw_weight_cache *cache);

/* The calls in this group never wait for an upload or for the GPU. */

/* Returns the cached tensor, or NULL. If the key is being uploaded, sets `uploading` and does not
 * count a miss. */
hw_tensor *hw_weight_cache_try_get(hw_weight_cache *cache, hw_key key, bool *uploading);
bool hw_weight_cache_contains(hw_weight_cache *cache, hw_key key);
hw_weight_cache_stats hw_weight_cache_statistics(hw_weight_cache *cache);
/* Returns whether the key is cached or being uploaded. Marks a cached tensor as prefetched. */
bool hw_weight_cache_mark_prefetched(hw_weight_cache *cache, hw_key key);
/* Queues an upload unless the key is cached or being uploaded. If this sets `queued`, the source
 * must stay valid until hw_weight_cache_take_finished returns `owner`. */
bool hw_weight_cache_prefetch(hw_weight_cache *cache, hw_key key, const hw_source *source,
                              void *owner, bool *queued, hw_error *error);
void *hw_weight_cache_take_finished(hw_weight_cache *cache);

/* The calls in this group may wait. */

hw_tensor *hw_weight_cache_get(hw_weight_cache *cache, hw_key key);
/* Returns the key's tensor, and uploads `source` first unless the key is cached or being uploaded.
 * With `replace`, it always uses `source`, and keeps the old tensor if that fails. A source that is
 * already on the cache's GPU is cached without a copy. */
hw_tensor *hw_weight_cache_load(hw_weight_cache *cache, hw_key key, const hw_source *source,
                                bool replace, hw_error *error);
/* Removes every weight, cancels pending uploads, and waits for the prefetch that is running. */
void hw_weight_cache_clear(hw_weight_cache *cache);
/* Stops the prefetch thread permanently. */
void hw_weight_cache_stop(hw_weight_cache *cache);

#endif
