/* The arm64 kernels. Each has 24 sums, 6 right registers and 2 registers for the 4 left ones. */
#include "probe/multiply_loop.h"

#if defined(HW_ARM64) && (defined(__GNUC__) || defined(__clang__))
/* Compilers differ in whether and how a single function may use an extension of NEON, and older
 * assemblers do not know the instructions' names. So the loop is in assembly, with the instruction
 * given by its encoding. The sums are in v0 to v23, and the right registers in v24 to v29. */
/* clang-format off */
#define MULTIPLY_ADD(encoding, sum, left, right)                                                   \
    ".inst " #encoding " + (" #right " << 16) + (" #left " << 5) + " #sum "\n"
#define ROW(encoding, first_sum, left)                                                             \
    MULTIPLY_ADD(encoding, first_sum + 0, left, 24) MULTIPLY_ADD(encoding, first_sum + 1, left, 25)\
    MULTIPLY_ADD(encoding, first_sum + 2, left, 26) MULTIPLY_ADD(encoding, first_sum + 3, left, 27)\
    MULTIPLY_ADD(encoding, first_sum + 4, left, 28) MULTIPLY_ADD(encoding, first_sum + 5, left, 29)
#define EACH_FOUR_SUMS(DO)                                                                         \
    DO(0, 1, 2, 3) DO(4, 5, 6, 7) DO(8, 9, 10, 11) DO(12, 13, 14, 15) DO(16, 17, 18, 19)           \
    DO(20, 21, 22, 23)
#define ZERO(a, b, c, d)                                                                           \
    "movi v" #a ".4s, #0\n movi v" #b ".4s, #0\n movi v" #c ".4s, #0\n movi v" #d ".4s, #0\n"
#define STORE(a, b, c, d)                                                                          \
    "stp q" #a ", q" #b ", [%[sums]], #32\n stp q" #c ", q" #d ", [%[sums]], #32\n"
#define NAMES(a, b, c, d) "v" #a, "v" #b, "v" #c, "v" #d,

/* Each left register is loaded a row ahead of its use, for the cores that execute in order. */
#define NEON_KERNEL(name, encoding, pairing)                                                       \
    static void name##_loop(const void *left, const void *right, size_t steps, void *sums) {       \
        __asm__ volatile(                                                                          \
            EACH_FOUR_SUMS(ZERO)                                                                   \
            "ldp q24, q25, [%[right]]\n"                                                           \
            "ldp q26, q27, [%[right], #32]\n"                                                      \
            "ldp q28, q29, [%[right], #64]\n"                                                      \
            "ldr q30, [%[left]]\n"                                                                 \
            "1:\n"                                                                                 \
            "ldr q31, [%[left], #16]\n" ROW(encoding, 0, 30)                                       \
            "ldr q30, [%[left], #32]\n" ROW(encoding, 6, 31)                                       \
            "ldr q31, [%[left], #48]\n" ROW(encoding, 12, 30)                                      \
            "ldr q30, [%[left]]\n" ROW(encoding, 18, 31)                                           \
            "subs %[steps], %[steps], #1\n"                                                        \
            "b.ne 1b\n"                                                                            \
            EACH_FOUR_SUMS(STORE)                                                                  \
            : [steps] "+&r"(steps), [sums] "+&r"(sums)                                             \
            : [left] "r"(left), [right] "r"(right)                                                 \
            : EACH_FOUR_SUMS(NAMES) NAMES(24, 25, 26, 27) NAMES(28, 29, 30, 31) "cc", "memory");   \
    }                                                                                              \
    const hw_multiply_kernel name = {name##_loop, pairing, 16, 4, 6}
/* clang-format on */

NEON_KERNEL(hw_multiply_fmla, 0x4e20cc00, HW_SAME_LANE); /* fmla v0.4s, v0.4s, v0.4s */
NEON_KERNEL(hw_multiply_sdot, 0x4e809400, HW_SAME_LANE); /* sdot v0.4s, v0.16b, v0.16b */
NEON_KERNEL(hw_multiply_smmla, 0x4e80a400, HW_HALVES);   /* smmla v0.4s, v0.16b, v0.16b */
NEON_KERNEL(hw_multiply_bfmmla, 0x6e40ec00, HW_HALVES);  /* bfmmla v0.4s, v0.8h, v0.8h */

bool hw_sve_may_be_wider(void) {
    size_t bytes;
    __asm__ volatile(".inst 0x04bf5020\n" /* rdvl x0, #1 */
                     "mov %0, x0"
                     : "=r"(bytes)
                     :
                     : "x0");
    return bytes > 16;
}

#elif defined(HW_ARM64)
/* MSVC has no inline assembly. */
#include <arm_neon.h>

HW_MULTIPLY_KERNEL(hw_multiply_fmla, , float32x4_t, float32x4_t, 6, vfmaq_f32);
const hw_multiply_kernel hw_multiply_sdot = {0}, hw_multiply_smmla = {0}, hw_multiply_bfmmla = {0};

bool hw_sve_may_be_wider(void) {
    return true;
}
#endif
