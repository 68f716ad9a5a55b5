/* Sets of small numbers: CPUs, NUMA nodes, numbered sysfs entries. Zeroed means empty. */
#ifndef HW_BASE_IDSET_H
#define HW_BASE_IDSET_H

#include "base/text.h"

/* Twice the largest number of CPUs that Linux supports. */
#define HW_MAX_IDS 16384

typedef struct {
    uint64_t words[HW_MAX_IDS / 64];
} hw_idset;

/* Numbers out of range are never members. */
void hw_idset_add(hw_idset *set, int64_t id);
bool hw_idset_has(const hw_idset *set, int64_t id);
int hw_idset_count(const hw_idset *set);
/* Returns the smallest member that is at least `start`, or -1. */
int hw_idset_next(const hw_idset *set, int start);
void hw_idset_unite(hw_idset *set, const hw_idset *other);
void hw_idset_intersect(hw_idset *set, const hw_idset *other);

/* These parse "0-3,8" and "ff,00000001". Empty or malformed text gives false and an empty set. */
bool hw_idset_parse_list(hw_text text, hw_idset *set);
bool hw_idset_parse_mask(hw_text text, hw_idset *set);

/* NOLINTBEGIN(bugprone-macro-parentheses): `id` is declared. */
#define HW_FOR_EACH_ID(id, set)                                                                    \
    for (int id = hw_idset_next(set, 0); (id) >= 0; (id) = hw_idset_next(set, (id) + 1))
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
