/* Lets a call of the simulated NVML read the values that the test gave its card. */
#ifndef SIM_NVML_FACTS_H
#define SIM_NVML_FACTS_H

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "sim/health.h"

/* Reads a health value. Getting the UUID also validates the handle, and returns the card's
 * simulated error if it has one. */
static inline nvmlReturn_t fact(nvmlDevice_t device, const char *name, long long *value) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    nvmlReturn_t status = nvmlDeviceGetUUID(device, uuid, sizeof uuid);
    return status ? status : (nvmlReturn_t)sim_health(uuid, name, NVML_ERROR_NOT_SUPPORTED, value);
}

static inline long long fact_or(nvmlDevice_t device, const char *name, long long otherwise) {
    long long value = 0;
    return fact(device, name, &value) == NVML_SUCCESS ? value : otherwise;
}

/* Reads a health value into a new variable `value`, or returns the error from the caller. */
#define READ(name)                                                                                 \
    long long value = 0;                                                                           \
    do {                                                                                           \
        nvmlReturn_t status = (nvmlReturn_t)sim_enter(__func__);                                   \
        status = status ? status : fact(device, name, &value);                                     \
        if (status)                                                                                \
            return status;                                                                         \
    } while (0)

#endif
