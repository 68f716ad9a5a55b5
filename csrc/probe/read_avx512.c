#include "probe/kernel.h"

#ifdef HW_X86_64
#include <immintrin.h>

HW_TARGET("avx512f")
uint64_t hw_read_avx512(const char *data, size_t size, size_t stride, size_t passes) {
    const char *volatile reloaded = data;
    __m512i a = _mm512_setzero_si512(), b = a, c = a, d = a;
    while (passes-- > 0) {
        /* The loop advances one address. Base + index addressing would not reach two loads per
         * cycle. */
        uintptr_t start = (uintptr_t)reloaded, end = start + size;
        for (size_t first = 0; first < stride; first += HW_READ_BLOCK) {
            for (uintptr_t at = start + first; at < end; at += stride) {
                const __m512i *block = (const __m512i *)at;
                a = _mm512_add_epi64(a, block[0]);
                b = _mm512_add_epi64(b, block[1]);
                c = _mm512_add_epi64(c, block[2]);
                d = _mm512_add_epi64(d, block[3]);
            }
        }
    }
    a = _mm512_add_epi64(_mm512_add_epi64(a, b), _mm512_add_epi64(c, d));
    uint64_t lanes[8];
    _mm512_storeu_si512(lanes, a);
    return lanes[0] + lanes[1] + lanes[2] + lanes[3] + lanes[4] + lanes[5] + lanes[6] + lanes[7];
}
#endif
