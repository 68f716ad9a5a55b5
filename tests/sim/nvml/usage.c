/* The simulated NVML's usage calls. A value that the test did not set is reported as
 * unsupported. */
#include "sim/nvml/facts.h"

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization) {
    READ("busy");
    unsigned mig = 0, pending = 0;
    if (nvmlDeviceGetMigMode(device, &mig, &pending) == NVML_SUCCESS && mig)
        return NVML_ERROR_NOT_SUPPORTED;
    *utilization = (nvmlUtilization_t){.gpu = (unsigned)value, .memory = (unsigned)value / 2};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned int *power) {
    READ("power_mw");
    *power = (unsigned)value;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *energy) {
    READ("energy_mj");
    *energy = (unsigned long long)value;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device,
                                                        unsigned int *infoCount,
                                                        nvmlProcessInfo_t *infos) {
    READ("mps_client");
    unsigned room = *infoCount;
    *infoCount = 1;
    if (room == 0)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    infos[0] = (nvmlProcessInfo_t){.pid = (unsigned)value};
    return NVML_SUCCESS;
}
