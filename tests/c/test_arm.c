/* Tests the decoding of Arm's HWCAP bits and MIDR. On arm64 Linux, the bits are also compared with
 * the kernel's header. */
#include <string.h>

#include "check.h"
#include "decode/arm.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
_Static_assert(HWCAP_ASIMD == 1 << 1 && HWCAP_ASIMDDP == 1 << 20 && HWCAP_SVE == 1 << 22, "word 1");
_Static_assert(HWCAP2_SVE2 == 1 << 1 && HWCAP2_I8MM == 1 << 13 && HWCAP2_BF16 == 1 << 14, "word 2");
#endif

static bool names(uint64_t first, uint64_t second, const char *expected) {
    hw_features features;
    hw_arm_features((uint64_t[]){first, second}, &features);
    return hw_text_equals(hw_text_trim((hw_text){features.names, features.size}), expected);
}

static bool identifies(uint64_t midr, const char *vendor, const char *name) {
    hw_cpu cpu;
    hw_cpu_init(&cpu);
    hw_arm_identity(&cpu, hw_arm_design_of_midr(midr));
    return strcmp(cpu.vendor, vendor) == 0 && strcmp(cpu.name, name) == 0;
}

int main(void) {
    CHECK(names(1 << 1 | 1 << 20 | 1 << 22, 0, "asimd asimddp sve"));
    CHECK(names(0, 1 << 1 | 1 << 13 | 1 << 14, "sve2 i8mm bf16"));
    CHECK(names(UINT64_C(1) << 63, 0, ""));
    CHECK(identifies(0x411fd401, "ARM", "Neoverse-V1"));
    CHECK(identifies(0x410fd4f0, "ARM", "Neoverse-V2"));
    CHECK(identifies(0x410ffff0, "ARM", "ARM part 0xfff"));
    CHECK(identifies(0, "", ""));
    return check_result();
}
