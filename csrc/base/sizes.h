/* Arithmetic on sizes in bytes. */
#ifndef HW_BASE_SIZES_H
#define HW_BASE_SIZES_H

#include <stddef.h>

#define HW_KIB ((size_t)1 << 10)
#define HW_MIB ((size_t)1 << 20)

static inline size_t hw_smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t hw_larger(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t hw_round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

#endif
