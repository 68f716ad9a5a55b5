/* Calls the fuzzer's entry point on each named file, for compilers without libFuzzer. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "c/check.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int main(int count, char **paths) {
    static uint8_t contents[1 << 16];
    for (int i = 1; i < count; i++) {
        FILE *file = fopen(paths[i], "rb");
        if (!file)
            return 2;
        size_t size = fread(contents, 1, sizeof contents, file);
        fclose(file);
        uint8_t *exact = malloc(size ? size : 1);
        CHECK(exact && LLVMFuzzerTestOneInput(memcpy(exact, contents, size), size) == 0);
        free(exact);
    }
    return check_result();
}
