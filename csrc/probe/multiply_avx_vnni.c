#include "probe/multiply_loop.h"

#if defined(HW_X86_64) && !defined(HW_WITHOUT_AVX_VNNI)
#include "probe/x86_sums.h"

#define VNNI(sum, a, b) HW_UPDATE_8(_mm256_dpbusd_avx_epi32, sum, a, b)
HW_MULTIPLY_KERNEL(hw_multiply_avx_vnni, HW_TARGET("avx2,avxvnni"), __m256i, hw_int32x8, 3, VNNI);
#else
const hw_multiply_kernel hw_multiply_avx_vnni = {0};
#endif
