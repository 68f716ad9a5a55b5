#include "probe/multiplier.h"

#include <string.h>

#include "base/status.h"
#include "os/amx.h"
#include "os/platform.h"

/* Within each format, the instructions that are usually fastest come first. */
static const hw_multiplier multipliers[] = {
#if defined(HW_X86_64)
    {"AVX-512 FMA", HW_FLOAT32, "avx512f", &hw_multiply_avx512_fma, NULL},
    {"AVX2 FMA", HW_FLOAT32, "fma", &hw_multiply_avx2_fma, NULL},
    {"FMA4", HW_FLOAT32, "fma4", NULL, NULL},
    {"AVX", HW_FLOAT32, "avx", &hw_multiply_avx, NULL},
    {"SSE2", HW_FLOAT32, NULL, &hw_multiply_sse2, NULL},

    {"AMX", HW_BFLOAT16, "amx_bf16", &hw_multiply_amx_bf16, hw_os_enable_amx},
    {"AVX-512 BF16", HW_BFLOAT16, "avx512_bf16", &hw_multiply_avx512_bf16, NULL},

    {"AMX", HW_INT8, "amx_int8", &hw_multiply_amx_int8, hw_os_enable_amx},
    {"AVX-512 VNNI", HW_INT8, "avx512_vnni", &hw_multiply_avx512_vnni, NULL},
    {"AVX-VNNI", HW_INT8, "avx_vnni", &hw_multiply_avx_vnni, NULL},
    {"AVX-512 BW", HW_INT8, "avx512bw", &hw_multiply_avx512_int8, NULL},
    {"AVX2", HW_INT8, "avx2", &hw_multiply_avx2_int8, NULL},
#elif defined(HW_ARM64)
    {"SME", HW_FLOAT32, "sme", NULL, NULL},
    {"Apple's matrix unit", HW_FLOAT32, "asimd", NULL, NULL},
    {"SVE", HW_FLOAT32, "sve", NULL, NULL},
    {"NEON FMLA", HW_FLOAT32, NULL, &hw_multiply_fmla, NULL},

    {"SME", HW_BFLOAT16, "sme", NULL, NULL},
    {"Apple's matrix unit", HW_BFLOAT16, "bf16", NULL, NULL},
    {"SVE", HW_BFLOAT16, "svebf16", NULL, NULL},
    {"NEON BFMMLA", HW_BFLOAT16, "bf16", &hw_multiply_bfmmla, NULL},

    {"SME", HW_INT8, "sme", NULL, NULL},
    {"Apple's matrix unit", HW_INT8, "asimddp", NULL, NULL},
    {"SVE", HW_INT8, "sve", NULL, NULL},
    {"NEON I8MM", HW_INT8, "i8mm", &hw_multiply_smmla, NULL},
    {"NEON SDOT", HW_INT8, "asimddp", &hw_multiply_sdot, NULL},
#else
    {"vector instructions", HW_FLOAT32, NULL, NULL, NULL},
    {"portable C", HW_FLOAT32, NULL, &hw_multiply_portable, NULL},
#endif
};

static bool applies(const hw_multiplier *multiplier, const hw_features *features) {
    if (multiplier->feature && !hw_features_has(features, multiplier->feature))
        return false;
#ifdef HW_ARM64
    /* No feature announces this unit, which programs reach through macOS's Accelerate. */
    if (strcmp(multiplier->name, "Apple's matrix unit") == 0)
        return HW_OS == HW_MACOS;
    /* At NEON's width, SVE runs on the same pipelines at the same rate. */
    if (strcmp(multiplier->name, "SVE") == 0)
        return hw_sve_may_be_wider();
#endif
    return true;
}

static bool can_run(const hw_multiplier *multiplier) {
    return multiplier->kernel && multiplier->kernel->multiply &&
           (!multiplier->enable || multiplier->enable());
}

hw_multipliers hw_multipliers_for(const hw_features *features, hw_number_format format) {
    hw_multipliers found = {0};
    for (size_t i = 0; i < HW_COUNT(multipliers) && found.count < HW_MAX_MULTIPLIERS; i++) {
        const hw_multiplier *each = &multipliers[i];
        if (each->format != format || !applies(each, features))
            continue;
        if (can_run(each))
            found.usable[found.count++] = each;
        else if (found.count == 0 && !found.unmeasured)
            found.unmeasured = each->name;
    }
    return found;
}
