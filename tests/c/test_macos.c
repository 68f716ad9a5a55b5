/* Tests the macOS decoder on the sysctl keys that Apple documents. */
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "decode/macos.h"
#include "decode/x86.h"

static const char M1_PRO[] = "machdep.cpu.brand_string: Apple M1 Pro\n"
                             "hw.logicalcpu: 10\nhw.physicalcpu: 10\nhw.packages: 1\n"
                             "hw.cachelinesize: 128\nhw.l2cachesize: 4194304\nhw.nperflevels: 2\n"
                             "hw.perflevel0.physicalcpu: 8\nhw.perflevel0.logicalcpu: 8\n"
                             "hw.perflevel0.l1dcachesize: 131072\n"
                             "hw.perflevel0.l2cachesize: 12582912\nhw.perflevel0.cpusperl2: 4\n"
                             "hw.perflevel1.physicalcpu: 2\nhw.perflevel1.logicalcpu: 2\n"
                             "hw.perflevel1.l1dcachesize: 65536\n"
                             "hw.perflevel1.l2cachesize: 4194304\nhw.perflevel1.cpusperl2: 2\n"
                             "hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_BF16: 0\n";
/* pytorch/cpuinfo#424 gives the M5 Pro's counts. */
static const char M5_PRO[] = "hw.logicalcpu: 15\nhw.physicalcpu: 15\nhw.nperflevels: 2\n"
                             "hw.perflevel0.name: Super\nhw.perflevel0.physicalcpu: 5\n"
                             "hw.perflevel1.name: Performance\nhw.perflevel1.physicalcpu: 10\n";
static const char M5[] = "hw.logicalcpu: 10\nhw.physicalcpu: 10\nhw.nperflevels: 2\n"
                         "hw.perflevel0.name: Super\nhw.perflevel0.physicalcpu: 4\n"
                         "hw.perflevel1.name: Efficiency\nhw.perflevel1.physicalcpu: 6\n";
static const char XEON_W[] = "hw.logicalcpu: 16\nhw.physicalcpu: 8\nhw.cachelinesize: 64\n"
                             "hw.l1dcachesize: 32768\nhw.l3cachesize: 11534336\nhw.cacheconfig: 0\n"
                             "hw.optional.avx512f: 1\nhw.cpufrequency_max: 3200000000\n";
static const char ROSETTA[] = "sysctl.proc_translated: 1\nhw.cpufrequency_max: 2400000000\n";

static const char *machine;

static size_t copy_value(const void *answer, size_t size, void *value, size_t capacity) {
    if (size > capacity)
        return 0;
    memcpy(value, answer, size);
    return size;
}

/* Imitates sysctl, in which counts are 32-bit, and the older sizes and frequencies are 64-bit. */
static size_t recorded_sysctl(const char *name, void *value, size_t capacity) {
    hw_text text = hw_text_field(hw_text_of(machine), name, ':');
    int64_t wide = hw_text_number(text), sharers[10] = {16, 2, 2, 16};
    int32_t narrow = (int32_t)wide;
    if (!text.data)
        return 0;
    if (strcmp(name, "hw.cacheconfig") == 0)
        return copy_value(sharers, sizeof sharers, value, capacity);
    if (wide < 0)
        return copy_value(text.data, text.size, value, capacity);
    if ((strstr(name, "size") && !strstr(name, "perflevel")) || strstr(name, "frequency"))
        return copy_value(&wide, sizeof wide, value, capacity);
    return copy_value(&narrow, sizeof narrow, value, capacity);
}

static hw_cpu decode(const char *values) {
    hw_cpu cpu;
    machine = values;
    hw_cpu_init(&cpu);
    hw_macos_cpu(recorded_sysctl, &cpu);
    free(cpu.places);
    return cpu;
}

static bool is_cache(hw_cache cache, hw_cache_kind kind, int64_t kb, int64_t instances) {
    return cache.kind == kind && cache.size_bytes == kb * 1024 && cache.instances == instances;
}

int main(void) {
    hw_cpu cpu = decode(M1_PRO);
    CHECK(strcmp(cpu.name, "Apple M1 Pro") == 0 && strcmp(cpu.vendor, "Apple") == 0);
    CHECK(cpu.logical == 10 && cpu.physical == 10 && cpu.performance_cores == 8);
    CHECK(cpu.cache_count == 4 && cpu.caches[0].line_bytes == 128);
    CHECK(is_cache(cpu.caches[0], HW_L1D, 64, 2) && is_cache(cpu.caches[1], HW_L1D, 128, 8));
    CHECK(is_cache(cpu.caches[2], HW_L2, 4096, 1) && is_cache(cpu.caches[3], HW_L2, 12288, 2));
    hw_macos_arm_features(recorded_sysctl, &cpu.features);
    CHECK(hw_features_has(&cpu.features, "asimd") && hw_features_has(&cpu.features, "asimddp"));
    CHECK(!hw_features_has(&cpu.features, "bf16") && !hw_features_has(&cpu.features, "i8mm"));
    CHECK(!hw_macos_hypervisor(recorded_sysctl) &&
          hw_macos_max_clock_mhz(recorded_sysctl) == HW_UNKNOWN);

    CHECK(decode(M5_PRO).performance_cores == 15 && decode(M5).performance_cores == 4);

    cpu = decode(XEON_W);
    CHECK(cpu.logical == 16 && cpu.performance_cores == 8 && cpu.cache_count == 2);
    CHECK(is_cache(cpu.caches[0], HW_L1D, 32, 8) && is_cache(cpu.caches[1], HW_L3, 11264, 1));
    CHECK(hw_macos_xcr0(recorded_sysctl, 0x7) == 0xe7 &&
          hw_macos_xcr0(recorded_sysctl, 0x3) == 0x3);
    CHECK(hw_macos_max_clock_mhz(recorded_sysctl) == 3200);

    cpu = decode(ROSETTA);
    CHECK(cpu.logical == HW_UNKNOWN && cpu.physical == HW_UNKNOWN && cpu.cache_count == 0);
    CHECK(hw_text_equals(hw_text_of(hw_macos_hypervisor(recorded_sysctl)), "Rosetta 2"));
    CHECK(hw_macos_max_clock_mhz(recorded_sysctl) == HW_UNKNOWN &&
          hw_macos_xcr0(recorded_sysctl, 0x7) == 0x7);
    return check_result();
}
