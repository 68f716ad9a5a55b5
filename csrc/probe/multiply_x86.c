/* The x86 kernels that every supported compiler can build. Each newer instruction set has a file of
 * its own, which setup.py leaves out if the compiler or the assembler is too old for it. */
#include "probe/multiply_loop.h"

#ifdef HW_X86_64
#include "probe/x86_sums.h"

#define SSE2(sum, a, b) _mm_add_ps(sum, _mm_mul_ps(a, b))
HW_MULTIPLY_KERNEL(hw_multiply_sse2, , __m128, __m128, 2, SSE2);

#define AVX(sum, a, b) _mm256_add_ps(sum, _mm256_mul_ps(a, b))
HW_MULTIPLY_KERNEL(hw_multiply_avx, HW_TARGET("avx"), __m256, __m256, 2, AVX);

#define AVX2_FMA(sum, a, b) _mm256_fmadd_ps(a, b, sum)
HW_MULTIPLY_KERNEL(hw_multiply_avx2_fma, HW_TARGET("fma"), __m256, __m256, 3, AVX2_FMA);

#define AVX512_FMA(sum, a, b) _mm512_fmadd_ps(a, b, sum)
HW_MULTIPLY_KERNEL(hw_multiply_avx512_fma, HW_TARGET("avx512f"), __m512, __m512, 6, AVX512_FMA);

/* Without VNNI, an int8 dot product takes three instructions: one multiplies bytes and adds them in
 * pairs, one widens and adds those pairs, and one adds to the sum. */
#define DOT_256(sum, a, b)                                                                         \
    _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)))
#define AVX2_INT8(sum, a, b) HW_UPDATE_8(DOT_256, sum, a, b)
HW_MULTIPLY_KERNEL(hw_multiply_avx2_int8, HW_TARGET("avx2"), __m256i, hw_int32x8, 2, AVX2_INT8);

#define DOT_512(sum, a, b)                                                                         \
    _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)))
#define AVX512_INT8(sum, a, b) HW_UPDATE_16(DOT_512, sum, a, b)
HW_MULTIPLY_KERNEL(hw_multiply_avx512_int8, HW_TARGET("avx512bw"), __m512i, hw_int32x16, 3,
                   AVX512_INT8);
#endif
