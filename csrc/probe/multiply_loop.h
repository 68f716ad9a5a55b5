/* The loop that the multiply-add kernels share. See hw_multiply_function.
 *
 * A core reaches its peak only with as many independent sums as its pipelines times the latency of
 * the instruction. That is up to 10 for x86's 256-bit vectors (Haswell, Zen 2), 16 for AVX-512 and
 * 24 for NEON (Cortex-X925). The loop keeps four sums for each right register: 12 in a CPU's 16
 * registers, or 24 in 32. A kernel that adds in a separate instruction needs a register for the
 * product, and has 8 sums, which is enough because an addition has a shorter latency.
 *
 * Every sum is a variable of its own, because not every compiler keeps an array in registers. */
#ifndef HW_PROBE_MULTIPLY_LOOP_H
#define HW_PROBE_MULTIPLY_LOOP_H

#include "probe/kernel.h"
#include "probe/multiplier.h"

/* clang-format off */
#define HW_EACH_OF_2(DO, a, b) DO(0, a, b) DO(1, a, b)
#define HW_EACH_OF_3(DO, a, b) HW_EACH_OF_2(DO, a, b) DO(2, a, b)
#define HW_EACH_OF_6(DO, a, b) HW_EACH_OF_3(DO, a, b) DO(3, a, b) DO(4, a, b) DO(5, a, b)

#define HW_DECLARE_COLUMN(j, from, start)                                                          \
    const operand right##j = ((const operand *)(from))[j];                                         \
    total sum0##j = (start), sum1##j = (start), sum2##j = (start), sum3##j = (start);
#define HW_ADD_PRODUCT(j, i, multiply_add) sum##i##j = multiply_add(sum##i##j, left##i, right##j);
#define HW_MULTIPLY_ROW(i, columns, multiply_add)                                                  \
    const operand left##i = rows[i];                                                               \
    HW_EACH_OF_##columns(HW_ADD_PRODUCT, i, multiply_add)
#define HW_STORE_COLUMN(j, to, columns)                                                            \
    ((total *)(to))[j] = sum0##j;                                                                  \
    ((total *)(to))[(columns) + (j)] = sum1##j;                                                    \
    ((total *)(to))[2 * (columns) + (j)] = sum2##j;                                                \
    ((total *)(to))[3 * (columns) + (j)] = sum3##j;

/* Defines the kernel `name`, which has 4 left registers and `columns` (2, 3 or 6) right ones.
 * `multiply_add(sum, left, right)` gives the new sum.
 *
 * Each step reloads `left` from a volatile copy. Otherwise the compiler could compute each product
 * only once. */
#define HW_MULTIPLY_KERNEL(name, attributes, operand_type, sum_type, columns, multiply_add)        \
    attributes static void name##_loop(const void *left, const void *right, size_t steps,          \
                                       void *sums) {                                               \
        typedef operand_type operand;                                                              \
        typedef sum_type total;                                                                    \
        const total zero = {0};                                                                    \
        const operand *volatile reloaded = left;                                                   \
        HW_EACH_OF_##columns(HW_DECLARE_COLUMN, right, zero)                                       \
        do {                                                                                       \
            const operand *rows = reloaded;                                                        \
            HW_MULTIPLY_ROW(0, columns, multiply_add)                                              \
            HW_MULTIPLY_ROW(1, columns, multiply_add)                                              \
            HW_MULTIPLY_ROW(2, columns, multiply_add)                                              \
            HW_MULTIPLY_ROW(3, columns, multiply_add)                                              \
        } while (--steps > 0);                                                                     \
        HW_EACH_OF_##columns(HW_STORE_COLUMN, sums, columns)                                       \
    }                                                                                              \
    const hw_multiply_kernel name = {name##_loop, HW_SAME_LANE, sizeof(operand_type), 4, columns}
/* clang-format on */

#endif
