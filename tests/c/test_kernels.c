/* Checks that every read kernel that this CPU supports reads each byte once per pass. */
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "detect/features.h"
#include "os/process.h"
#include "probe/kernel.h"

#define BLOCKS 13
#define SIZE (BLOCKS * HW_READ_BLOCK)

/* With one byte set and all others zero, the sum shows whether and how often that byte was read.
 * A block on either side of the buffer must not count. */
static bool reads_each_byte(const hw_kernel *kernel, char *around, size_t stride, size_t passes) {
    bool right = true;
    for (size_t at = 0; at < SIZE + 2 * HW_READ_BLOCK; at++) {
        uint64_t word;
        around[at] = 1;
        memcpy(&word, around + at / 8 * 8, 8);
        bool inside = at >= HW_READ_BLOCK && at < HW_READ_BLOCK + SIZE;
        uint64_t sum = kernel->read(around + HW_READ_BLOCK, SIZE, stride, passes);
        right = right && sum == (inside ? word * passes : 0);
        around[at] = 0;
    }
    return right;
}

static void check_kernel(const hw_kernel *kernel) {
    char *around = hw_pages_allocate(SIZE + 2 * HW_READ_BLOCK, false);
    if (!around)
        abort();
    /* The strides cover one stream, streams of unequal length, and the whole buffer or more. */
    const size_t strides[] = {1, 2, 3, 7, BLOCKS, BLOCKS + 2};
    for (size_t i = 0; i < sizeof strides / sizeof *strides; i++)
        CHECK(reads_each_byte(kernel, around, strides[i] * HW_READ_BLOCK, 1 + i % 3));

    memset(around, 0xff, SIZE); /* a sum must carry between bytes, but not between words */
    CHECK(kernel->read(around, SIZE, HW_READ_BLOCK, 2) == 0 - (uint64_t)(2 * SIZE / 8));
    CHECK(kernel->read(around, SIZE, HW_READ_BLOCK, 0) == 0);
    hw_pages_free(around, SIZE + 2 * HW_READ_BLOCK);
}

static bool offered(const hw_features *features, const char *name) {
    const hw_kernel *kernel;
    for (size_t i = 0; (kernel = hw_kernel_at(features, i)) != NULL; i++) {
        if (strcmp(kernel->name, name) == 0)
            return true;
    }
    return false;
}

int main(void) {
    hw_features live = hw_detect_live_features(), none = {0};
    const hw_kernel *kernel;
    for (size_t i = 0; (kernel = hw_kernel_at(&live, i)) != NULL; i++) {
        printf("kernel %s\n", kernel->name);
        check_kernel(kernel);
    }
    CHECK(offered(&live, "portable"));
    CHECK(offered(&live, "avx512") == hw_features_has(&live, "avx512f"));
    CHECK(offered(&live, "avx2") == hw_features_has(&live, "avx2"));
#if defined(HW_X86_64)
    CHECK(offered(&live, "sse2"));
#elif defined(HW_ARM64)
    CHECK(offered(&live, "neon"));
#endif
    CHECK(offered(&none, "portable") && hw_kernel_at(&none, 1) == NULL);
    return check_result();
}
