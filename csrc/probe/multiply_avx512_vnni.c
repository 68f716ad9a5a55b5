#include "probe/multiply_loop.h"

#if defined(HW_X86_64) && !defined(HW_WITHOUT_AVX512_VNNI)
#include "probe/x86_sums.h"

#define VNNI(sum, a, b) HW_UPDATE_16(_mm512_dpbusd_epi32, sum, a, b)
HW_MULTIPLY_KERNEL(hw_multiply_avx512_vnni, HW_TARGET("avx512f,avx512vnni"), __m512i, hw_int32x16,
                   6, VNNI);
#else
const hw_multiply_kernel hw_multiply_avx512_vnni = {0};
#endif
