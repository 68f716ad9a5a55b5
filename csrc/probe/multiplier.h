/* Multiply-add kernels, one for each instruction set and number format. */
#ifndef HW_PROBE_MULTIPLIER_H
#define HW_PROBE_MULTIPLIER_H

#include <stdbool.h>
#include <stddef.h>

#include "decode/features.h"

/* Products of int8 are summed in int32, and the others in float32. */
typedef enum { HW_FLOAT32, HW_BFLOAT16, HW_INT8 } hw_number_format;

/* Which elements of two registers are multiplied to give each 32-bit lane of their sum. */
typedef enum {
    HW_SAME_LANE, /* the elements in that lane of both registers */
    HW_HALVES,    /* Arm's MMLA: lane 2i + j takes half i of one and half j of the other */
    HW_TILES      /* AMX: lane (i, j) takes row i of one 16 x 16 tile and column j of the other */
} hw_pairing;

/* The inner loop of a matrix product. Each step multiplies every register of `left` by every
 * register of `right`, and adds each pair's product to a sum of its own. The sums start at zero,
 * and are stored in `sums`, with those of the first left register first. `steps` is at least 1, all
 * pointers are aligned to 64 bytes, and the elements of `left` are not negative. */
typedef void hw_multiply_function(const void *left, const void *right, size_t steps, void *sums);

typedef struct {
    hw_multiply_function *multiply; /* NULL if the compiler could not build the kernel */
    hw_pairing pairing;
    size_t register_bytes, left_registers, right_registers;
} hw_multiply_kernel;

/* A set of instructions that multiplies one format. */
typedef struct {
    const char *name;
    hw_number_format format;
    const char *feature;              /* the CPU feature that it needs, or NULL for none */
    const hw_multiply_kernel *kernel; /* NULL if there is none for these instructions */
    bool (*enable)(void);             /* asks the OS for the instructions; optional */
} hw_multiplier;

#define HW_MAX_MULTIPLIERS 8

typedef struct {
    const hw_multiplier *usable[HW_MAX_MULTIPLIERS]; /* the one that is usually fastest first */
    size_t count;
    /* Instructions that the CPU has and that may be faster than all the usable ones, or NULL. */
    const char *unmeasured;
} hw_multipliers;

/* Lists what a CPU with `features` has for `format`. There is always a usable one for float32. */
hw_multipliers hw_multipliers_for(const hw_features *features, hw_number_format format);

extern const hw_multiply_kernel hw_multiply_portable, hw_multiply_sse2, hw_multiply_avx,
    hw_multiply_avx2_fma, hw_multiply_avx512_fma, hw_multiply_avx2_int8, hw_multiply_avx512_int8,
    hw_multiply_avx_vnni, hw_multiply_avx512_vnni, hw_multiply_avx512_bf16, hw_multiply_amx_bf16,
    hw_multiply_amx_int8, hw_multiply_fmla, hw_multiply_sdot, hw_multiply_smmla, hw_multiply_bfmmla;

/* Whether SVE's vectors may be wider than NEON's. Call it only on a CPU that has SVE. */
bool hw_sve_may_be_wider(void);

#endif
