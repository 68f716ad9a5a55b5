#include "decode/kfd.h"
#include "detect/gpus.h"
#include "detect/nvml.h"
#include "os/platform.h"
#include "os/process.h"

static bool nvidia_installed(void) {
    char name[HW_MAX_PATH], reason[256];
    for (int attempt = 0; hw_nvml_candidate(attempt, name); attempt++)
        if (hw_library_open(name, reason, sizeof reason))
            return true;
    /* Older Jetsons have CUDA and no NVML. */
    return hw_cuda_driver_check() != HW_NO_LIBRARY;
}

hw_gpu_vendors hw_find_gpu_vendors(hw_root *root) {
    if (HW_OS == HW_MACOS)
        return (hw_gpu_vendors){.count = 1, .names = {"apple"}};
    hw_gpu_vendors found = {0};
    if (nvidia_installed())
        found.names[found.count++] = "nvidia";
    if (hw_kfd_loaded(root))
        found.names[found.count++] = "amd";
    return found;
}
