#include "cuda/weight_cache.h"

#include <stdlib.h>

/* One upload, which any number of threads may wait for. */
typedef struct hw_upload {
    hw_link link;    /* in `queue`, then `running`, then (a prefetch) `finished` */
    hw_entry *entry; /* NULL once the result is no longer wanted in the cache */
    hw_source source;
    size_t size;
    int64_t last_use; /* when the key was last used */
    void *owner;      /* NULL unless this is a prefetch */
    int references;
    bool started, done;
    hw_tensor *result; /* kept for the waiters, even if it is too large to cache */
    int waiters;
    hw_tensor *replaced; /* the key's tensor before a put, restored if the put fails */
} hw_upload;

/* `lock` guards every field. It is released around every CUDA call and every release of a
 * tensor. */
struct hw_weight_cache {
    hw_mutex lock;
    hw_condition upload_done, work_queued;
    int gpu;
    size_t capacity, incoming_bytes;
    hw_table table;
    hw_link queue, running, finished;
    hw_atomic finished_count;
    hw_weight_cache_stats stats;
    hw_thread prefetcher;
    int64_t prefetches_begun, prefetches_ended;
    bool has_prefetcher, stopped;
};

hw_weight_cache *hw_weight_cache_create(int gpu, size_t capacity) {
    hw_weight_cache *cache = calloc(1, sizeof *cache);
    if (!cache)
        return NULL;
    cache->gpu = gpu;
    cache->capacity = capacity;
    hw_mutex_init(&cache->lock);
    hw_condition_init(&cache->upload_done);
    hw_condition_init(&cache->work_queued);
    hw_table_init(&cache->table);
    hw_list_init(&cache->queue);
    hw_list_init(&cache->running);
    hw_list_init(&cache->finished);
    return cache;
}

void hw_weight_cache_destroy(hw_weight_cache *cache) {
    hw_weight_cache_clear(cache);
    hw_condition_destroy(&cache->upload_done);
    hw_condition_destroy(&cache->work_queued);
    hw_mutex_destroy(&cache->lock);
    free(cache);
}

static void release_unlocked(hw_weight_cache *cache, hw_tensor *tensor) {
    hw_mutex_unlock(&cache->lock);
    hw_tensor_release(tensor);
    hw_mutex_lock(&cache->lock);
}

static void queue_upload(hw_weight_cache *cache, hw_upload *upload, hw_entry *entry,
                         const hw_source *source) {
    *upload = (hw_upload){.entry = entry,
                          .source = *source,
                          .size = hw_source_size(source),
                          .last_use = entry->used,
                          .references = 1};
    hw_list_append(&cache->queue, &upload->link);
    hw_table_set_upload(&cache->table, entry, upload);
    cache->stats.pending++;
}

static void release_upload(hw_upload *upload) {
    if (--upload->references == 0)
        free(upload);
}

static void detach_from_entry(hw_weight_cache *cache, hw_upload *upload) {
    if (upload->entry)
        hw_table_set_upload(&cache->table, upload->entry, NULL);
    upload->entry = NULL;
}

static void end_upload(hw_weight_cache *cache, hw_upload *upload) {
    detach_from_entry(cache, upload);
    hw_list_remove(&upload->link);
    upload->done = true;
    cache->stats.pending--;
    hw_condition_broadcast(&cache->upload_done);
    if (upload->owner) {
        hw_list_append(&cache->finished, &upload->link);
        hw_atomic_add(&cache->finished_count, 1);
    } else {
        release_upload(upload);
    }
}

static void abandon_upload(hw_weight_cache *cache, hw_upload *upload) {
    if (upload->started)
        detach_from_entry(cache, upload);
    else
        end_upload(cache, upload);
}

/* A speculative upload is a prefetch that no thread is waiting for yet. It must not evict earlier
 * prefetches, which will be needed first. */
static bool is_speculative(const hw_upload *upload) {
    return upload->owner && upload->waiters == 0;
}

static bool evict(hw_weight_cache *cache, hw_entry *victim) {
    if (!victim)
        return false;
    cache->stats.evictions++;
    release_unlocked(cache, hw_table_evict(&cache->table, victim));
    return true;
}

static hw_entry *victim_for(const hw_weight_cache *cache, const hw_upload *upload) {
    return hw_table_victim(&cache->table, upload->last_use, is_speculative(upload));
}

static bool fits(const hw_weight_cache *cache, size_t held, size_t more) {
    return more <= cache->capacity && held <= cache->capacity - more;
}

/* Evicts until `more` bytes fit in the budget. Returns false if they cannot, or if the upload was
 * abandoned meanwhile. */
static bool make_room(hw_weight_cache *cache, const hw_upload *upload, size_t more) {
    while (upload->entry && !fits(cache, cache->table.bytes, more))
        if (!evict(cache, victim_for(cache, upload)))
            return false;
    return upload->entry != NULL;
}

/* Evicts about as many bytes as the upload needs. Returns false if there was nothing to evict. */
static bool evict_for_gpu_memory(hw_weight_cache *cache, const hw_upload *upload) {
    size_t freed = 0;
    while (freed < upload->size) {
        hw_entry *victim = victim_for(cache, upload);
        if (!victim)
            break;
        freed += hw_larger(victim->tensor->size, 1);
        evict(cache, victim);
    }
    return freed > 0;
}

static hw_tensor *copy_with_eviction(hw_weight_cache *cache, const hw_upload *upload,
                                     hw_error *error) {
    hw_tensor *tensor = upload->source.tensor;
    if (tensor && tensor->gpu->index == cache->gpu)
        return hw_tensor_retain(tensor);
    for (;;) {
        int64_t evictions = cache->stats.evictions;
        hw_mutex_unlock(&cache->lock);
        const hw_device *gpu = hw_device_get(cache->gpu, error);
        tensor = gpu ? hw_copy_to_gpu(&upload->source, cache->gpu, error) : NULL;
        hw_mutex_lock(&cache->lock);
        if (tensor)
            break;
        if (!gpu || error->kind != HW_ERROR_GPU_FULL || upload->size > gpu->pool.gpu_bytes)
            return NULL;
        if (!evict_for_gpu_memory(cache, upload) && evictions == cache->stats.evictions)
            return NULL;
    }
    cache->stats.uploads++;
    cache->stats.uploaded_bytes += (int64_t)upload->size;
    return tensor;
}

static void insert_tensor(hw_weight_cache *cache, hw_upload *upload, hw_tensor *tensor) {
    hw_entry *entry = upload->entry;
    detach_from_entry(cache, upload);
    hw_table_insert(&cache->table, entry, hw_tensor_retain(tensor));
    if (is_speculative(upload))
        hw_table_mark_prefetched(&cache->table, entry);
    else
        hw_table_mark_used(&cache->table, entry);
}

static void start_upload(hw_weight_cache *cache, hw_upload *upload) {
    hw_list_remove(&upload->link);
    hw_list_append(&cache->running, &upload->link);
    upload->started = true;
}

static hw_tensor *run_upload(hw_weight_cache *cache, hw_upload *upload, hw_error *error) {
    /* Evicting first lets the new weight take the memory of the old. */
    size_t bytes_to_cache = upload->size <= cache->capacity ? upload->size : 0;
    cache->incoming_bytes += bytes_to_cache;
    if (bytes_to_cache > 0)
        make_room(cache, upload, hw_smaller(cache->incoming_bytes, cache->capacity));
    hw_tensor *tensor = copy_with_eviction(cache, upload, error);
    if (tensor && bytes_to_cache == upload->size && make_room(cache, upload, bytes_to_cache))
        insert_tensor(cache, upload, tensor);
    cache->incoming_bytes -= bytes_to_cache;
    return tensor;
}

/* Ends the upload, and gives each waiting thread its own reference to the tensor. */
static void deliver_result(hw_weight_cache *cache, hw_upload *upload, hw_tensor *tensor) {
    upload->result = tensor;
    if (tensor)
        hw_atomic_add(&tensor->references, upload->waiters);
    end_upload(cache, upload);
}

static hw_tensor *wait_for(hw_weight_cache *cache, hw_upload *upload) {
    if (!upload->started) {
        hw_list_remove(&upload->link);
        hw_list_insert_after(&cache->queue, &upload->link);
    }
    upload->references++;
    upload->waiters++;
    while (!upload->done)
        hw_condition_wait(&cache->upload_done, &cache->lock);
    hw_tensor *tensor = upload->result;
    release_upload(upload);
    return tensor;
}

static bool worth_prefetching(hw_weight_cache *cache, const hw_upload *upload) {
    while (upload->entry && is_speculative(upload) &&
           !fits(cache, cache->table.prefetched_bytes, upload->size))
        if (upload->size > cache->capacity ||
            !evict(cache, hw_table_stale(&cache->table, upload->last_use)))
            return false;
    return upload->entry != NULL;
}

static void run_prefetch(hw_weight_cache *cache, hw_upload *upload) {
    start_upload(cache, upload);
    cache->prefetches_begun++;
    hw_tensor *tensor = NULL;
    if (worth_prefetching(cache, upload)) {
        hw_error error;
        tensor = run_upload(cache, upload, &error);
        cache->stats.prefetch_failures += !tensor;
    }
    deliver_result(cache, upload, tensor);
    release_unlocked(cache, tensor);
    cache->prefetches_ended++;
    hw_condition_broadcast(&cache->upload_done);
}

static void prefetch_until_stopped(void *argument) {
    hw_weight_cache *cache = argument;
    hw_mutex_lock(&cache->lock);
    while (!cache->stopped) {
        if (hw_list_empty(&cache->queue))
            hw_condition_wait(&cache->work_queued, &cache->lock);
        else
            run_prefetch(cache, (hw_upload *)cache->queue.next);
    }
    hw_mutex_unlock(&cache->lock);
}

static bool mark_prefetched(hw_weight_cache *cache, hw_entry *entry) {
    if (entry && entry->tensor)
        hw_table_mark_prefetched(&cache->table, entry);
    return entry && (entry->tensor || entry->upload);
}

bool hw_weight_cache_mark_prefetched(hw_weight_cache *cache, hw_key key) {
    hw_mutex_lock(&cache->lock);
    bool known = mark_prefetched(cache, hw_table_find(&cache->table, key));
    hw_mutex_unlock(&cache->lock);
    return known;
}

static bool queue_prefetch(hw_weight_cache *cache, hw_key key, const hw_source *source, void *owner,
                           bool *queued, hw_error *error) {
    hw_entry *entry = hw_table_find_or_add(&cache->table, key);
    if (mark_prefetched(cache, entry) || cache->stopped)
        return true;
    if (!cache->has_prefetcher &&
        hw_thread_start_full_stack(&cache->prefetcher, prefetch_until_stopped, cache) != HW_OK)
        return hw_fail(error, HW_ERROR_DEVICE, "the system refuses a thread for prefetching");
    cache->has_prefetcher = true;
    hw_upload *upload = entry ? malloc(sizeof *upload) : NULL;
    if (!upload)
        return hw_fail_host_full(error);
    queue_upload(cache, upload, entry, source);
    upload->owner = owner;
    hw_condition_signal(&cache->work_queued);
    *queued = true;
    return true;
}

bool hw_weight_cache_prefetch(hw_weight_cache *cache, hw_key key, const hw_source *source,
                              void *owner, bool *queued, hw_error *error) {
    *queued = false;
    hw_runtime_expect_start();
    hw_mutex_lock(&cache->lock);
    bool ok = queue_prefetch(cache, key, source, owner, queued, error);
    hw_mutex_unlock(&cache->lock);
    return ok;
}

void *hw_weight_cache_take_finished(hw_weight_cache *cache) {
    if (hw_atomic_load(&cache->finished_count) == 0)
        return NULL;
    void *owner = NULL;
    hw_mutex_lock(&cache->lock);
    if (!hw_list_empty(&cache->finished)) {
        hw_upload *upload = (hw_upload *)cache->finished.next;
        owner = upload->owner;
        hw_list_remove(&upload->link);
        hw_atomic_add(&cache->finished_count, -1);
        release_upload(upload);
    }
    hw_mutex_unlock(&cache->lock);
    return owner;
}

static hw_tensor *use_entry(hw_weight_cache *cache, hw_entry *entry) {
    if (!entry || !entry->tensor)
        return NULL;
    hw_table_mark_used(&cache->table, entry);
    return hw_tensor_retain(entry->tensor);
}

static void count_lookup(hw_weight_cache *cache, const hw_tensor *found) {
    cache->stats.hits += found != NULL;
    cache->stats.misses += found == NULL;
}

hw_tensor *hw_weight_cache_try_get(hw_weight_cache *cache, hw_key key, bool *uploading) {
    hw_mutex_lock(&cache->lock);
    hw_entry *entry = hw_table_find(&cache->table, key);
    hw_tensor *tensor = use_entry(cache, entry);
    *uploading = entry && entry->upload;
    if (!*uploading)
        count_lookup(cache, tensor);
    hw_mutex_unlock(&cache->lock);
    return tensor;
}

/* Returns the key's tensor, waiting for its upload if there is one. NULL means that the key is
 * neither cached nor being uploaded, which stays true while the caller holds the lock. */
static hw_tensor *find_or_wait(hw_weight_cache *cache, hw_key key) {
    for (;;) {
        hw_entry *entry = hw_table_find(&cache->table, key);
        if (!entry || !entry->upload)
            return use_entry(cache, entry);
        hw_tensor *tensor = wait_for(cache, entry->upload);
        if (tensor)
            return tensor;
    }
}

hw_tensor *hw_weight_cache_get(hw_weight_cache *cache, hw_key key) {
    hw_mutex_lock(&cache->lock);
    hw_tensor *tensor = find_or_wait(cache, key);
    count_lookup(cache, tensor);
    hw_mutex_unlock(&cache->lock);
    return tensor;
}

/* Removes the key's tensor and returns it. If an earlier put is still replacing that tensor, it is
 * taken from that put, whose result will then not be cached. */
static hw_tensor *take_old_tensor(hw_weight_cache *cache, hw_entry *entry) {
    hw_upload *earlier = entry->upload;
    if (!earlier)
        return entry->tensor ? hw_table_evict(&cache->table, entry) : NULL;
    hw_tensor *replaced = earlier->replaced;
    earlier->replaced = NULL;
    abandon_upload(cache, earlier);
    return replaced;
}

static hw_tensor *upload_now(hw_weight_cache *cache, hw_key key, const hw_source *source,
                             hw_error *error) {
    hw_entry *entry = hw_table_find_or_add(&cache->table, key);
    hw_upload *upload = entry ? malloc(sizeof *upload) : NULL;
    if (!upload) {
        hw_fail_host_full(error);
        return NULL;
    }
    hw_tensor *replaced = take_old_tensor(cache, entry);
    queue_upload(cache, upload, entry, source);
    upload->replaced = replaced;
    start_upload(cache, upload);
    hw_tensor *tensor = run_upload(cache, upload, error);
    /* make_room fails if the cache was cleared, or a later put took the key over. */
    if (!tensor && upload->replaced && make_room(cache, upload, upload->replaced->size))
        insert_tensor(cache, upload, upload->replaced);
    replaced = upload->replaced;
    deliver_result(cache, upload, tensor);
    if (replaced)
        release_unlocked(cache, replaced);
    return tensor;
}

hw_tensor *hw_weight_cache_load(hw_weight_cache *cache, hw_key key, const hw_source *source,
                                bool replace, hw_error *error) {
    hw_runtime_expect_start();
    hw_mutex_lock(&cache->lock);
    hw_tensor *tensor = replace ? NULL : find_or_wait(cache, key);
    if (!tensor)
        tensor = upload_now(cache, key, source, error);
    hw_mutex_unlock(&cache->lock);
    return tensor;
}

bool hw_weight_cache_contains(hw_weight_cache *cache, hw_key key) {
    hw_mutex_lock(&cache->lock);
    const hw_entry *entry = hw_table_find(&cache->table, key);
    bool cached = entry && entry->tensor;
    hw_mutex_unlock(&cache->lock);
    return cached;
}

hw_weight_cache_stats hw_weight_cache_statistics(hw_weight_cache *cache) {
    hw_mutex_lock(&cache->lock);
    hw_weight_cache_stats stats = cache->stats;
    stats.entries = (int64_t)cache->table.count;
    stats.bytes = (int64_t)cache->table.bytes;
    hw_mutex_unlock(&cache->lock);
    return stats;
}

static void cancel_queue(hw_weight_cache *cache) {
    while (!hw_list_empty(&cache->queue))
        end_upload(cache, (hw_upload *)cache->queue.next);
}

void hw_weight_cache_clear(hw_weight_cache *cache) {
    hw_mutex_lock(&cache->lock);
    cancel_queue(cache);
    for (hw_link *link = cache->running.next; link != &cache->running; link = link->next)
        detach_from_entry(cache, (hw_upload *)link);
    hw_link removed;
    hw_table_remove_all(&cache->table, &removed);
    for (int64_t running = cache->prefetches_begun; cache->prefetches_ended < running;)
        hw_condition_wait(&cache->upload_done, &cache->lock);
    hw_mutex_unlock(&cache->lock);
    hw_table_free(&removed);
}

void hw_weight_cache_stop(hw_weight_cache *cache) {
    hw_mutex_lock(&cache->lock);
    cancel_queue(cache);
    bool must_join = cache->has_prefetcher && !cache->stopped;
    cache->stopped = true;
    hw_condition_signal(&cache->work_queued);
    hw_mutex_unlock(&cache->lock);
    if (must_join)
        hw_thread_join(&cache->prefetcher);
}
