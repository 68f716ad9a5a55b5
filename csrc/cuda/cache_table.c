#include "cuda/cache_table.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_BUCKETS 64
#define REMEMBERED_KEYS 65536
/* The most entries that eviction skips because they are used more often than the new key. */
#define FREQUENT_WINDOW 16

void hw_table_init(hw_table *table) {
    *table = (hw_table){0};
    hw_list_init(&table->used);
    hw_list_init(&table->prefetched);
    hw_list_init(&table->absent);
}

void hw_table_remove_all(hw_table *table, hw_link *removed) {
    hw_list_init(removed);
    for (size_t i = 0; i < table->bucket_count; i++)
        for (hw_entry *entry = table->buckets[i]; entry; entry = entry->next_in_bucket)
            hw_list_append(removed, &entry->link);
    free(table->buckets);
    hw_table_init(table);
}

void hw_table_free(hw_link *removed) {
    for (hw_link *link = removed->next; link != removed;) {
        hw_entry *entry = (hw_entry *)link;
        link = link->next;
        hw_tensor_release(entry->tensor);
        free(entry);
    }
}

static hw_entry **bucket_of(const hw_table *table, size_t hash) {
    return &table->buckets[hash & (table->bucket_count - 1)];
}

hw_entry *hw_table_find(const hw_table *table, hw_key key) {
    if (!table->buckets)
        return NULL;
    for (hw_entry *entry = *bucket_of(table, key.hash); entry; entry = entry->next_in_bucket)
        if (entry->hash == key.hash && entry->length == key.length &&
            memcmp(entry->text, key.text, key.length) == 0)
            return entry;
    return NULL;
}

static void add_to_bucket(const hw_table *table, hw_entry *entry) {
    hw_entry **bucket = bucket_of(table, entry->hash);
    entry->next_in_bucket = *bucket;
    *bucket = entry;
}

static bool grow_buckets(hw_table *table) {
    hw_entry **old = table->buckets;
    size_t old_count = table->bucket_count, count = hw_larger(2 * old_count, FIRST_BUCKETS);
    hw_entry **buckets = (hw_entry **)calloc(count, sizeof *buckets);
    if (!buckets)
        return false;
    table->buckets = buckets;
    table->bucket_count = count;
    for (size_t i = 0; i < old_count; i++)
        while (old[i]) {
            hw_entry *entry = old[i];
            old[i] = entry->next_in_bucket;
            add_to_bucket(table, entry);
        }
    free(old);
    return true;
}

static void forget_oldest_absent(hw_table *table) {
    hw_entry *entry = (hw_entry *)table->absent.next;
    hw_entry **place = bucket_of(table, entry->hash);
    while (*place != entry)
        place = &(*place)->next_in_bucket;
    *place = entry->next_in_bucket;
    hw_list_remove(&entry->link);
    table->key_count--;
    free(entry);
}

hw_entry *hw_table_find_or_add(hw_table *table, hw_key key) {
    hw_entry *entry = hw_table_find(table, key);
    if (entry)
        return entry;
    if (2 * table->key_count >= table->bucket_count && !grow_buckets(table))
        return NULL;
    if (table->key_count - table->count >= REMEMBERED_KEYS && !hw_list_empty(&table->absent))
        forget_oldest_absent(table);
    entry = calloc(1, sizeof *entry + key.length);
    if (!entry)
        return NULL;
    entry->hash = key.hash;
    entry->length = key.length;
    memcpy(entry->text, key.text, key.length);
    add_to_bucket(table, entry);
    hw_list_append(&table->absent, &entry->link);
    table->key_count++;
    return entry;
}

static void remove_from_list(hw_table *table, hw_entry *entry) {
    hw_list_remove(&entry->link);
    if (entry->prefetched)
        table->prefetched_bytes -= entry->tensor->size;
    entry->prefetched = false;
}

void hw_table_set_upload(hw_table *table, hw_entry *entry, struct hw_upload *upload) {
    hw_list_remove(&entry->link);
    entry->upload = upload;
    if (!upload)
        hw_list_append(&table->absent, &entry->link);
}

void hw_table_insert(hw_table *table, hw_entry *entry, hw_tensor *tensor) {
    entry->tensor = tensor;
    table->count++;
    table->bytes += tensor->size;
}

void hw_table_mark_used(hw_table *table, hw_entry *entry) {
    remove_from_list(table, entry);
    hw_list_append(&table->used, &entry->link);
    /* Using a weight twice in a row says nothing about when it will next be needed. */
    if (entry->used == 0 || entry->used != table->clock) {
        table->clock++;
        entry->period = entry->used ? table->clock - entry->used : INT64_MAX;
    }
    entry->used = entry->touched = table->clock;
}

void hw_table_mark_prefetched(hw_table *table, hw_entry *entry) {
    remove_from_list(table, entry);
    hw_list_append(&table->prefetched, &entry->link);
    entry->prefetched = true;
    entry->touched = table->clock;
    table->prefetched_bytes += entry->tensor->size;
}

static hw_entry *oldest_if_before(const hw_link *list, int64_t time) {
    hw_entry *oldest = (hw_entry *)list->next;
    return !hw_list_empty(list) && oldest->touched < time ? oldest : NULL;
}

hw_entry *hw_table_stale(const hw_table *table, int64_t since) {
    hw_entry *stale = oldest_if_before(&table->used, since);
    return stale ? stale : oldest_if_before(&table->prefetched, since);
}

/* Returns the most recently used entry. Skips entries that are used at least twice as often as the
 * new key, such as a weight that several layers share. */
static hw_entry *entry_needed_last(const hw_table *table, int64_t since) {
    int64_t period = since ? table->clock + 1 - since : INT64_MAX;
    const hw_link *head = &table->used;
    hw_link *link = head->previous;
    for (int seen = 0; link != head && seen < FREQUENT_WINDOW; link = link->previous, seen++)
        if (((hw_entry *)link)->period > period / 2)
            return (hw_entry *)link;
    return (hw_entry *)head->previous;
}

hw_entry *hw_table_victim(const hw_table *table, int64_t since, bool spare_prefetched) {
    hw_entry *stale = hw_table_stale(table, since);
    if (stale)
        return stale;
    if (!hw_list_empty(&table->used))
        return entry_needed_last(table, since);
    if (spare_prefetched || hw_list_empty(&table->prefetched))
        return NULL;
    return (hw_entry *)table->prefetched.previous;
}

hw_tensor *hw_table_evict(hw_table *table, hw_entry *entry) {
    remove_from_list(table, entry);
    hw_list_append(&table->absent, &entry->link);
    hw_tensor *tensor = entry->tensor;
    entry->tensor = NULL;
    table->count--;
    table->bytes -= tensor->size;
    return tensor;
}
