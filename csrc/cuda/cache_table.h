/* A weight cache's hash table and eviction policy. No locks and no CUDA.
 *
 * A model uses its weights in a cycle, so the most recently used one is needed last and is evicted
 * first. That alone would keep an old model's weights for ever. So evicted keys are remembered.
 * When one is uploaded again, any weight that was not touched since that key's last use is stale,
 * and is evicted instead. A prefetched weight is about to be used, so it is evicted last. */
#ifndef HW_CUDA_CACHE_TABLE_H
#define HW_CUDA_CACHE_TABLE_H

#include "cuda/tensor.h"

typedef struct {
    const char *text;
    size_t length, hash;
} hw_key;

typedef struct hw_entry {
    hw_link link;
    struct hw_entry *next_in_bucket;
    hw_tensor *tensor;        /* NULL unless cached */
    struct hw_upload *upload; /* the upload that will fill `tensor` */
    bool prefetched;          /* prefetched, and not used since */
    int64_t used, touched; /* times of the last use, and of the last use or prefetch; 0 if none */
    int64_t period;        /* between the last two uses */
    size_t hash, length;
    char text[];
} hw_entry;

typedef struct {
    hw_entry **buckets;
    size_t bucket_count, key_count;
    hw_link used, prefetched, absent; /* oldest first; none has an entry being uploaded */
    size_t count, bytes, prefetched_bytes;
    int64_t clock; /* counts uses */
} hw_table;

void hw_table_init(hw_table *table);
/* Forgets every key and moves the entries to `removed`, for hw_table_free. */
void hw_table_remove_all(hw_table *table, hw_link *removed);
/* Releases the tensors too, so no lock may be held. */
void hw_table_free(hw_link *removed);

hw_entry *hw_table_find(const hw_table *table, hw_key key);
/* The key's entry, made if need be; NULL without host memory. */
hw_entry *hw_table_find_or_add(hw_table *table, hw_key key);

/* Marks an entry without a tensor as being uploaded or, given NULL, as absent again. */
void hw_table_set_upload(hw_table *table, hw_entry *entry, struct hw_upload *upload);
/* Takes over a reference to the tensor. One of the next two calls must follow. */
void hw_table_insert(hw_table *table, hw_entry *entry, hw_tensor *tensor);
void hw_table_mark_used(hw_table *table, hw_entry *entry);
void hw_table_mark_prefetched(hw_table *table, hw_entry *entry);

/* A cached entry that has not been touched since time `since`, or NULL. */
hw_entry *hw_table_stale(const hw_table *table, int64_t since);
/* The entry to evict for a key last used at `since`, or NULL. */
hw_entry *hw_table_victim(const hw_table *table, int64_t since, bool spare_prefetched);
/* Removes the entry's tensor, and passes its reference to the caller. */
hw_tensor *hw_table_evict(hw_table *table, hw_entry *entry);

#endif
