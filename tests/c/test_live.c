/* Tests detection on this machine. The variable EXPECT lists the CPU features that must be found. A
 * feature with a leading "-" must be absent. */
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "detect/machine.h"
#include "detect/nvml.h"
#include "os/files.h"
#include "os/process.h"

static void check_features(const hw_features *features) {
    hw_text expected = hw_text_of(getenv("EXPECT")), word;
    while (hw_text_word(&expected, &word)) {
        char name[32];
        bool wanted = !hw_text_skip(&word, "-");
        hw_text_copy(word, name, sizeof name);
        check(hw_features_has(features, name) == wanted, name, __FILE__, __LINE__);
    }
}

static void check_cpu(hw_root *root) {
    hw_cpu cpu;
    hw_detect_cpu(root, NULL, &cpu);
    printf("%s, %s, %d CPUs\n", cpu.arch, cpu.name, (int)cpu.logical);
    CHECK(cpu.arch[0] && cpu.logical >= 1 && cpu.physical <= cpu.logical);
    CHECK(hw_cpu_usable(&cpu) >= 1 && hw_cpu_usable(&cpu) <= cpu.logical);
    check_features(&cpu.features);
    hw_cpu_free(&cpu);
}

/* `path` is this repository's csrc folder. */
static void check_folder(const char *path) {
    hw_root root;
    hw_idset ids;
    CHECK(hw_os_open_root(&root, path) == HW_OK);
    CHECK(hw_text_contains(hw_root_read(&root, "base/status.h"), "HW_BASE_STATUS_H"));
    CHECK(!hw_root_read(&root, "absent").data && root.status == HW_ABSENT);
    CHECK(!hw_root_read(&root, "base").data);
    CHECK(!hw_root_read(&root, "../setup.py").data && !hw_root_read(&root, "..\\setup.py").data);
    CHECK(!hw_root_numbered(&root, &ids, "", "base") && root.status == HW_OK);
    hw_root_close(&root);
    CHECK(hw_os_open_root(&root, "no such folder") == HW_ABSENT);
}

int main(void) {
    hw_root root;
    CHECK(hw_os_open_root(&root, NULL) == HW_OK);
    check_cpu(&root);
    hw_memory memory = hw_detect_memory(&root, false);
    CHECK(memory.usable > 0 && memory.usable <= memory.total && memory.available <= memory.total);
    hw_root_close(&root);

    char reason[256] = "";
    CHECK(!hw_library_open("no-such-library", reason, sizeof reason) && strstr(reason, "no-such"));
    CHECK(hw_nvml_start("no-such-library") == HW_NO_LIBRARY);
    check_folder("csrc");
    return check_result();
}
