/* Vectors of int32 sums for the x86 kernels.
 *
 * GCC's __m256i and __m512i have 64-bit lanes. Given sums of those types, it keeps a second copy of
 * each with 32-bit lanes, runs out of registers and spills to the stack. */
#ifndef HW_PROBE_X86_SUMS_H
#define HW_PROBE_X86_SUMS_H

#include <immintrin.h>

#if defined(__GNUC__) || defined(__clang__)
typedef int hw_int32x8 __attribute__((vector_size(32), may_alias));
typedef int hw_int32x16 __attribute__((vector_size(64), may_alias));
#define HW_AS(type, vector) ((type)(vector))
#else
typedef __m256i hw_int32x8;
typedef __m512i hw_int32x16;
#define HW_AS(type, vector) (vector)
#endif

/* Each calls an intrinsic that takes a sum and two more arguments, and gives the new sum. */
#define HW_UPDATE_8(intrinsic, sum, a, b) HW_AS(hw_int32x8, intrinsic(HW_AS(__m256i, sum), a, b))
#define HW_UPDATE_16(intrinsic, sum, a, b) HW_AS(hw_int32x16, intrinsic(HW_AS(__m512i, sum), a, b))

#endif
