#include "detect/backends.h"

#include <stdio.h>
#include <string.h>

#include "os/files.h"

static bool join(char path[HW_MAX_PATH], const char *folder, const char *name) {
    int length = snprintf(path, HW_MAX_PATH, "%s/%s", folder, name);
    return length > 0 && length < HW_MAX_PATH;
}

/* sys.path always has these two parts of the standard library, which contain no other packages. */
static bool is_stdlib_only(const char *folder) {
    const char *extension = strrchr(folder, '.');
    return (extension && strcmp(extension, ".zip") == 0) || strstr(folder, "/lib-dynload");
}

/* torch/version.py has lines such as "cuda: Optional[str] = '13.0'" and "hip = None". */
static bool names_a_toolkit(hw_text line, bool or_cuda) {
    bool is_toolkit = hw_text_skip(&line, "hip") || hw_text_skip(&line, "xpu") ||
                      (or_cuda && hw_text_skip(&line, "cuda"));
    hw_text annotation;
    return is_toolkit && hw_text_split(&line, '=', &annotation) &&
           !hw_text_equals(hw_text_trim(line), "None");
}

bool hw_folder_has_backend(const char *folder, bool or_cuda) {
#define NAME(package, kind) package,
    static const char *const packages[] = {HW_BACKEND_PACKAGES(NAME)};
#undef NAME
    if (is_stdlib_only(folder))
        return false;
    char path[HW_MAX_PATH], buffer[4096];
    for (size_t i = 0; i < HW_COUNT(packages); i++)
        if (join(path, folder, packages[i]) && hw_os_exists(path))
            return true;
    if (!join(path, folder, "torch/version.py"))
        return false;
    hw_text lines = hw_os_read_start(path, buffer, sizeof buffer), line;
    while (hw_text_split(&lines, '\n', &line))
        if (names_a_toolkit(line, or_cuda))
            return true;
    return false;
}
