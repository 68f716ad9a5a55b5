#include "decode/torch_archs.h"

#include <stdlib.h>
#include <string.h>

#define CHUNK_BYTES ((size_t)64 << 10)
#define BLOCK_BYTES 1024
#define MAX_SCAN_BYTES ((uint64_t)256 << 20)

/* A 64-bit little-endian ELF file, as in the System V ABI. */
enum {
    ELF_HEADER_BYTES = 64,
    ELF_SECTIONS_OFFSET = 40,
    ELF_SECTION_COUNT = 60,
    ELF_NAMES_INDEX = 62,
    SECTION_BYTES = 64,
    SECTION_OFFSET = 24,
    SECTION_SIZE = 32,
    MAX_SECTIONS = 128
};

typedef struct {
    uint64_t offset, size;
} span;

static uint64_t little_endian(const char *bytes, int size) {
    uint64_t value = 0;
    while (size-- > 0)
        value = value << 8 | (unsigned char)bytes[size];
    return value;
}

static bool read_exactly(const hw_binary_file *file, uint64_t offset, char *buffer, size_t size) {
    return offset <= INT64_MAX / 2 && file->read(file->context, offset, buffer, size) == size;
}

/* Locates .rodata, which is about 1 MB of the 30 MB library. A file that is not ELF is searched
 * from its start. */
static span find_constants(const hw_binary_file *file) {
    const span whole = {0, MAX_SCAN_BYTES};
    char header[ELF_HEADER_BYTES], sections[MAX_SECTIONS * SECTION_BYTES], name[sizeof ".rodata"];
    if (!read_exactly(file, 0, header, sizeof header) || memcmp(header, "\177ELF\2\1", 6) != 0)
        return whole;
    size_t count = (size_t)little_endian(header + ELF_SECTION_COUNT, 2);
    size_t names_index = (size_t)little_endian(header + ELF_NAMES_INDEX, 2);
    uint64_t table = little_endian(header + ELF_SECTIONS_OFFSET, 8);
    if (count > MAX_SECTIONS || names_index >= count ||
        !read_exactly(file, table, sections, count * SECTION_BYTES))
        return whole;
    uint64_t names = little_endian(sections + names_index * SECTION_BYTES + SECTION_OFFSET, 8);
    for (const char *at = sections; at < sections + count * SECTION_BYTES; at += SECTION_BYTES) {
        span found = {little_endian(at + SECTION_OFFSET, 8), little_endian(at + SECTION_SIZE, 8)};
        if (found.offset <= INT64_MAX / 2 && found.size <= MAX_SCAN_BYTES &&
            read_exactly(file, names + little_endian(at, 4), name, sizeof name) &&
            memcmp(name, ".rodata", sizeof name) == 0)
            return found;
    }
    return whole;
}

/* "sm_90a", "compute_120", "gfx90a:xnack-", "gfx11-generic" or "amdgcnspirv". */
static bool is_arch(hw_text word) {
    if (hw_text_equals(word, "amdgcnspirv"))
        return true;
    if (!hw_text_skip(&word, "sm_") && !hw_text_skip(&word, "compute_") &&
        !hw_text_skip(&word, "gfx"))
        return false;
    if (word.size < 2 || word.data[0] < '1' || word.data[0] > '9')
        return false;
    for (size_t i = 0; i < word.size; i++)
        if (!strchr("0123456789abcdefghijklmnopqrstuvwxyz:+-", word.data[i]))
            return false;
    return true;
}

/* How many architectures the string names; 0 if it holds anything else. */
static int count_archs(hw_text string) {
    int count = 0;
    for (hw_text word; hw_text_split(&string, ' ', &word); count += word.size > 0)
        if (word.size > 0 && !is_arch(word))
            return 0;
    return count;
}

/* Code that tests for one architecture leaves that name in the binary, so a list of several names
 * scores higher than a single name. If two different strings have the best score, the result is
 * ambiguous. */
typedef struct {
    char *list;
    int score;
    bool ambiguous;
} best_match;

static void consider_string(best_match *best, const char *start) {
    const char *end = memchr(start, '\0', HW_MAX_ARCH_LIST);
    if (!end)
        return;
    int count = count_archs((hw_text){start, (size_t)(end - start)});
    int score = count > 1 ? 2 : count;
    if (score > best->score) {
        memcpy(best->list, start, (size_t)(end - start) + 1);
        *best = (best_match){best->list, score, false};
    } else if (score > 0 && score == best->score && strcmp(best->list, start) != 0) {
        best->ambiguous = true;
    }
}

/* Whether the bytes at `at` could start a list of architectures. This has no branches, so that the
 * compiler can vectorise the loop that calls it. */
static inline unsigned char may_start_arch_list(const char *at) {
    int sm = (at[0] == 's') & (at[1] == 'm'), gfx = (at[0] == 'g') & (at[1] == 'f');
    int compute = (at[0] == 'c') & (at[7] == '_');
    return (unsigned char)(((signed char)at[-1] < ' ') & (sm | gfx | compute));
}

static void scan_block(best_match *best, const char *block) {
    unsigned char marks[BLOCK_BYTES];
    for (size_t i = 0; i < BLOCK_BYTES; i++)
        marks[i] = may_start_arch_list(block + i);
    const unsigned char *end = marks + BLOCK_BYTES;
    for (const unsigned char *at = marks; (at = memchr(at, 1, (size_t)(end - at))) != NULL; at++)
        consider_string(best, block + (at - marks));
}

bool hw_decode_torch_archs(const hw_binary_file *file, char list[HW_MAX_ARCH_LIST]) {
    /* The byte before a chunk, the chunk, and the rest of a string that starts at its end. */
    const size_t room = CHUNK_BYTES + HW_MAX_ARCH_LIST;
    char *buffer = malloc(1 + room);
    if (!buffer)
        return false;
    char *chunk = buffer + 1;
    buffer[0] = list[0] = '\0';
    best_match best = {list, 0, false};
    span constants = find_constants(file);
    for (uint64_t done = 0; done < constants.size; done += CHUNK_BYTES) {
        uint64_t left = constants.size - done;
        size_t wanted = left < room ? (size_t)left : room;
        size_t size = file->read(file->context, constants.offset + done, chunk, wanted);
        /* The padding is not zeros, because those would terminate a string that is truncated in the
         * file. */
        memset(chunk + size, 0xFF, room - size);
        for (size_t at = 0; at < size && at < CHUNK_BYTES; at += BLOCK_BYTES)
            scan_block(&best, chunk + at);
        if (size <= CHUNK_BYTES)
            break;
        buffer[0] = chunk[CHUNK_BYTES - 1];
    }
    free(buffer);
    return best.score > 0 && !best.ambiguous;
}
