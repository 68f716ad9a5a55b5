/* The parts of NVML that the usage readings call, declared here so that building needs no toolkit.
 * tests/sim/health_abi.c checks them against NVIDIA's header. */
#ifndef HW_DETECT_USAGE_ABI_H
#define HW_DETECT_USAGE_ABI_H

#include "detect/health_abi.h"

typedef struct {
    unsigned gpu, memory;
} hw_nvml_utilization;

typedef struct {
    unsigned pid;
    unsigned long long usedGpuMemory;
    unsigned gpuInstanceId, computeInstanceId;
} hw_nvml_process_info;

/* X(name, parameters). Every function returns a code, 0 for success. */
#define HW_NVML_USAGE_FUNCTIONS(X)                                                                 \
    X(nvmlDeviceGetMaxMigDeviceCount, (hw_nvml_device, unsigned *))                                \
    X(nvmlDeviceGetMigDeviceHandleByIndex, (hw_nvml_device, unsigned, hw_nvml_device *))           \
    X(nvmlDeviceGetUtilizationRates, (hw_nvml_device, hw_nvml_utilization *))                      \
    X(nvmlDeviceGetMemoryInfo, (hw_nvml_device, hw_nvml_memory *))                                 \
    X(nvmlDeviceGetMemoryInfo_v2, (hw_nvml_device, hw_nvml_memory_v2 *))                           \
    X(nvmlDeviceGetPowerUsage, (hw_nvml_device, unsigned *))                                       \
    X(nvmlDeviceGetCurrentClocksEventReasons, (hw_nvml_device, unsigned long long *))              \
    X(nvmlDeviceGetCurrentClocksThrottleReasons, (hw_nvml_device, unsigned long long *))           \
    X(nvmlDeviceGetTotalEnergyConsumption, (hw_nvml_device, unsigned long long *))                 \
    X(nvmlDeviceGetTotalEccErrors, (hw_nvml_device, unsigned, unsigned, unsigned long long *))     \
    X(nvmlDeviceGetComputeRunningProcesses_v3,                                                     \
      (hw_nvml_device, unsigned *, hw_nvml_process_info *))                                        \
    X(nvmlDeviceGetMPSComputeRunningProcesses_v3,                                                  \
      (hw_nvml_device, unsigned *, hw_nvml_process_info *))

#endif
