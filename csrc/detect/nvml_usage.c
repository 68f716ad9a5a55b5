#include "detect/nvml_usage.h"

#include "detect/health.h"
#include "detect/nvml.h"
#include "detect/usage_abi.h"
#include "os/process.h"

typedef struct {
    HW_NVML_USAGE_FUNCTIONS(HW_DECLARE_FUNCTION)
} usage_api;

typedef struct {
    usage_api api;
    /* These two are the same unless the GPU is a MIG slice. */
    hw_nvml_device card, device;
    hw_gpu_usage *usage;
} nvml_gpu;

/* Returns whether a call succeeded, and records the first real failure. */
static bool succeeded(const nvml_gpu *gpu, int code) {
    if (code != 0 && !hw_nvml_is_unavailable(code) && !gpu->usage->error)
        gpu->usage->error = code;
    return code == 0;
}

/* A function that the library lacks fails like any other call. */
#define CALL(name, ...) (gpu->api.name ? gpu->api.name(__VA_ARGS__) : HW_NVML_FUNCTION_NOT_FOUND)
#define ASK(name, ...) succeeded(gpu, CALL(name, __VA_ARGS__))

static int64_t count_of(unsigned long long value) {
    return value <= INT64_MAX ? (int64_t)value : HW_UNKNOWN;
}

static bool find_slice(nvml_gpu *gpu, int slice) {
    unsigned slots;
    if (!ASK(nvmlDeviceGetMaxMigDeviceCount, gpu->card, &slots))
        return false;
    for (unsigned slot = 0; slot < slots && slot < HW_MAX_GPUS; slot++) {
        if (CALL(nvmlDeviceGetMigDeviceHandleByIndex, gpu->card, slot, &gpu->device) == 0 &&
            slice-- == 0)
            return true;
    }
    return false;
}

/* The _v2 call leaves out the driver's reserve, as a GPU's total does. */
static int64_t used_memory(const nvml_gpu *gpu) {
    hw_nvml_memory_v2 memory = {.version = HW_NVML_MEMORY_V2};
    if (CALL(nvmlDeviceGetMemoryInfo_v2, gpu->device, &memory) == 0)
        return count_of(memory.used);
    hw_nvml_memory first;
    return ASK(nvmlDeviceGetMemoryInfo, gpu->device, &first) ? count_of(first.used) : HW_UNKNOWN;
}

/* Idle clocks and the power cap are normal, so their bits are left out. */
static int64_t slowdowns(const nvml_gpu *gpu) {
    unsigned long long reasons;
    int code = CALL(nvmlDeviceGetCurrentClocksEventReasons, gpu->card, &reasons);
    if (hw_nvml_is_unavailable(code))
        code = CALL(nvmlDeviceGetCurrentClocksThrottleReasons, gpu->card, &reasons);
    if (!succeeded(gpu, code))
        return HW_UNKNOWN;
    return (reasons & HW_HEALTH_HARDWARE_SLOWDOWN ? HW_SLOWED_BY_HARDWARE : 0) |
           (reasons & HW_HEALTH_HARDWARE_THERMAL ? HW_SLOWED_BY_HEAT : 0) |
           (reasons & HW_HEALTH_POWER_BRAKE ? HW_SLOWED_BY_POWER_BRAKE : 0) |
           (reasons & HW_HEALTH_SOFTWARE_THERMAL ? HW_SLOWED_BY_DRIVER_FOR_HEAT : 0);
}

static void read_activity(const nvml_gpu *gpu) {
    hw_gpu_usage *usage = gpu->usage;
    usage->memory_bytes = used_memory(gpu);
    usage->slowdowns = slowdowns(gpu);
    if (gpu->device != gpu->card)
        return;
    hw_nvml_utilization rates;
    if (ASK(nvmlDeviceGetUtilizationRates, gpu->card, &rates) && rates.gpu <= 100)
        usage->busy_percent = rates.gpu;
    unsigned milliwatts;
    if (ASK(nvmlDeviceGetPowerUsage, gpu->card, &milliwatts))
        usage->power_mw = milliwatts;
}

static void read_counters(const nvml_gpu *gpu) {
    unsigned long long count;
    if (gpu->device == gpu->card && ASK(nvmlDeviceGetTotalEnergyConsumption, gpu->card, &count))
        gpu->usage->energy_mj = count_of(count);
    if (ASK(nvmlDeviceGetTotalEccErrors, gpu->card, HW_HEALTH_UNCORRECTED,
            HW_HEALTH_SINCE_DRIVER_LOAD, &count))
        gpu->usage->ecc_uncorrected = count_of(count);
}

/* The clients of the Multi-Process Service have a list of their own. */
static void read_processes(const nvml_gpu *gpu) {
    hw_nvml_process_info listed[HW_MAX_GPU_PROCESSES];
    unsigned count = HW_MAX_GPU_PROCESSES;
    if (!ASK(nvmlDeviceGetComputeRunningProcesses_v3, gpu->device, &count, listed) ||
        count > HW_MAX_GPU_PROCESSES)
        return;
    unsigned room = HW_MAX_GPU_PROCESSES - count, clients = room;
    /* With no process on the GPU, there is no server to have clients. */
    if (count > 0 &&
        CALL(nvmlDeviceGetMPSComputeRunningProcesses_v3, gpu->device, &clients, listed + count) ==
            0 &&
        clients <= room)
        count += clients;
    gpu->usage->process_count = 0;
    for (unsigned i = 0; i < count; i++)
        hw_gpu_usage_add_process(gpu->usage, listed[i].pid);
}

void hw_nvml_usage(unsigned index, int slice, hw_gpu_usage_part part, hw_gpu_usage *usage) {
    hw_gpu_usage_clear(usage);
    nvml_gpu gpu = {.usage = usage};
    void *library = hw_nvml_library();
    if (!succeeded(&gpu, hw_nvml_card(index, &gpu.card)))
        return;
    usage_api *api = &gpu.api;
    HW_NVML_USAGE_FUNCTIONS(HW_LOAD_FUNCTION)
    gpu.device = gpu.card;
    if (slice >= 0 && !find_slice(&gpu, slice))
        return;
    if (part == HW_GPU_ACTIVITY)
        read_activity(&gpu);
    else if (part == HW_GPU_COUNTERS)
        read_counters(&gpu);
    else
        read_processes(&gpu);
}
