/* Tests the file reader with this platform's real system calls. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "check.h"
#include "io/host_read.h"
#include "os/process.h"

#define SIZE (9 * HW_MIB + 123)
#define ROOM (10 * HW_MIB)

static char path[1024];
static char *contents, *memory;

static bool save(size_t size) {
    FILE *out = fopen(path, "wb");
    if (!out)
        return false;
    bool written = fwrite(contents, 1, size, out) == size;
    return fclose(out) == 0 && written;
}

static bool read_range(hw_file_range range, hw_progress *progress, hw_error *error) {
    memset(memory, 0, ROOM);
    return hw_read_to_host((hw_read_request){&range, 1, progress}, 4, error);
}

static void test_ranges(hw_file *file) {
    hw_error error;
    hw_progress progress = {0};
    size_t padded = hw_round_up(SIZE, HW_DIRECT_BLOCK);
    CHECK(read_range((hw_file_range){file, 0, padded, memory}, &progress, &error));
    CHECK(memcmp(memory, contents, SIZE) == 0);
    CHECK(hw_atomic_load(&progress.bytes_done) == (int64_t)padded);

    CHECK(read_range((hw_file_range){file, 4097, 5 * HW_MIB, memory + 3}, &progress, &error));
    CHECK(memcmp(memory + 3, contents + 4097, 5 * HW_MIB) == 0);
    CHECK(memory[2] == 0 && memory[3 + 5 * HW_MIB] == 0);

    hw_atomic_store(&progress.cancelled, 1);
    CHECK(!read_range((hw_file_range){file, 0, SIZE, memory}, &progress, &error));
    CHECK(error.kind == HW_ERROR_IO && error.code == ECANCELED);
}

/* Forces direct I/O, which the reader would not choose for a file that was just written. */
static void test_merged_chunks(hw_file *file) {
    hw_file_range ranges[] = {
        {file, 10, 90, memory},
        {file, 100, 20000, memory + 90},
        {file, SIZE - 7, 7, memory + 20090},
    };
    hw_progress progress = {0};
    hw_read_queue queue;
    hw_read_queue_init(&queue, (hw_read_request){ranges, 3, &progress}, 8192, true);
    hw_error error;
    int chunks = 0;
    hw_file_use use;
    CHECK(hw_file_begin(file, &use, &error));
    bool direct = use.handles.direct != HW_NO_HANDLE;
    for (hw_chunk chunk; hw_read_queue_take(&queue, &chunk); chunks++) {
        const char *bytes = hw_chunk_read(&chunk, &use, direct, memory + HW_MIB, &error);
        for (size_t i = 0; bytes && i < chunk.count; i++) {
            hw_file_range part = hw_chunk_part(&chunk, i);
            memcpy(part.to, bytes + (part.offset - chunk.offset), part.size);
        }
    }
    hw_file_end(&use);
    CHECK(hw_read_queue_finish(&queue, &error) && chunks == 4);
    CHECK(!hw_atomic_load(&file->direct_failed));
    CHECK(memcmp(memory, contents + 10, 20090) == 0);
    CHECK(memcmp(memory + 20090, contents + SIZE - 7, 7) == 0);
}

static void test_limit(hw_file *file) {
    hw_file_range range = {file, 0, SIZE, memory};
    hw_progress progress = {.limit = {3 * HW_MIB}};
    hw_read_queue queue;
    hw_read_queue_init(&queue, (hw_read_request){&range, 1, &progress}, 8 * HW_MIB, false);
    hw_chunk chunk;
    CHECK(hw_read_queue_take(&queue, &chunk) && chunk.size == 2 * HW_MIB);
    hw_atomic_store(&progress.limit, 6 * HW_MIB);
    CHECK(hw_read_queue_take(&queue, &chunk) && chunk.size == 4 * HW_MIB);
    hw_atomic_store(&progress.cancelled, 1);
    hw_error error;
    CHECK(!hw_read_queue_take(&queue, &chunk) && !hw_read_queue_finish(&queue, &error));
}

static void test_shrinking(hw_file *file) {
    hw_error error;
    hw_progress progress = {0};
    CHECK(save(HW_MIB));
    CHECK(!read_range((hw_file_range){file, 0, SIZE, memory}, &progress, &error));
    CHECK(error.kind == HW_ERROR_BAD_FILE &&
          strstr(error.message, file->released ? "changed" : "shrank"));
    CHECK(!read_range((hw_file_range){file, 0, 100, memory}, &progress, &error));
    CHECK(error.kind == HW_ERROR_BAD_FILE && strstr(error.message, "changed"));
}

int main(void) {
    const char *folder = getenv("TEMP") ? getenv("TEMP") : "/tmp";
    snprintf(path, sizeof path, "%s/hwcfg-reader-%lld", folder, (long long)hw_process_id());
    contents = hw_pages_allocate(ROOM, true);
    memory = hw_pages_allocate(ROOM, true);
    for (size_t i = 0; i < SIZE; i++)
        contents[i] = (char)(1 + i % 101 + (i >> 12) % 23);

    hw_error error;
    CHECK(!hw_file_open(path, true, &error) && error.kind == HW_ERROR_IO && error.code == ENOENT);
    for (int round = 0; round < 4; round++) {
        bool direct = round & 1, released = round & 2;
        hw_file *file = save(SIZE) ? hw_file_open(path, direct, &error) : NULL;
        CHECK(file && file->opened.size == SIZE);
        if (!file)
            break;
        if (released)
            hw_file_release(file);
        test_ranges(file);
        test_limit(file);
        test_merged_chunks(file);
        test_shrinking(file);
        hw_file_close(file);
    }
    remove(path);
    return check_result();
}
