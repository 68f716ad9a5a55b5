#include "decode/arm.h"

#include <stdio.h>
#include <string.h>

/* One name for each bit, from bit 0, in the order of Linux 7.2's asm/hwcap.h (checked 2026-12). */
static const char *const HWCAP_NAMES[2] = {
    "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma "
    "lrcpc dcpop sha3 sm3 sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca pacg "
    "gcs cmpbr fprcvt f8mm8 f8mm4 svef16mm sveeltperm sveaes2 svebfscale sve2p2 sme2p2",
    "dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm svef64mm "
    "svebf16 i8mm bf16 dgh rng bti mte ecv afp rpres mte3 sme smei16i64 smef64f64 smei8i32 "
    "smef16f32 smeb16f32 smef32f32 smefa64 wfxt ebf16 sveebf16 cssc rprfm sve2p1 sme2 sme2p1 "
    "smei16i32 smebi32i32 smeb16b16 smef16f16 mops hbc sveb16b16 lrcpc3 lse128 fpmr lut faminmax "
    "f8cvt f8fma f8dp4 f8dp2 f8e4m3 f8e5m2 smelutv2 smef8f16 smef8f32 smesf8fma smesf8dp4 "
    "smesf8dp2 poe",
};

typedef struct {
    uint32_t id;
    const char *name;
} named_id;

/* The implementer and part numbers of MIDR_EL1. The names follow lscpu's, in util-linux 2.42
 * (checked 2026-12). A design that is not here is shown by its number. */
static const named_id IMPLEMENTERS[] = {
    {0x41, "ARM"},       {0x42, "Broadcom"}, {0x43, "Cavium"},    {0x46, "Fujitsu"},
    {0x48, "HiSilicon"}, {0x4e, "NVIDIA"},   {0x50, "APM"},       {0x51, "Qualcomm"},
    {0x53, "Samsung"},   {0x61, "Apple"},    {0x6d, "Microsoft"}, {0x70, "Phytium"},
    {0xc0, "Ampere"},
};

static const named_id DESIGNS[] = {
    {0x41d03, "Cortex-A53"},      {0x41d04, "Cortex-A35"},
    {0x41d05, "Cortex-A55"},      {0x41d07, "Cortex-A57"},
    {0x41d08, "Cortex-A72"},      {0x41d09, "Cortex-A73"},
    {0x41d0a, "Cortex-A75"},      {0x41d0b, "Cortex-A76"},
    {0x41d0c, "Neoverse-N1"},     {0x41d0d, "Cortex-A77"},
    {0x41d40, "Neoverse-V1"},     {0x41d41, "Cortex-A78"},
    {0x41d42, "Cortex-A78AE"},    {0x41d44, "Cortex-X1"},
    {0x41d46, "Cortex-A510"},     {0x41d47, "Cortex-A710"},
    {0x41d48, "Cortex-X2"},       {0x41d49, "Neoverse-N2"},
    {0x41d4b, "Cortex-A78C"},     {0x41d4c, "Cortex-X1C"},
    {0x41d4d, "Cortex-A715"},     {0x41d4e, "Cortex-X3"},
    {0x41d4f, "Neoverse-V2"},     {0x41d80, "Cortex-A520"},
    {0x41d81, "Cortex-A720"},     {0x41d82, "Cortex-X4"},
    {0x41d83, "Neoverse-V3AE"},   {0x41d84, "Neoverse-V3"},
    {0x41d85, "Cortex-X925"},     {0x41d87, "Cortex-A725"},
    {0x41d8e, "Neoverse-N3"},     {0x430a1, "ThunderX"},
    {0x430af, "ThunderX2"},       {0x46001, "A64FX"},
    {0x48d01, "TaiShan-v110"},    {0x48d02, "TaiShan-v120"},
    {0x4e003, "Denver 2"},        {0x4e004, "Carmel"},
    {0x4e010, "Olympus"},         {0x50000, "X-Gene"},
    {0x51001, "Oryon"},           {0x51800, "Kryo-2XX-Gold"},
    {0x51801, "Kryo-2XX-Silver"}, {0x51802, "Kryo-3XX-Gold"},
    {0x51803, "Kryo-3XX-Silver"}, {0x51804, "Kryo-4XX-Gold"},
    {0x51805, "Kryo-4XX-Silver"}, {0x61022, "Icestorm-M1"},
    {0x61023, "Firestorm-M1"},    {0x61032, "Blizzard-M2"},
    {0x61033, "Avalanche-M2"},    {0x6dd49, "Azure-Cobalt-100"},
    {0xc0ac3, "Ampere-1"},        {0xc0ac4, "Ampere-1a"},
};

static const char *look_up(const named_id *table, size_t count, uint32_t id) {
    for (size_t i = 0; i < count; i++)
        if (table[i].id == id)
            return table[i].name;
    return NULL;
}

void hw_arm_features(const uint64_t hwcap[2], hw_features *features) {
    features->size = 0;
    for (int word = 0; word < 2; word++) {
        hw_text names = hw_text_of(HWCAP_NAMES[word]), name;
        for (int bit = 0; bit < 64 && hw_text_word(&names, &name); bit++)
            if (hwcap[word] >> bit & 1)
                hw_features_add(features, name);
    }
}

uint32_t hw_arm_design(int64_t implementer, int64_t part) {
    bool valid = implementer > 0 && implementer <= 0xff && part >= 0 && part <= 0xfff;
    return valid ? (uint32_t)(implementer << 12 | part) : 0;
}

uint32_t hw_arm_design_of_midr(uint64_t midr) {
    return hw_arm_design((int64_t)(midr >> 24 & 0xff), (int64_t)(midr >> 4 & 0xfff));
}

static void name_design(hw_cpu *cpu, uint32_t design, bool first) {
    const char *vendor = look_up(IMPLEMENTERS, HW_COUNT(IMPLEMENTERS), design >> 12);
    const char *name = look_up(DESIGNS, HW_COUNT(DESIGNS), design);
    if (first)
        hw_text_copy(hw_text_of(vendor), cpu->vendor, sizeof cpu->vendor);
    size_t used = first ? 0 : strlen(cpu->name), room = sizeof cpu->name - used;
    const char *separator = first ? "" : " + ";
    if (name)
        snprintf(cpu->name + used, room, "%s%s", separator, name);
    else
        snprintf(cpu->name + used, room, "%s%s part 0x%03x", separator, vendor ? vendor : "Arm",
                 (unsigned)(design & 0xfff));
}

void hw_arm_identity(hw_cpu *cpu, uint32_t fallback) {
    uint32_t named[6];
    size_t count = 0;
    HW_FOR_EACH_ID(id, &cpu->online) {
        uint32_t design = cpu->places[id].design;
        size_t at = 0;
        while (at < count && named[at] != design)
            at++;
        if (design != 0 && at == count && count < HW_COUNT(named)) {
            name_design(cpu, design, count == 0);
            named[count++] = design;
        }
    }
    if (count == 0 && fallback != 0)
        name_design(cpu, fallback, true);
}
