#include "decode/cpuinfo.h"

#include <stdlib.h>

#include "decode/arm.h"

static hw_text field(hw_text cpuinfo, const char *key) {
    return hw_text_field(cpuinfo, key, ':');
}

static hw_text first_field(hw_text cpuinfo, const char *key, const char *other_key) {
    hw_text value = field(cpuinfo, key);
    return value.size > 0 ? value : field(cpuinfo, other_key);
}

/* POWER is left out: its cpuinfo does not say whether the kernel is ppc64 or ppc64le. */
static const char *architecture(hw_text cpuinfo, const hw_features *features) {
    hw_text isa = field(cpuinfo, "isa");
    if (hw_features_has(features, "lm"))
        return "x86_64";
    /* The kernel shows a 32-bit process 32-bit features, but some kernels still name aarch64 on the
     * "Processor" line. */
    if (hw_features_has(features, "asimd") ||
        hw_text_contains(field(cpuinfo, "Processor"), "aarch64"))
        return "aarch64";
    if (hw_features_has(features, "zarch"))
        return "s390x";
    if (hw_text_skip(&isa, "rv64"))
        return "riscv64";
    return hw_text_contains(isa, "loongarch64") ? "loongarch64" : NULL;
}

/* Drops an unterminated last line, which in a truncated file may have half a value. */
static hw_text whole_lines(hw_text text) {
    while (text.size > 0 && text.data[text.size - 1] != '\n')
        text.size--;
    return text;
}

void hw_cpuinfo_identity(hw_text cpuinfo, hw_cpu *cpu) {
    if (cpuinfo.size > HW_CPUINFO_HEAD_BYTES)
        cpuinfo.size = HW_CPUINFO_HEAD_BYTES;
    cpuinfo = whole_lines(cpuinfo);

    hw_features_add(&cpu->features, first_field(cpuinfo, "flags", "features"));
    hw_text_copy(hw_text_of(architecture(cpuinfo, &cpu->features)), cpu->arch, sizeof cpu->arch);
    hw_text_copy(field(cpuinfo, "vendor_id"), cpu->vendor, sizeof cpu->vendor);
    hw_text name = first_field(cpuinfo, "model name", "cpu");
    hw_text_copy(name.size > 0 ? name : field(cpuinfo, "uarch"), cpu->name, sizeof cpu->name);
    cpu->family = hw_text_number(field(cpuinfo, "cpu family"));
    cpu->model = hw_text_number(field(cpuinfo, "model"));
}

static bool take_hex4(hw_text *rest, const char *label, int64_t *value) {
    uint64_t number;
    if (!hw_text_skip(rest, label) || rest->size < 4)
        return false;
    hw_text digits = {rest->data, 4};
    *rest = (hw_text){rest->data + 4, rest->size - 4};
    if (!hw_text_digits(&digits, 16, &number) || digits.size > 0)
        return false;
    *value = (int64_t)number;
    return true;
}

/* "cpu:type:x86,ven0000fam0006mod0055:feature:,0000,0001,..." */
void hw_modalias_identity(hw_text modalias, hw_cpu *cpu) {
    /* Indexed by Linux's X86_VENDOR_ numbers, which are part of the modalias format. */
    static const char *const vendors[] = {"GenuineIntel", NULL, "AuthenticAMD"};
    int64_t vendor, family, model;
    if (hw_text_skip(&modalias, "cpu:type:aarch64"))
        hw_text_copy(hw_text_of("aarch64"), cpu->arch, sizeof cpu->arch);
    if (!take_hex4(&modalias, "cpu:type:x86,ven", &vendor) ||
        !take_hex4(&modalias, "fam", &family) || !take_hex4(&modalias, "mod", &model))
        return;
    cpu->family = family;
    cpu->model = model;
    if (vendor < (int64_t)HW_COUNT(vendors) && !cpu->vendor[0])
        hw_text_copy(hw_text_of(vendors[vendor]), cpu->vendor, sizeof cpu->vendor);
    const char *long_mode = "003D";
    if (hw_text_has_item(modalias, ',', long_mode))
        hw_text_copy(hw_text_of("x86_64"), cpu->arch, sizeof cpu->arch);
}

/* Returns the CPU's number if the line starts a CPU's block, as "processor : 3" and s390's
 * "processor 3: ..." do. */
static int64_t processor_of(hw_text line) {
    hw_text key;
    if (!hw_text_skip(&line, "processor") || !hw_text_split(&line, ':', &key))
        return HW_UNKNOWN;
    return hw_text_number(hw_text_trim(key).size > 0 ? key : line);
}

/* Consumes the next CPU's block from `rest`, and returns its number and its lines. */
static bool next_processor(hw_text *rest, int64_t *id, hw_text *lines) {
    hw_text line;
    for (*id = HW_UNKNOWN; *id < 0; *id = processor_of(line))
        if (!hw_text_split(rest, '\n', &line))
            return false;
    *lines = *rest;
    for (hw_text ahead = *rest; hw_text_split(&ahead, '\n', &line) && processor_of(line) < 0;)
        *rest = ahead;
    lines->size -= rest->size;
    return true;
}

void hw_cpuinfo_online(hw_text cpuinfo, hw_idset *online) {
    int64_t id;
    *online = (hw_idset){0};
    cpuinfo = whole_lines(cpuinfo);
    for (hw_text lines; next_processor(&cpuinfo, &id, &lines);)
        hw_idset_add(online, id);
}

typedef struct {
    int64_t package, core;
    int32_t cpu;
} core_address;

static int compare_addresses(const void *left, const void *right) {
    const core_address *a = left, *b = right;
    if (a->package != b->package)
        return a->package < b->package ? -1 : 1;
    if (a->core != b->core)
        return a->core < b->core ? -1 : 1;
    return a->cpu - b->cpu;
}

/* Overwrites every CPU's core and package, because mixing two sources could count a core twice. */
static void place_by_address(hw_cpu *cpu, core_address *addresses, size_t count) {
    qsort(addresses, count, sizeof *addresses, compare_addresses);
    const core_address *package = addresses, *core = addresses;
    for (const core_address *at = addresses; at < addresses + count; at++) {
        if (at->package != package->package)
            package = core = at;
        if (at->core != core->core)
            core = at;
        cpu->places[at->cpu].package = package->cpu;
        cpu->places[at->cpu].core = core->cpu;
    }
}

void hw_cpuinfo_places(hw_text cpuinfo, hw_cpu *cpu) {
    core_address *addresses = malloc(((size_t)cpu->place_count + 1) * sizeof *addresses);
    hw_idset seen = {0};
    size_t count = 0;
    bool all_placed = true;
    int64_t id;
    cpuinfo = whole_lines(cpuinfo);
    for (hw_text lines; addresses && next_processor(&cpuinfo, &id, &lines);) {
        hw_place *place = hw_cpu_place(cpu, id);
        if (!place || hw_idset_has(&seen, id))
            continue;
        hw_idset_add(&seen, id);
        all_placed &= place->core >= 0 && place->package >= 0;
        if (place->design == 0)
            place->design = hw_arm_design(hw_text_number(field(lines, "CPU implementer")),
                                          hw_text_number(field(lines, "CPU part")));
        core_address address = {hw_text_number(field(lines, "physical id")),
                                hw_text_number(field(lines, "core id")), (int32_t)id};
        if (address.package >= 0 && address.core >= 0)
            addresses[count++] = address;
    }
    if (!all_placed && (int64_t)count == cpu->logical)
        place_by_address(cpu, addresses, count);
    free(addresses);
}
