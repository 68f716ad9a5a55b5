#include "probe/multiply_loop.h"

#if defined(HW_X86_64) && !defined(HW_WITHOUT_AVX512_BF16)
#include <immintrin.h>

HW_MULTIPLY_KERNEL(hw_multiply_avx512_bf16, HW_TARGET("avx512f,avx512bf16"), __m512bh, __m512, 6,
                   _mm512_dpbf16_ps);
#else
const hw_multiply_kernel hw_multiply_avx512_bf16 = {0};
#endif
