#include "decode/macos.h"

#include <stdio.h>
#include <string.h>

#include "decode/x86.h"

#define MAX_LEVELS 8

/* Reads a 32-bit or 64-bit integer. macOS reports an unknown count or size as 0, which becomes
 * HW_UNKNOWN. */
static int64_t read_positive(hw_sysctl *sysctl, const char *name) {
    union {
        int32_t narrow;
        int64_t wide;
    } value = {0};
    size_t size = sysctl(name, &value, sizeof value);
    int64_t number = size == sizeof value.narrow ? value.narrow
                     : size == sizeof value.wide ? value.wide
                                                 : 0;
    return number > 0 ? number : HW_UNKNOWN;
}

static int64_t read_level_value(hw_sysctl *sysctl, int level, const char *key) {
    char name[64];
    snprintf(name, sizeof name, "hw.perflevel%d.%s", level, key);
    return read_positive(sysctl, name);
}

/* Levels go from fastest to slowest, but the slowest need not be efficiency cores: the M5 Pro's are
 * named "Super" and "Performance". A macOS that gives no names is older than that chip. */
static bool is_efficiency_level(hw_sysctl *sysctl, int level, int levels) {
    char key[64], name[64] = {0};
    snprintf(key, sizeof key, "hw.perflevel%d.name", level);
    if (sysctl(key, name, sizeof name - 1) == 0)
        return level == levels - 1;
    return hw_text_equals_any_case(hw_text_trim(hw_text_of(name)), "Efficiency");
}

static int64_t performance_cores(hw_sysctl *sysctl, int levels, int64_t cores) {
    for (int level = 1; level < levels; level++) {
        if (!is_efficiency_level(sysctl, level, levels))
            continue;
        int64_t efficient = read_level_value(sysctl, level, "physicalcpu");
        cores = efficient > 0 && efficient < cores ? cores - efficient : HW_UNKNOWN;
    }
    return cores;
}

static void add_cache(hw_sysctl *sysctl, hw_cpu *cpu, hw_cache_kind kind, int64_t size,
                      int64_t cpus, int64_t sharers) {
    bool counted = cpus > 0 && cpus <= HW_MAX_IDS && sharers > 0;
    int64_t instances = counted ? (cpus - 1) / sharers + 1 : HW_UNKNOWN;
    hw_cpu_add_cache(cpu,
                     (hw_cache){kind, size, read_positive(sysctl, "hw.cachelinesize"), instances});
}

/* Reads one performance level's keys, because hw.l2cachesize and the similar top-level keys
 * describe only the efficiency cores. */
static void add_level_caches(hw_sysctl *sysctl, hw_cpu *cpu, int level) {
    int64_t cores = read_level_value(sysctl, level, "physicalcpu"),
            cpus = read_level_value(sysctl, level, "logicalcpu");
    add_cache(sysctl, cpu, HW_L1D, read_level_value(sysctl, level, "l1dcachesize"), cores, 1);
    add_cache(sysctl, cpu, HW_L1I, read_level_value(sysctl, level, "l1icachesize"), cores, 1);
    add_cache(sysctl, cpu, HW_L2, read_level_value(sysctl, level, "l2cachesize"), cpus,
              read_level_value(sysctl, level, "cpusperl2"));
    add_cache(sysctl, cpu, HW_L3, read_level_value(sysctl, level, "l3cachesize"), cpus,
              read_level_value(sysctl, level, "cpusperl3"));
}

/* Reads the caches on macOS before 12. hw.cacheconfig counts the CPUs that share memory, L1, L2 and
 * L3. */
static void add_plain_caches(hw_sysctl *sysctl, hw_cpu *cpu) {
    int64_t sharers[16] = {0};
    sysctl("hw.cacheconfig", sharers, sizeof sharers);
    add_cache(sysctl, cpu, HW_L1D, read_positive(sysctl, "hw.l1dcachesize"), cpu->logical,
              sharers[1]);
    add_cache(sysctl, cpu, HW_L1I, read_positive(sysctl, "hw.l1icachesize"), cpu->logical,
              sharers[1]);
    add_cache(sysctl, cpu, HW_L2, read_positive(sysctl, "hw.l2cachesize"), cpu->logical,
              sharers[2]);
    add_cache(sysctl, cpu, HW_L3, read_positive(sysctl, "hw.l3cachesize"), cpu->logical,
              sharers[3]);
}

void hw_macos_cpu(hw_sysctl *sysctl, hw_cpu *cpu) {
    char brand[sizeof cpu->name] = {0};
    if (sysctl("machdep.cpu.brand_string", brand, sizeof brand - 1) > 0)
        hw_text_copy(hw_text_trim(hw_text_of(brand)), cpu->name, sizeof cpu->name);
    if (strncmp(brand, "Apple", strlen("Apple")) == 0)
        hw_text_copy(hw_text_of("Apple"), cpu->vendor, sizeof cpu->vendor);

    hw_idset online = {0};
    int64_t logical = read_positive(sysctl, "hw.logicalcpu");
    for (int id = 0; id < logical && id < HW_MAX_IDS; id++)
        hw_idset_add(&online, id);
    hw_cpu_set_online(cpu, &online);
    cpu->physical = read_positive(sysctl, "hw.physicalcpu");
    cpu->packages = read_positive(sysctl, "hw.packages");
    cpu->numa_nodes = 1;

    int64_t known = read_positive(sysctl, "hw.nperflevels");
    int levels = known <= MAX_LEVELS ? (int)known : 0;
    cpu->performance_cores = performance_cores(sysctl, levels, cpu->physical);
    for (int level = 0; level < levels; level++)
        add_level_caches(sysctl, cpu, level);
    if (cpu->cache_count == 0)
        add_plain_caches(sysctl, cpu);
}

void hw_macos_arm_features(hw_sysctl *sysctl, hw_features *features) {
    /* The keys that `sysctl hw.optional` lists on Apple silicon (checked 2026-12). Those without
     * "arm." are the only ones in macOS 11. */
    static const char *const keys[][2] = {
        {"arm.FEAT_AES", "aes"},
        {"arm.FEAT_PMULL", "pmull"},
        {"arm.FEAT_SHA1", "sha1"},
        {"arm.FEAT_SHA256", "sha2"},
        {"arm.FEAT_SHA512", "sha512"},
        {"arm.FEAT_SHA3", "sha3"},
        {"arm.FEAT_CRC32", "crc32"},
        {"arm.FEAT_LSE", "atomics"},
        {"arm.FEAT_LSE2", "uscat"},
        {"arm.FEAT_FP16", "fphp asimdhp"},
        {"arm.FEAT_FHM", "asimdfhm"},
        {"arm.FEAT_RDM", "asimdrdm"},
        {"arm.FEAT_DotProd", "asimddp"},
        {"arm.FEAT_I8MM", "i8mm"},
        {"arm.FEAT_BF16", "bf16"},
        {"arm.FEAT_EBF16", "ebf16"},
        {"arm.FEAT_JSCVT", "jscvt"},
        {"arm.FEAT_FCMA", "fcma"},
        {"arm.FEAT_LRCPC", "lrcpc"},
        {"arm.FEAT_LRCPC2", "ilrcpc"},
        {"arm.FEAT_FRINTTS", "frint"},
        {"arm.FEAT_FlagM", "flagm"},
        {"arm.FEAT_FlagM2", "flagm2"},
        {"arm.FEAT_DPB", "dcpop"},
        {"arm.FEAT_DPB2", "dcpodp"},
        {"arm.FEAT_DIT", "dit"},
        {"arm.FEAT_SB", "sb"},
        {"arm.FEAT_BTI", "bti"},
        {"arm.FEAT_CSSC", "cssc"},
        {"arm.FEAT_SME", "sme"},
        {"arm.FEAT_SME2", "sme2"},
        {"arm.FEAT_SME_F64F64", "smef64f64"},
        {"arm.FEAT_SME_I16I64", "smei16i64"},
        {"armv8_crc32", "crc32"},
        {"armv8_1_atomics", "atomics"},
        {"neon_fp16", "fphp asimdhp"},
        {"armv8_2_fhm", "asimdfhm"},
    };
    features->size = 0;
    hw_features_add(features, hw_text_of("fp asimd")); /* the arm64 ABI requires both */
    for (size_t i = 0; i < HW_COUNT(keys); i++) {
        char name[64];
        snprintf(name, sizeof name, "hw.optional.%s", keys[i][0]);
        if (read_positive(sysctl, name) > 0)
            hw_features_add(features, hw_text_of(keys[i][1]));
    }
}

uint64_t hw_macos_xcr0(hw_sysctl *sysctl, uint64_t xcr0) {
    bool saves_avx = (xcr0 & HW_XCR0_AVX) == HW_XCR0_AVX;
    return saves_avx && read_positive(sysctl, "hw.optional.avx512f") > 0 ? xcr0 | HW_XCR0_AVX512
                                                                         : xcr0;
}

const char *hw_macos_hypervisor(hw_sysctl *sysctl) {
    if (read_positive(sysctl, "sysctl.proc_translated") > 0)
        return "Rosetta 2";
    return read_positive(sysctl, "kern.hv_vmm_present") > 0 ? HW_SOME_HYPERVISOR : NULL;
}

int64_t hw_macos_max_clock_mhz(hw_sysctl *sysctl) {
    /* Apple silicon reports no frequency, and Rosetta reports a fake one. */
    int64_t hertz = read_positive(sysctl, "hw.cpufrequency_max");
    return hertz >= 1000000 && read_positive(sysctl, "sysctl.proc_translated") < 0 ? hertz / 1000000
                                                                                   : HW_UNKNOWN;
}
