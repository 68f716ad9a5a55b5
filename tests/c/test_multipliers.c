/* Checks the results of every multiply-add kernel that this CPU supports, and that wrong results
 * are caught. It also runs under emulators, so it does not check speeds.
 *
 * The optional argument names the instructions that must come first for int8 on this CPU. */
#include <string.h>

#include "check.h"
#include "detect/features.h"
#include "multiplier_checks.h"
#include "os/platform.h"
#include "probe/probe.h"

static const int unpinned[] = {-1, -1};

static hw_status probe(const hw_multiplier *const *candidates, size_t count, size_t *chosen) {
    hw_probe_plan plan = {.cpus = unpinned, .threads = 2, .samples = 2, .timeout_ns = INT64_MAX};
    hw_samples samples;
    hw_status status = hw_probe_compute(&plan, candidates, count, &samples, chosen);
    CHECK(status != HW_OK || (samples.kept_count == 2 && samples.least > 0));
    return status;
}

static void skip_a_step(const void *left, const void *right, size_t steps, void *sums) {
    hw_multiply_portable.multiply(left, right, steps - 1, sums);
}

static void flip_one_bit(const void *left, const void *right, size_t steps, void *sums) {
    hw_multiply_portable.multiply(left, right, steps, sums);
    ((unsigned char *)sums)[11 * sizeof(float)] ^= 1;
}

static void work_only_once(const void *left, const void *right, size_t steps, void *sums) {
    static HW_THREAD_LOCAL int calls;
    if (calls++ == 0)
        hw_multiply_portable.multiply(left, right, steps, sums);
}

static void repeat_needlessly(const void *left, const void *right, size_t steps, void *sums) {
    for (int i = 0; i < 3; i++)
        hw_multiply_portable.multiply(left, right, steps, sums);
}

static hw_status probe_variant(hw_multiply_function *multiply) {
    hw_multiply_kernel kernel = hw_multiply_portable;
    kernel.multiply = multiply;
    const hw_multiplier variant = {"variant", HW_FLOAT32, NULL, &kernel, NULL}, *only = &variant;
    size_t chosen;
    return probe(&only, 1, &chosen);
}

static void check_wrong_results_are_caught(void) {
    const hw_multiplier portable = {"portable C", HW_FLOAT32, NULL, &hw_multiply_portable, NULL};
    check_kernel(&portable);
    CHECK(probe_variant(repeat_needlessly) == HW_OK);
    CHECK(probe_variant(skip_a_step) == HW_FAILED);
    CHECK(probe_variant(flip_one_bit) == HW_FAILED);
    CHECK(probe_variant(work_only_once) == HW_FAILED);
}

static const char *first_name(const hw_multipliers *found) {
    return found->unmeasured ? found->unmeasured : found->count ? found->usable[0]->name : "none";
}

static bool prefers(const char *flags, hw_number_format format, const char *name) {
    hw_features features = {0};
    hw_features_add(&features, hw_text_of(flags));
    hw_multipliers found = hw_multipliers_for(&features, format);
    return strcmp(first_name(&found), name) == 0 && (format != HW_FLOAT32 || found.count > 0);
}

static void check_choices(void) {
    CHECK(prefers("", HW_BFLOAT16, "none") && prefers("", HW_INT8, "none"));
#if defined(HW_X86_64)
    CHECK(prefers("sse2", HW_FLOAT32, "SSE2") && prefers("avx", HW_FLOAT32, "AVX"));
    CHECK(prefers("avx fma avx2", HW_FLOAT32, "AVX2 FMA"));
    CHECK(prefers("avx fma avx2", HW_INT8, "AVX2") &&
          prefers("avx2 avx_vnni", HW_INT8, "AVX-VNNI"));
    CHECK(prefers("avx2 avx512f avx512bw", HW_INT8, "AVX-512 BW"));
    CHECK(prefers("avx2 avx512f avx512bw", HW_BFLOAT16, "none"));
    /* AMX comes first whether or not the OS grants it, so nothing else passes for the peak. */
    CHECK(prefers("avx512_bf16 amx_bf16", HW_BFLOAT16, "AMX"));
    CHECK(prefers("avx512_vnni amx_int8", HW_INT8, "AMX"));
    CHECK(prefers("avx512f amx_bf16 amx_int8", HW_FLOAT32, "AVX-512 FMA"));
#elif defined(HW_ARM64)
    const char *apple = HW_OS == HW_MACOS ? "Apple's matrix unit" : NULL;
    CHECK(prefers("asimd", HW_FLOAT32, apple ? apple : "NEON FMLA"));
    CHECK(prefers("asimd asimddp", HW_INT8, apple ? apple : "NEON SDOT"));
    CHECK(prefers("asimd asimddp i8mm", HW_INT8, apple ? apple : "NEON I8MM"));
    CHECK(prefers("asimd bf16 sme", HW_BFLOAT16, "SME"));
#else
    CHECK(prefers("", HW_FLOAT32, "vector instructions"));
#endif
}

int main(int count, char **arguments) {
    hw_features live = hw_detect_live_features();
    size_t chosen;
    for (hw_number_format format = HW_FLOAT32; format <= HW_INT8; format++) {
        hw_multipliers found = hw_multipliers_for(&live, format);
        for (size_t i = 0; i < found.count; i++)
            check_kernel(found.usable[i]);
        CHECK(probe(found.usable, found.count, &chosen) == (found.count ? HW_OK : HW_INVALID));
        CHECK(found.count == 0 || chosen < found.count);
        if (format == HW_INT8 && count > 1)
            CHECK(strcmp(first_name(&found), arguments[1]) == 0);
    }
    check_wrong_results_are_caught();
    check_choices();
    return check_result();
}
