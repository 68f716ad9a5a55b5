#include "cuda/runtime.h"

#include "os/atomic.h"
#include "os/process.h"
#include "os/thread.h"

#define DRIVER_LIBRARY (HW_OS == HW_WINDOWS ? "nvcuda.dll" : "libcuda.so.1")
#define OLDEST_MAJOR 12
#define NEWEST_MAJOR 13

hw_cuda_api hw_cuda;

static hw_mutex lock = HW_MUTEX_INIT;
static int driver_version;
static hw_atomic runtime_open, started, forked, gpu_count;

bool hw_cuda_check(hw_cuda_result result, const char *function, hw_error *error) {
    if (result == 0)
        return true;
    hw_cuda.cudaGetLastError();
    return hw_fail(error, result == HW_CUDA_OUT_OF_MEMORY ? HW_ERROR_GPU_FULL : HW_ERROR_DEVICE,
                   "%s failed: %s (CUDA error %u)", function, hw_cuda.cudaGetErrorString(result),
                   result);
}

static hw_function resolve(void *library, const char *name, const char **missing) {
    hw_function function = hw_library_function(library, name);
    if (!function && !*missing)
        *missing = name;
    return function;
}

// NOLINTBEGIN(bugprone-macro-parentheses): a type name
#define RESOLVE(result, name, parameters)                                                          \
    hw_cuda.name = (result(*) parameters)resolve(library, #name, &missing);
// NOLINTEND(bugprone-macro-parentheses)

static bool open_driver(hw_error *error) {
    if (driver_version)
        return true;
    char reason[256];
    void *library = hw_library_open(DRIVER_LIBRARY, reason, sizeof reason);
    if (!library)
        return hw_fail(error, HW_ERROR_DEVICE, "no NVIDIA driver is installed (%s)", reason);
    const char *missing = NULL;
    HW_CUDA_CONTEXT_FUNCTIONS(RESOLVE)
    if (missing)
        return hw_fail(error, HW_ERROR_DEVICE, "the NVIDIA driver lacks %s; update it", missing);
    int version = 0;
    hw_cuda_result result = hw_cuda.cuDriverGetVersion(&version);
    if (result == HW_CUDA_STUB_LIBRARY)
        return hw_fail(error, HW_ERROR_DEVICE,
                       "no NVIDIA driver is loaded: %s is the CUDA toolkit's stub", DRIVER_LIBRARY);
    if (result != 0 || version < 1000)
        return hw_fail(error, HW_ERROR_DEVICE, "the NVIDIA driver is unusable (CUDA error %u)",
                       result);
    driver_version = version;
    return true;
}

static void note_fork(void) {
    hw_atomic_store(&forked, hw_atomic_load(&started));
}

static bool open_runtime(const char *name, hw_error *error) {
    if (hw_atomic_load(&runtime_open))
        return true;
    char reason[256];
    void *library = hw_library_open(name, reason, sizeof reason);
    if (!library)
        return hw_fail(error, HW_ERROR_DEVICE, "%s", reason);
    const char *missing = NULL;
    HW_CUDA_RUNTIME_FUNCTIONS(RESOLVE)
    if (missing)
        return hw_fail(error, HW_ERROR_DEVICE, "%s is not a CUDA runtime: it lacks %s", name,
                       missing);
    int version = 0;
    if (!HW_CUDA(error, cudaRuntimeGetVersion, &version))
        return false;
    int major = version / 1000;
    if (major < OLDEST_MAJOR || major > NEWEST_MAJOR)
        return hw_fail(error, HW_ERROR_DEVICE, "%s is CUDA %d, not %d or %d", name, major,
                       OLDEST_MAJOR, NEWEST_MAJOR);
    if (major > driver_version / 1000)
        return hw_fail(error, HW_ERROR_DEVICE,
                       "%s is CUDA %d, and the NVIDIA driver supports CUDA %d at most", name, major,
                       driver_version / 1000);
    hw_process_after_fork(note_fork);
    hw_atomic_store(&runtime_open, 1);
    return true;
}

bool hw_runtime_is_loaded(const char *library) {
    return hw_library_loaded(library) != NULL;
}

int hw_driver_open(hw_error *error) {
    if (!hw_runtime_refuse_fork(error))
        return 0;
    hw_mutex_lock(&lock);
    int major = open_driver(error) ? driver_version / 1000 : 0;
    hw_mutex_unlock(&lock);
    return major;
}

bool hw_runtime_open(const char *library, hw_error *error) {
    if (!hw_driver_open(error))
        return false;
    hw_mutex_lock(&lock);
    bool ok = open_runtime(library, error);
    hw_mutex_unlock(&lock);
    return ok;
}

void hw_runtime_expect_start(void) {
    hw_atomic_store(&started, 1);
}

static bool explain_start_failure(hw_cuda_result result, hw_error *error) {
    hw_cuda_check(result, "cudaGetDeviceCount", error);
    hw_error cause = *error;
    const char *meaning = "CUDA does not start";
    if (result == HW_CUDA_NO_DEVICE)
        meaning = "no NVIDIA GPU is visible (see hwcfg.gpu_problems())";
    else if (result == HW_CUDA_INSUFFICIENT_DRIVER)
        meaning = "the NVIDIA driver is too old for this CUDA runtime";
    else if (result == HW_CUDA_NOT_INITIALIZED)
        meaning = "CUDA does not start, as happens in a fork of a process that has used it";
    return hw_fail(error, HW_ERROR_DEVICE, "%s: %s", meaning, cause.message);
}

bool hw_runtime_start(int *gpus, hw_error *error) {
    if (!hw_runtime_refuse_fork(error))
        return false;
    *gpus = (int)hw_atomic_load(&gpu_count);
    if (*gpus > 0)
        return true;
    if (!hw_atomic_load(&runtime_open))
        return hw_fail(error, HW_ERROR_DEVICE, "no CUDA runtime is loaded");
    hw_runtime_expect_start();
    hw_cuda_result result = hw_cuda.cudaGetDeviceCount(gpus);
    if (result != 0 || *gpus <= 0)
        return explain_start_failure(result ? result : HW_CUDA_NO_DEVICE, error);
    hw_atomic_store(&gpu_count, *gpus);
    return true;
}

bool hw_runtime_forked(void) {
    return hw_atomic_load(&forked) != 0;
}

bool hw_runtime_refuse_fork(hw_error *error) {
    return !hw_runtime_forked() ||
           hw_fail(error, HW_ERROR_DEVICE,
                   "CUDA cannot be used in a fork of a process that has used it; "
                   "start workers with the 'spawn' or 'forkserver' method");
}
