#include "decode/cpuid.h"

#include "base/status.h"

/* The first leaf of each range comes before the others, since it gives the range's end. */
static const struct {
    uint32_t leaf, subleaves;
} USED[] = {
    {0x0, 1},        {0x1, 1},        {0x4, 8},        {0x7, 2},        {0xd, 2},
    {0x16, 1},       {0x24, 1},       {0x40000000, 1}, {0x40000003, 1}, {0x80000000, 1},
    {0x80000001, 1}, {0x80000002, 1}, {0x80000003, 1}, {0x80000004, 1}, {0x80000005, 1},
    {0x80000006, 1}, {0x8000001d, 8},
};

static const uint32_t *find(const hw_cpuid *cpuid, uint32_t leaf, uint32_t subleaf) {
    for (int i = 0; i < cpuid->count; i++)
        if (cpuid->leaves[i].leaf == leaf && cpuid->leaves[i].subleaf == subleaf)
            return cpuid->leaves[i].registers;
    return NULL;
}

/* Past the end of a range, Intel's CPUs repeat their highest leaf instead of answering zeros. */
static bool in_range(const hw_cpuid *cpuid, uint32_t leaf) {
    uint32_t first = leaf & 0xffff0000;
    const uint32_t *range = find(cpuid, first, 0);
    return leaf == first || (range && leaf <= range[HW_EAX]);
}

const uint32_t *hw_cpuid_get(const hw_cpuid *cpuid, uint32_t leaf, uint32_t subleaf) {
    static const uint32_t zeros[4];
    const uint32_t *registers = in_range(cpuid, leaf) ? find(cpuid, leaf, subleaf) : NULL;
    return registers ? registers : zeros;
}

void hw_cpuid_collect(hw_cpuid *cpuid, hw_cpuid_source *source) {
    cpuid->count = 0;
    for (size_t i = 0; i < HW_COUNT(USED); i++) {
        for (uint32_t sub = 0; sub < USED[i].subleaves && in_range(cpuid, USED[i].leaf); sub++) {
            hw_cpuid_leaf entry = {.leaf = USED[i].leaf, .subleaf = sub};
            const uint32_t *answer = entry.registers;
            source(entry.leaf, sub, entry.registers);
            if ((answer[0] | answer[1] | answer[2] | answer[3]) == 0)
                break;
            cpuid->leaves[cpuid->count++] = entry;
        }
    }
}

static bool is_used(const hw_cpuid_leaf *entry) {
    for (size_t i = 0; i < HW_COUNT(USED); i++)
        if (USED[i].leaf == entry->leaf)
            return entry->subleaf < USED[i].subleaves;
    return false;
}

static bool parse_hex(hw_text word, uint32_t *value) {
    int64_t number = hw_text_number(word);
    *value = (uint32_t)number;
    return number >= 0 && number <= UINT32_MAX;
}

/* "0x00000007 0x00: eax=0x00000000 ebx=0x219c07ab ecx=0x0040069c edx=0x00000010" */
static bool parse_line(hw_text line, hw_cpuid_leaf *entry) {
    static const char *const names[] = {"eax", "ebx", "ecx", "edx"};
    hw_text head, word, name;
    if (!hw_text_split(&line, ':', &head) || !hw_text_word(&head, &word) ||
        !parse_hex(word, &entry->leaf) || !parse_hex(head, &entry->subleaf))
        return false;
    for (int i = 0; i < 4; i++) {
        /* A register with fewer than eight digits means that the file was truncated. */
        if (!hw_text_word(&line, &word) || !hw_text_split(&word, '=', &name) ||
            !hw_text_equals_any_case(name, names[i]) || word.size != sizeof "0x12345678" - 1 ||
            !parse_hex(word, &entry->registers[i]))
            return false;
    }
    return true;
}

bool hw_cpuid_parse(hw_cpuid *cpuid, hw_text dump) {
    cpuid->count = 0;
    hw_text_skip(&dump, HW_BYTE_ORDER_MARK);
    for (hw_text line; hw_text_split(&dump, '\n', &line);) {
        hw_cpuid_leaf entry;
        if (!parse_line(line, &entry) || !is_used(&entry))
            continue;
        if (!find(cpuid, entry.leaf, entry.subleaf))
            cpuid->leaves[cpuid->count++] = entry;
        else if (entry.leaf == 0)
            break; /* the second CPU */
    }
    if (!find(cpuid, 0, 0))
        cpuid->count = 0;
    return cpuid->count > 0;
}
