#include "probe/kernel.h"

#ifdef HW_ARM64
#include <arm_neon.h>

/* Adding in pairs first shortens the dependency chains. A vector add takes two cycles on Arm. */
static inline uint64x2_t add_64_bytes(uint64x2_t sum, const uint64_t *words) {
    uint64x2_t low = vaddq_u64(vld1q_u64(words), vld1q_u64(words + 2));
    uint64x2_t high = vaddq_u64(vld1q_u64(words + 4), vld1q_u64(words + 6));
    return vaddq_u64(sum, vaddq_u64(low, high));
}

uint64_t hw_read_neon(const char *data, size_t size, size_t stride, size_t passes) {
    const char *volatile reloaded = data;
    uint64x2_t a = vdupq_n_u64(0), b = a, c = a, d = a;
    while (passes-- > 0) {
        const char *start = reloaded;
        for (size_t first = 0; first < stride; first += HW_READ_BLOCK) {
            for (size_t at = first; at < size; at += stride) {
                const uint64_t *block = (const uint64_t *)(start + at);
                a = add_64_bytes(a, block);
                b = add_64_bytes(b, block + 8);
                c = add_64_bytes(c, block + 16);
                d = add_64_bytes(d, block + 24);
            }
        }
    }
    return vaddvq_u64(vaddq_u64(vaddq_u64(a, b), vaddq_u64(c, d)));
}
#endif
