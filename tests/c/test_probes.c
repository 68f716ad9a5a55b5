/* Tests the probes' results, errors, timeouts and interrupts. It also runs under emulators, so it
 * does not check speeds. */
#include <stdlib.h>

#include "check.h"
#include "detect/features.h"
#include "probe/probe.h"

#define SECOND_NS INT64_C(1000000000)
#define ENDLESS INT64_C(1000000000000)

static const int unpinned[] = {-1, -1, -1};

static hw_probe_plan plan_for(int threads, int64_t samples) {
    return (hw_probe_plan){
        .cpus = unpinned, .threads = threads, .samples = samples, .timeout_ns = 100 * SECOND_NS};
}

static bool plausible(const hw_samples *samples, int count) {
    bool right = samples->kept_count == count && samples->least >= 0 && samples->most > 0;
    for (int i = 0; i < samples->kept_count; i++)
        right = right && samples->least <= samples->kept[i] && samples->kept[i] <= samples->most;
    return right && samples->most < 1e9 && !samples->pinned;
}

static uint64_t read_all_but_one_block(const char *data, size_t size, size_t stride,
                                       size_t passes) {
    return hw_read_portable(data, size - HW_READ_BLOCK, stride, passes);
}

static void check_bandwidth(const hw_kernel *kernel) {
    hw_samples samples;
    int streams = 0;
    /* One size is smaller than a slice. The other is several slices and a remainder. */
    const size_t sizes[] = {16000, ((size_t)9 << 20) + 1000};
    for (int threads = 1; threads <= 2; threads++) {
        for (size_t i = 0; i < HW_COUNT(sizes); i++) {
            hw_probe_plan plan = plan_for(threads, 2);
            CHECK(hw_probe_bandwidth(&plan, kernel, sizes[i], &samples, &streams) == HW_OK);
            CHECK(plausible(&samples, 2) && streams >= 1);
        }
    }
    hw_probe_plan plan = plan_for(3, 1);
    const hw_kernel lazy = {"lazy", NULL, read_all_but_one_block};
    CHECK(hw_probe_bandwidth(&plan, &lazy, 16000, &samples, &streams) == HW_FAILED);
    CHECK(hw_probe_bandwidth(&plan, kernel, 3 * HW_READ_BLOCK - 1, &samples, &streams) ==
          HW_INVALID);
    plan = plan_for(0, 1);
    CHECK(hw_probe_bandwidth(&plan, kernel, 16000, &samples, &streams) == HW_INVALID);
    plan = plan_for(1, 0);
    CHECK(hw_probe_bandwidth(&plan, kernel, 16000, &samples, &streams) == HW_INVALID);
    plan = plan_for(1, 1);
    CHECK(hw_probe_bandwidth(&plan, kernel, SIZE_MAX, &samples, &streams) == HW_NO_MEMORY);
}

static bool is_one_cycle(uint64_t lines) {
    uint64_t at = 0;
    for (uint64_t step = 1; step <= lines; step++) {
        at = hw_chase_next(at, lines);
        if (at >= lines || (at == 0) != (step == lines))
            return false;
    }
    return true;
}

/* Counts the steps that an adjacent-line or constant-stride prefetcher would predict. */
static int guessable_steps(uint64_t lines) {
    int guessed = 0;
    for (uint64_t step = 0, at = 0, stride = 0; step < lines; step++) {
        uint64_t next = hw_chase_next(at, lines);
        guessed += next - at == stride || next - at + 2 <= 4;
        stride = next - at;
        at = next;
    }
    return guessed;
}

static void check_latency(void) {
    bool cycles = is_one_cycle(65536) && is_one_cycle(65537) && is_one_cycle(100003);
    for (uint64_t lines = 1; lines <= 300; lines++)
        cycles = cycles && is_one_cycle(lines);
    CHECK(cycles);
    CHECK(guessable_steps(4096) < 41 && guessable_steps(100003) < 100);

    hw_samples samples;
    hw_probe_plan plan = plan_for(1, HW_KEPT_SAMPLES + 3);
    CHECK(hw_probe_latency(&plan, 100000, 64, &samples) == HW_OK);
    CHECK(plausible(&samples, HW_KEPT_SAMPLES));
    CHECK(hw_probe_latency(&plan, 100000, 48, &samples) == HW_INVALID);
    CHECK(hw_probe_latency(&plan, 100000, 0, &samples) == HW_INVALID);
    CHECK(hw_probe_latency(&plan, 63, 64, &samples) == HW_INVALID);
    CHECK(hw_probe_latency(&plan, SIZE_MAX, 64, &samples) == HW_NO_MEMORY);
}

static void check_ping_pong(bool spin) {
    hw_samples samples;
    hw_probe_plan plan = plan_for(2, 3);
    CHECK(hw_probe_ping_pong(&plan, spin, 11, &samples) == HW_OK && plausible(&samples, 3));
    plan.samples = 1;
    plan.sample_ns = 1000;
    CHECK(hw_probe_ping_pong(&plan, spin, ENDLESS, &samples) == HW_OK && plausible(&samples, 1));
    CHECK(hw_probe_ping_pong(&plan, spin, 0, &samples) == HW_INVALID);
    plan = plan_for(3, 1);
    CHECK(hw_probe_ping_pong(&plan, spin, 1, &samples) == HW_INVALID);
}

static bool interrupt_on_second_call(void *asked) {
    return ++*(int *)asked % 2 == 0;
}

static void check_endless_probes_end(hw_probe_plan plan, const hw_kernel *kernel,
                                     hw_status expected) {
    hw_samples samples;
    int streams;
    CHECK(hw_probe_bandwidth(&plan, kernel, 16000, &samples, &streams) == expected);
    CHECK(hw_probe_ping_pong(&plan, true, ENDLESS, &samples) == expected);
    CHECK(hw_probe_ping_pong(&plan, false, ENDLESS, &samples) == expected);
    const hw_multiplier portable = {"portable C", HW_FLOAT32, NULL, &hw_multiply_portable, NULL};
    const hw_multiplier *only = &portable;
    size_t chosen;
    CHECK(hw_probe_compute(&plan, &only, 1, &samples, &chosen) == expected);
    plan.threads = 1;
    CHECK(hw_probe_latency(&plan, 16000, 64, &samples) == expected);
}

int main(void) {
    hw_features features = hw_detect_live_features();
    const hw_kernel *widest = hw_kernel_at(&features, 0);
    check_bandwidth(widest);
    check_latency();
    check_ping_pong(false);
    check_ping_pong(true);

    hw_probe_plan plan = plan_for(2, ENDLESS);
    plan.timeout_ns = 1;
    check_endless_probes_end(plan, widest, HW_TIMED_OUT);

    int asked = 0;
    plan = plan_for(2, ENDLESS);
    plan.interrupted = interrupt_on_second_call;
    plan.context = &asked;
    check_endless_probes_end(plan, widest, HW_INTERRUPTED);
    /* After the callback reports a Python exception, a probe must not call it again. */
    CHECK(asked == 10);
    return check_result();
}
