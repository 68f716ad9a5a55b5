/* A weight cache's hash table and eviction policy. This file takes no locks and calls no CUDA.
 *
 * A model uses its weights in a cycle, so the most recently used weight is the one that will be
 * needed last, and it is evicted first. That rule alone would keep an old model's weights forever,
 * so the table also remembers evicted keys. When such a key is uploaded again, any weight that has
 * not been touched since that key's last use is stale, and is evicted instead. A prefetched weight
 * is about to be used, so it is evicted last. */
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
    /* The table's `clock` at the last use, and at the last use or prefetch; 0 if there was none. */
    int64_t used, touched;
    int64_t period; /* clock ticks between the last two uses */
    size_t hash, length;
    char text[];
} hw_entry;

typedef struct {
    hw_entry **buckets;
    size_t bucket_count, key_count;
    /* Each list has its oldest entry first. `absent` lists the remembered keys that have no tensor.
     * An entry that is being uploaded is in none of the lists. */
    hw_link used, prefetched, absent;
    size_t count, bytes, prefetched_bytes;
    int64_t clock; /* counts uses */
} hw_table;

void hw_table_init(hw_table *table);
/* Forgets every key and moves the entries to `removed`, for hw_table_free. */
void hw_table_remove_all(hw_table *table, hw_link *removed);
/* Frees the entries and releases their tensors, so the caller must not hold a lock. */
void hw_table_free(hw_link *removed);

hw_entry *hw_table_find(const hw_table *table, hw_key key);
/* Returns the key's entry, creating it if necessary, or NULL if the host is out of memory. */
hw_entry *hw_table_find_or_add(hw_table *table, hw_key key);

/* Marks an entry that has no tensor as being uploaded, or as absent again if `upload` is NULL. */
void hw_table_set_upload(hw_table *table, hw_entry *entry, struct hw_upload *upload);
/* Takes ownership of a reference to the tensor. The caller must then call hw_table_mark_used or
 * hw_table_mark_prefetched. */
void hw_table_insert(hw_table *table, hw_entry *entry, hw_tensor *tensor);
void hw_table_mark_used(hw_table *table, hw_entry *entry);
void hw_table_mark_prefetched(hw_table *table, hw_entry *entry);

/* Returns a cached entry that has not been touched since time `since`, or NULL. */
hw_entry *hw_table_stale(const hw_table *table, int64_t since);
/* Returns the entry to evict to make room for a key that was last used at `since`, or NULL. With
 * `spare_prefetched`, a prefetched entry is chosen only if it is stale. */
hw_entry *hw_table_victim(const hw_table *table, int64_t since, bool spare_prefetched);
/* Removes the entry's tensor, and passes its reference to the caller. */
hw_tensor *hw_table_evict(hw_table *table, hw_entry *entry);

#endif
