/* A simulated NVML. Like the real one it ignores CUDA's mask, and its state does not survive fork:
 * a child must initialise again, and the parent's handles are invalid there. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <pthread.h>
#include <stdatomic.h>

#include "sim/devices.h"
#include "sim/health.h"

#define MIG_SLOTS 7

struct nvmlDevice_st {
    const sim_device *device;
    _Atomic pid_t issued_in;
};

static sim_device table[SIM_MAX_DEVICES];
static struct nvmlDevice_st handles[SIM_MAX_DEVICES];
static int table_size, card_count;
static _Atomic pid_t started_in;

static nvmlReturn_t enter(const char *function, nvmlDevice_t handle) {
    int fault = sim_enter(function);
    if (fault)
        return (nvmlReturn_t)fault;
    pid_t pid = getpid();
    if (started_in != pid)
        return NVML_ERROR_UNINITIALIZED;
    if (handle && handle->issued_in != pid)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (!handle)
        return NVML_SUCCESS;
    /* The value "every_call" makes a card fail or hang in the middle of a run. */
    long long unused = 0;
    fault = sim_health(handle->device->uuid, "every_call", 0, &unused);
    return (nvmlReturn_t)(fault ? fault : handle->device->query_error);
}

#define ENTER(handle)                                                                              \
    do {                                                                                           \
        nvmlReturn_t status = enter(__func__, handle);                                             \
        if (status != NVML_SUCCESS)                                                                \
            return status;                                                                         \
    } while (0)

static nvmlReturn_t copy(const char *text, char *out, unsigned length) {
    return snprintf(out, length, "%s", text) < (int)length ? NVML_SUCCESS
                                                           : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t issue(int position, nvmlDevice_t *handle) {
    if (table[position].handle_error)
        return (nvmlReturn_t)table[position].handle_error;
    handles[position].issued_in = getpid();
    *handle = &handles[position];
    return NVML_SUCCESS;
}

static void read_table(void) {
    table_size = sim_read_devices(table);
    for (int i = 0; i < table_size; i++) {
        handles[i].device = &table[i];
        card_count += table[i].parent < 0;
    }
}

nvmlReturn_t nvmlInit_v2(void) {
    int fault = sim_enter(__func__);
#ifdef SIM_INIT_ERROR
    fault = SIM_INIT_ERROR;
#endif
    if (fault || started_in == getpid())
        return (nvmlReturn_t)fault;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_table);
    started_in = getpid();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned int flags) {
    return flags ? NVML_ERROR_NOT_SUPPORTED : nvmlInit_v2();
}

nvmlReturn_t nvmlShutdown(void) {
    return enter(__func__, NULL);
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length) {
    ENTER(NULL);
    const char *text = getenv("SIM_DRIVER_VERSION");
    return copy(text ? text : "580.82.07", version, length);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *cudaDriverVersion) {
    ENTER(NULL);
    const char *version = getenv("SIM_CUDA_VERSION");
    *cudaDriverVersion = version ? (int)strtol(version, NULL, 10) : 13000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *deviceCount) {
    ENTER(NULL);
    *deviceCount = (unsigned)card_count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    ENTER(NULL);
    return index < (unsigned)card_count ? issue((int)index, device) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned int length) {
    ENTER(device);
    return copy(device->device->name, name, length);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int length) {
    ENTER(device);
    return copy(device->device->uuid, uuid, length);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    ENTER(device);
    if (device->device->parent >= 0)
        return NVML_ERROR_INVALID_ARGUMENT;
    *major = device->device->major;
    *minor = device->device->minor;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNumGpuCores(nvmlDevice_t device, unsigned int *numCores) {
    ENTER(device);
    const sim_device *d = device->device;
    if (d->parent >= 0 || d->mig_mode || d->cores == 0)
        return NVML_ERROR_NOT_SUPPORTED;
    *numCores = (unsigned)d->cores;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes) {
    ENTER(device);
    const sim_device *d = device->device;
    if (d->parent < 0 || d->units == 0)
        return NVML_ERROR_NOT_SUPPORTED;
    *attributes = (nvmlDeviceAttributes_t){.multiprocessorCount = (unsigned)d->units,
                                           .memorySizeMB = d->total >> 20};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    ENTER(device);
    const sim_device *d = device->device;
    if (d->parent >= 0)
        return NVML_ERROR_INVALID_ARGUMENT;
    *pci = (nvmlPciInfo_t){.bus = (unsigned)d->bus,
                           .pciDeviceId = (unsigned)d->device_id << 16 | 0x10DE};
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", pci->bus & 255);
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", pci->bus);
    return NVML_SUCCESS;
}

static nvmlReturn_t memory_status(const sim_device *d) {
    return d->mig_mode ? NVML_ERROR_NO_PERMISSION : (nvmlReturn_t)d->memory_error;
}

static unsigned long long used_memory(const sim_device *d) {
    long long mib = 0;
    return sim_health(d->uuid, "used_mib", -1, &mib) == 0 ? (unsigned long long)mib << 20 : d->used;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    ENTER(device);
    const sim_device *d = device->device;
    if (memory_status(d))
        return memory_status(d);
    unsigned long long used = used_memory(d);
    *memory = (nvmlMemory_t){d->total, d->total - d->reserved - used, d->reserved + used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER(device);
    const sim_device *d = device->device;
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (memory_status(d))
        return memory_status(d);
    unsigned long long used = used_memory(d);
    *memory = (nvmlMemory_v2_t){nvmlMemory_v2, d->total, d->reserved, d->total - d->reserved - used,
                                used};
    /* HAMi replaces the sizes with the container's share, but keeps the whole card's reserve. */
    const char *share = getenv("SIM_HAMI_BYTES");
    if (share) {
        memory->total = strtoull(share, NULL, 10);
        memory->free = memory->total - memory->used;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDriverModel(nvmlDevice_t device, nvmlDriverModel_t *current,
                                      nvmlDriverModel_t *pending) {
    ENTER(device);
    *current = *pending = NVML_DRIVER_WDDM;
    return getenv("SIM_WDDM") ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *currentMode,
                                  unsigned int *pendingMode) {
    ENTER(device);
    if (device->device->major < 8)
        return NVML_ERROR_NOT_SUPPORTED;
    *currentMode = *pendingMode = (unsigned)device->device->mig_mode;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned int *count) {
    ENTER(device);
    *count = device->device->mig_mode ? MIG_SLOTS : 0;
    return NVML_SUCCESS;
}

/* Slices occupy the last slots, so a loop that stops at the first empty slot finds none. */
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned int index,
                                                 nvmlDevice_t *migDevice) {
    ENTER(device);
    unsigned slot = MIG_SLOTS;
    for (int i = table_size - 1; i >= card_count; i--)
        if (table[i].parent == device->device - table && --slot == index)
            return issue(i, migDevice);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetVbiosVersion(nvmlDevice_t device, char *version, unsigned int length) {
    ENTER(device);
    const char *own = sim_health_text(device->device->uuid, "vbios");
    const char *words = own ? own : "96.00.74.00.01";
    char text[64];
    snprintf(text, sizeof text, "%.*s", (int)strcspn(words, " "), words);
    return copy(text, version, length);
}

nvmlReturn_t nvmlDeviceGetPerformanceState(nvmlDevice_t device, nvmlPstates_t *pState) {
    ENTER(device);
    *pState = NVML_PSTATE_2;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type,
                                    unsigned int *clock) {
    ENTER(device);
    *clock = type == NVML_CLOCK_MEM ? 2619 : 345;
    return NVML_SUCCESS;
}
