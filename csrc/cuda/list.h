/* An intrusive, circular, doubly linked list. The head is a link that belongs to no item. */
#ifndef HW_CUDA_LIST_H
#define HW_CUDA_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct hw_link {
    struct hw_link *previous, *next;
} hw_link;

static inline void hw_list_init(hw_link *head) {
    head->previous = head->next = head;
}

static inline bool hw_list_empty(const hw_link *head) {
    return head->next == head;
}

static inline void hw_list_insert_after(hw_link *place, hw_link *link) {
    link->previous = place;
    link->next = place->next;
    place->next->previous = link;
    place->next = link;
}

static inline void hw_list_append(hw_link *head, hw_link *link) {
    hw_list_insert_after(head->previous, link);
}

/* It is safe to call this on a link that was only initialised, or was already removed. */
static inline void hw_list_remove(hw_link *link) {
    link->previous->next = link->next;
    link->next->previous = link->previous;
    hw_list_init(link);
}

#endif
