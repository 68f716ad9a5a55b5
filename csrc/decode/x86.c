#include "decode/x86.h"

#include <string.h>

/* Set whenever the OS uses XSAVE at all. */
#define XCR0_ANY UINT64_C(0x1)

/* Bits as in clang 22's cpuid.h (checked 2026-12), under the names of Linux's /proc/cpuinfo.
 * That file leaves out amx_fp16 and avx10, which are named after the kernel's constants. */
static const struct {
    uint32_t leaf, subleaf;
    int reg;
    uint64_t state;
    struct {
        int bit;
        const char *name;
    } flags[12];
} FEATURES[] = {
    {0x1,
     0,
     HW_EDX,
     0,
     {{0, "fpu"},
      {4, "tsc"},
      {8, "cx8"},
      {15, "cmov"},
      {19, "clflush"},
      {23, "mmx"},
      {24, "fxsr"},
      {25, "sse"},
      {26, "sse2"}}},
    {0x1,
     0,
     HW_ECX,
     0,
     {{0, "pni"},
      {1, "pclmulqdq"},
      {9, "ssse3"},
      {13, "cx16"},
      {19, "sse4_1"},
      {20, "sse4_2"},
      {22, "movbe"},
      {23, "popcnt"},
      {25, "aes"},
      {30, "rdrand"},
      {31, "hypervisor"}}},
    {0x1, 0, HW_ECX, XCR0_ANY, {{26, "xsave"}}},
    {0x1, 0, HW_ECX, HW_XCR0_AVX, {{12, "fma"}, {28, "avx"}, {29, "f16c"}}},
    {0x7,
     0,
     HW_EBX,
     0,
     {{3, "bmi1"},
      {8, "bmi2"},
      {9, "erms"},
      {18, "rdseed"},
      {19, "adx"},
      {23, "clflushopt"},
      {24, "clwb"},
      {29, "sha_ni"}}},
    {0x7, 0, HW_EBX, HW_XCR0_AVX, {{5, "avx2"}}},
    {0x7,
     0,
     HW_EBX,
     HW_XCR0_AVX512,
     {{16, "avx512f"},
      {17, "avx512dq"},
      {21, "avx512ifma"},
      {26, "avx512pf"},
      {27, "avx512er"},
      {28, "avx512cd"},
      {30, "avx512bw"},
      {31, "avx512vl"}}},
    {0x7,
     0,
     HW_ECX,
     0,
     {{5, "waitpkg"},
      {8, "gfni"},
      {22, "rdpid"},
      {25, "cldemote"},
      {27, "movdiri"},
      {28, "movdir64b"}}},
    {0x7, 0, HW_ECX, HW_XCR0_AVX, {{9, "vaes"}, {10, "vpclmulqdq"}}},
    {0x7,
     0,
     HW_ECX,
     HW_XCR0_AVX512,
     {{1, "avx512vbmi"},
      {6, "avx512_vbmi2"},
      {11, "avx512_vnni"},
      {12, "avx512_bitalg"},
      {14, "avx512_vpopcntdq"}}},
    {0x7, 0, HW_EDX, 0, {{4, "fsrm"}, {14, "serialize"}}},
    {0x7,
     0,
     HW_EDX,
     HW_XCR0_AVX512,
     {{2, "avx512_4vnniw"}, {3, "avx512_4fmaps"}, {8, "avx512_vp2intersect"}, {23, "avx512_fp16"}}},
    {0x7, 0, HW_EDX, HW_XCR0_AMX, {{22, "amx_bf16"}, {24, "amx_tile"}, {25, "amx_int8"}}},
    {0x7, 1, HW_EAX, HW_XCR0_AVX, {{4, "avx_vnni"}}},
    {0x7, 1, HW_EAX, HW_XCR0_AVX512, {{5, "avx512_bf16"}}},
    {0x7, 1, HW_EAX, HW_XCR0_AMX, {{21, "amx_fp16"}}},
    {0x7, 1, HW_EDX, HW_XCR0_AVX512, {{19, "avx10"}}},
    {0xd, 1, HW_EAX, XCR0_ANY, {{0, "xsaveopt"}, {1, "xsavec"}}},
    {0x80000001,
     0,
     HW_ECX,
     0,
     {{0, "lahf_lm"}, {5, "abm"}, {6, "sse4a"}, {8, "3dnowprefetch"}, {21, "tbm"}}},
    {0x80000001, 0, HW_ECX, HW_XCR0_AVX, {{11, "xop"}, {16, "fma4"}}},
    {0x80000001, 0, HW_EDX, 0, {{20, "nx"}, {26, "pdpe1gb"}, {27, "rdtscp"}, {29, "lm"}}},
};

static uint32_t bits(uint32_t value, int first, int count) {
    return value >> first & ((UINT32_C(1) << count) - 1);
}

/* Registers hold text in little-endian order, whatever machine replays them. */
static void append_text(char *out, uint32_t value) {
    for (int i = 0; i < 4; i++)
        out[i] = (char)bits(value, 8 * i, 8);
}

/* AVX10 has a version in place of feature bits, and each version includes those before it. */
static void add_avx10_versions(const hw_cpuid *cpuid, hw_features *features) {
    static const char *const names[] = {"avx10_1", "avx10_2"};
    uint32_t version = bits(hw_cpuid_get(cpuid, 0x24, 0)[HW_EBX], 0, 8);
    for (size_t i = 0; i < version && i < HW_COUNT(names); i++)
        hw_features_add(features, hw_text_of(names[i]));
}

void hw_x86_features(const hw_cpuid *cpuid, uint64_t xcr0, hw_features *features) {
    features->size = 0;
    for (size_t i = 0; i < HW_COUNT(FEATURES); i++) {
        if ((xcr0 & FEATURES[i].state) != FEATURES[i].state)
            continue;
        /* Leaf 7 gives the number of its last subleaf. */
        if (FEATURES[i].leaf == 7 && FEATURES[i].subleaf > hw_cpuid_get(cpuid, 7, 0)[HW_EAX])
            continue;
        uint32_t value =
            hw_cpuid_get(cpuid, FEATURES[i].leaf, FEATURES[i].subleaf)[FEATURES[i].reg];
        for (int j = 0; FEATURES[i].flags[j].name; j++)
            if (bits(value, FEATURES[i].flags[j].bit, 1))
                hw_features_add(features, hw_text_of(FEATURES[i].flags[j].name));
    }
    if (hw_features_has(features, "avx10"))
        add_avx10_versions(cpuid, features);
}

void hw_x86_identity(const hw_cpuid *cpuid, hw_cpu *cpu) {
    const uint32_t *vendor = hw_cpuid_get(cpuid, 0, 0);
    memset(cpu->vendor, 0, sizeof cpu->vendor);
    append_text(cpu->vendor, vendor[HW_EBX]);
    append_text(cpu->vendor + 4, vendor[HW_EDX]);
    append_text(cpu->vendor + 8, vendor[HW_ECX]);

    char brand[49] = {0};
    for (size_t i = 0; i < 12; i++)
        append_text(brand + 4 * i, hw_cpuid_get(cpuid, 0x80000002 + (uint32_t)i / 4, 0)[i % 4]);
    if (brand[0])
        hw_text_copy(hw_text_trim(hw_text_of(brand)), cpu->name, sizeof cpu->name);

    uint32_t signature = hw_cpuid_get(cpuid, 1, 0)[HW_EAX], family = bits(signature, 8, 4);
    if (signature != 0) {
        cpu->family = family + (family == 15 ? bits(signature, 20, 8) : 0);
        cpu->model = bits(signature, 4, 4) + (family >= 6 ? bits(signature, 16, 4) << 4 : 0);
    }
}

static void add_cache(hw_cpu *cpu, hw_cache_kind kind, int64_t size, int64_t line) {
    hw_cpu_add_cache(cpu, (hw_cache){kind, size, line, HW_UNKNOWN});
}

/* Intel's leaf 4 and AMD's 0x8000001d share a layout. */
static void add_described_caches(const hw_cpuid *cpuid, uint32_t leaf, hw_cpu *cpu) {
    for (uint32_t subleaf = 0;; subleaf++) {
        const uint32_t *cache = hw_cpuid_get(cpuid, leaf, subleaf);
        uint32_t type = bits(cache[HW_EAX], 0, 5), shape = cache[HW_EBX];
        if (type == 0)
            return;
        int64_t line = bits(shape, 0, 12) + 1;
        int64_t set_bytes = line * (bits(shape, 12, 10) + 1) * (bits(shape, 22, 10) + 1);
        hw_cache_use use = type == 2 ? HW_HOLDS_CODE : HW_HOLDS_DATA;
        if (cache[HW_ECX] < INT32_MAX)
            add_cache(cpu, hw_cache_kind_of(bits(cache[HW_EAX], 5, 3), use),
                      set_bytes * (cache[HW_ECX] + 1), line);
    }
}

static void add_legacy_caches(const hw_cpuid *cpuid, hw_cpu *cpu) {
    const uint32_t *l1 = hw_cpuid_get(cpuid, 0x80000005, 0);
    const uint32_t *outer = hw_cpuid_get(cpuid, 0x80000006, 0);
    add_cache(cpu, HW_L1D, (int64_t)bits(l1[HW_ECX], 24, 8) << 10, bits(l1[HW_ECX], 0, 8));
    add_cache(cpu, HW_L1I, (int64_t)bits(l1[HW_EDX], 24, 8) << 10, bits(l1[HW_EDX], 0, 8));
    add_cache(cpu, HW_L2, (int64_t)bits(outer[HW_ECX], 16, 16) << 10, bits(outer[HW_ECX], 0, 8));
    add_cache(cpu, HW_L3, (int64_t)bits(outer[HW_EDX], 18, 14) << 19, bits(outer[HW_EDX], 0, 8));
}

void hw_x86_caches(const hw_cpuid *cpuid, hw_cpu *cpu) {
    bool topology_extensions = bits(hw_cpuid_get(cpuid, 0x80000001, 0)[HW_ECX], 22, 1);
    if (topology_extensions)
        add_described_caches(cpuid, 0x8000001d, cpu);
    if (cpu->cache_count == 0)
        add_described_caches(cpuid, 4, cpu);
    if (cpu->cache_count == 0)
        add_legacy_caches(cpuid, cpu);
}

int64_t hw_x86_max_clock_mhz(const hw_cpuid *cpuid) {
    int64_t mhz = bits(hw_cpuid_get(cpuid, 0x16, 0)[HW_EBX], 0, 16);
    return mhz > 0 ? mhz : HW_UNKNOWN;
}

const char *hw_x86_hypervisor(const hw_cpuid *cpuid) {
    /* The signatures in systemd's src/basic/virt.c (checked 2026-12), with VirtualBox's and
     * Parallels' own. */
    static const char *const names[][2] = {
        {"KVMKVMKVM", "KVM"},
        {"Linux KVM Hv", "KVM"},
        {"TCGTCGTCGTCG", "QEMU"},
        {"Microsoft Hv", "Hyper-V"},
        {"VMwareVMware", "VMware"},
        {"XenVMMXenVMM", "Xen"},
        {"VBoxVBoxVBox", "VirtualBox"},
        {"bhyve bhyve ", "bhyve"},
        {"ACRNACRNACRN", "ACRN"},
        {" lrpepyh  vr", "Parallels"},
        {"Apple VZ", "Apple Virtualization"},
    };
    if (!bits(hw_cpuid_get(cpuid, 1, 0)[HW_ECX], 31, 1))
        return NULL;
    char signature[13] = {0};
    for (size_t i = 0; i < 3; i++)
        append_text(signature + 4 * i, hw_cpuid_get(cpuid, HW_CPUID_HYPERVISOR, 0)[HW_EBX + i]);
    /* Windows with Hyper-V turned on runs in the root partition, which is the one allowed to create
     * partitions. That counts as bare metal. */
    if (strcmp(signature, "Microsoft Hv") == 0 &&
        bits(hw_cpuid_get(cpuid, 0x40000003, 0)[HW_EBX], 0, 1))
        return NULL;
    for (size_t i = 0; i < HW_COUNT(names); i++)
        if (strcmp(signature, names[i][0]) == 0)
            return names[i][1];
    return HW_SOME_HYPERVISOR;
}
