#include "detect/nvml.h"

#include <stdio.h>
#include <stdlib.h>

#include "os/atomic.h"
#include "os/platform.h"
#include "os/process.h"
#include "os/thread.h"

typedef struct {
    void *library;
    HW_NVML_FUNCTIONS(HW_DECLARE_FUNCTION)
} nvml_api;

/* A function that the library lacks fails like any other call. */
#define CALL(name, ...) (nvml.name ? nvml.name(__VA_ARGS__) : HW_NVML_FUNCTION_NOT_FOUND)

/* `nvml` is written once, under the lock, before `started_in` is first set to a process id. */
static nvml_api nvml;
static hw_atomic started_in, starts;
static hw_mutex lock = HW_MUTEX_INIT;

static void after_fork(void) {
    hw_mutex_init(&lock);
}

static bool started(void) {
    return hw_atomic_load(&started_in) == hw_process_id();
}

static bool load(const char *name, nvml_api *api) {
    char reason[256];
    void *library = hw_library_open(name, reason, sizeof reason);
    if (!library)
        return false;
    api->library = library;
    HW_NVML_FUNCTIONS(HW_LOAD_FUNCTION)
    return api->nvmlInit_v2 && api->nvmlDeviceGetCount_v2 && api->nvmlDeviceGetHandleByIndex_v2;
}

bool hw_nvml_candidate(int attempt, char name[HW_MAX_PATH]) {
    if (HW_OS == HW_MACOS || attempt > 1)
        return false;
    if (HW_OS == HW_LINUX) {
        /* Under WSL2 a distribution's own NVML can shadow the one that works. */
        snprintf(name, HW_MAX_PATH, "%slibnvidia-ml.so.1", attempt ? "/usr/lib/wsl/lib/" : "");
    } else if (attempt == 0) {
        snprintf(name, HW_MAX_PATH, "nvml.dll");
    } else {
        const char *programs = getenv("ProgramW6432");
        if (!programs)
            return false;
        snprintf(name, HW_MAX_PATH, "%s\\NVIDIA Corporation\\NVSMI\\nvml.dll", programs);
    }
    return true;
}

/* NVML's state does not survive a fork, so a child initialises it again. The lock is not held
 * during NVML calls, which can hang. NVML reference-counts its initialisation, so it is safe for
 * racing threads to each call nvmlInit. */
int hw_nvml_start(const char *name) {
    if (hw_atomic_add(&starts, 1) == 1)
        hw_process_after_fork(after_fork);
    if (started())
        return 0;
    hw_mutex_lock(&lock);
    nvml_api api = nvml;
    hw_mutex_unlock(&lock);
    if (!api.library && !load(name, &api))
        return HW_NO_LIBRARY;
    int code = api.nvmlInit_v2();
    if (code != 0)
        return code;
    hw_mutex_lock(&lock);
    if (!nvml.library)
        nvml = api;
    hw_atomic_store(&started_in, hw_process_id());
    hw_mutex_unlock(&lock);
    return 0;
}

void *hw_nvml_library(void) {
    return started() ? nvml.library : NULL;
}

int hw_nvml_card(unsigned index, hw_nvml_device *device) {
    return started() ? CALL(nvmlDeviceGetHandleByIndex_v2, index, device) : HW_NVML_UNINITIALIZED;
}

hw_gpu_fault hw_nvml_fault(int code) {
    switch (code) {
    case 0:
        return HW_FAULT_NONE;
    case HW_NO_LIBRARY:
        return HW_FAULT_NO_LIBRARY;
    case HW_NVML_NO_PERMISSION:
        return HW_FAULT_FORBIDDEN;
    case HW_NVML_DRIVER_NOT_LOADED:
        return HW_FAULT_NO_DRIVER;
    case HW_NVML_GPU_IS_LOST:
        return HW_FAULT_LOST;
    case HW_NVML_VERSION_MISMATCH:
        return HW_FAULT_VERSION_MISMATCH;
    default:
        return HW_FAULT_OTHER;
    }
}

/* Empties text that a failed call may have half written. Returns the code. */
static int finish_text(int code, char *text, size_t capacity) {
    text[code == 0 ? capacity - 1 : 0] = '\0';
    return code;
}

#define READ_TEXT(name, device, text)                                                              \
    finish_text(CALL(name, device, text, sizeof(text)), text, sizeof(text))

static int read_memory(hw_nvml_device device, bool subtract_reserved, hw_gpu *gpu) {
    hw_nvml_memory_v2 memory = {.version = HW_NVML_MEMORY_V2};
    int code = CALL(nvmlDeviceGetMemoryInfo_v2, device, &memory);
    if (code != 0) {
        /* Drivers too old for the _v2 call already leave the reserved memory out of the total. */
        hw_nvml_memory first = {0};
        code = CALL(nvmlDeviceGetMemoryInfo, device, &first);
        memory = (hw_nvml_memory_v2){.total = first.total, .free = first.free};
    }
    /* A real driver's total is reserved + used + free. HAMi replaces total, used and free with the
     * container's share but leaves `reserved` unchanged, and CUDA then reports the whole share. */
    if (!subtract_reserved || memory.used + memory.free == memory.total)
        memory.reserved = 0;
    if (code == 0 && memory.reserved < memory.total && memory.total <= INT64_MAX) {
        unsigned long long total = memory.total - memory.reserved;
        gpu->total_bytes = (int64_t)total;
        if (memory.free <= memory.total)
            gpu->free_bytes = (int64_t)(memory.free < total ? memory.free : total);
    }
    return code;
}

/* CUDA's total excludes the driver's reserved memory, except under WDDM, which Windows and WSL2
 * use. */
static bool total_excludes_reserve(hw_nvml_device device) {
    unsigned current, pending;
    return CALL(nvmlDeviceGetDriverModel, device, &current, &pending) != 0 ||
           current != HW_NVML_DRIVER_WDDM;
}

/* Whether a code is a real failure, as opposed to a value that is merely unavailable. */
static bool is_failure(int code) {
    return code != 0 && code != HW_NVML_NOT_SUPPORTED && code != HW_NVML_NO_PERMISSION &&
           code != HW_NVML_FUNCTION_NOT_FOUND;
}

static void read_card(hw_root *root, hw_nvml_device device, hw_gpu *gpu) {
    int name_code = READ_TEXT(nvmlDeviceGetName, device, gpu->name);
    int uuid_code = READ_TEXT(nvmlDeviceGetUUID, device, gpu->uuid);
    int memory_code = read_memory(device, total_excludes_reserve(device), gpu);
    if (name_code == HW_NVML_GPU_IS_LOST || uuid_code == HW_NVML_GPU_IS_LOST ||
        memory_code == HW_NVML_GPU_IS_LOST)
        gpu->error = HW_NVML_GPU_IS_LOST;
    else if (name_code == HW_NVML_NO_PERMISSION && uuid_code == HW_NVML_NO_PERMISSION)
        gpu->error = HW_NVML_NO_PERMISSION;
    else if (is_failure(name_code) && is_failure(uuid_code))
        gpu->error = name_code;

    /* Integrated GPUs report no memory, but that is only a hint. hw_gpu_set_nvidia_arch settles it
     * for the architectures known to be integrated. */
    gpu->unified_memory = memory_code == HW_NVML_NOT_SUPPORTED ? HW_UNKNOWN : false;
    int major, minor;
    if (CALL(nvmlDeviceGetCudaComputeCapability, device, &major, &minor) == 0)
        hw_gpu_set_nvidia_arch(gpu, major, minor);
    unsigned lanes;
    if (CALL(nvmlDeviceGetNumGpuCores, device, &lanes) == 0)
        hw_gpu_set_nvidia_units(gpu, lanes);

    hw_nvml_pci pci;
    if (CALL(nvmlDeviceGetPciInfo_v3, device, &pci) == 0) {
        hw_gpu_set_address(gpu, root, pci.domain, pci.bus, pci.device, 0);
        gpu->device_id = pci.pciDeviceId >> 16;
    }
    unsigned mode, pending;
    gpu->mig_mode =
        CALL(nvmlDeviceGetMigMode, device, &mode, &pending) == 0 && mode == HW_NVML_MIG_ENABLED;
}

static void add_slices(hw_nvml_device device, const hw_gpu *card, hw_gpu_list *list) {
    unsigned slots;
    if (CALL(nvmlDeviceGetMaxMigDeviceCount, device, &slots) != 0)
        return;
    for (unsigned slot = 0; slot < slots && slot < HW_MAX_GPUS; slot++) {
        hw_nvml_device part;
        if (CALL(nvmlDeviceGetMigDeviceHandleByIndex, device, slot, &part) != 0)
            continue;
        hw_gpu *slice = hw_gpu_list_add(list);
        if (!slice)
            return;
        *slice = *card;
        slice->mig = true;
        slice->mig_mode = false;
        slice->unified_memory = false;
        slice->total_bytes = slice->free_bytes = slice->units = HW_UNKNOWN;
        READ_TEXT(nvmlDeviceGetName, part, slice->name);
        READ_TEXT(nvmlDeviceGetUUID, part, slice->uuid);
        read_memory(part, true, slice);
        hw_nvml_attributes own;
        if (CALL(nvmlDeviceGetAttributes_v2, part, &own) == 0 && own.multiprocessorCount > 0)
            slice->units = own.multiprocessorCount;
    }
}

int hw_nvml_list(hw_root *root, hw_gpu_list *list) {
    hw_gpu_list_clear(list);
    unsigned count;
    int code = started() ? CALL(nvmlDeviceGetCount_v2, &count) : HW_NVML_UNINITIALIZED;
    if (code != 0)
        return code;
    size_t room = sizeof list->driver_version;
    code = CALL(nvmlSystemGetDriverVersion, list->driver_version, (unsigned)room);
    finish_text(code, list->driver_version, room);
    int version;
    if (CALL(nvmlSystemGetCudaDriverVersion_v2, &version) == 0 && version > 0)
        list->cuda_version = version;

    for (unsigned index = 0; index < count; index++) {
        hw_gpu *card = hw_gpu_list_add(list);
        if (!card)
            break;
        hw_nvml_device device = NULL;
        card->number = index;
        card->error = hw_nvml_card(index, &device);
        if (!card->error)
            read_card(root, device, card);
        if (!card->error && card->mig_mode)
            add_slices(device, card, list);
    }
    return 0;
}

hw_gpu_state hw_nvml_state(unsigned index) {
    hw_gpu_state state = HW_UNKNOWN_GPU_STATE;
    hw_nvml_device device;
    if (hw_nvml_card(index, &device) != 0)
        return state;
    READ_TEXT(nvmlDeviceGetVbiosVersion, device, state.vbios);
    unsigned value;
    if (CALL(nvmlDeviceGetPerformanceState, device, &value) == 0 && value <= HW_NVML_LOWEST_PSTATE)
        snprintf(state.performance_level, sizeof state.performance_level, "P%u", value);
    if (CALL(nvmlDeviceGetClockInfo, device, HW_NVML_CLOCK_GRAPHICS, &value) == 0)
        state.core_mhz = value;
    if (CALL(nvmlDeviceGetClockInfo, device, HW_NVML_CLOCK_MEMORY, &value) == 0)
        state.memory_mhz = value;
    return state;
}
