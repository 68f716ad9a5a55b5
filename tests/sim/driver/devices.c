/* The simulated CUDA driver's start-up and device list. It shares no code with hwcfg's own. */
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "sim/devices.h"

#define ENTER(needs_start)                                                                         \
    do {                                                                                           \
        int fault = sim_enter(__func__);                                                           \
        if (fault)                                                                                 \
            return (CUresult)fault;                                                                \
        if ((needs_start) && started_in != getpid())                                               \
            return CUDA_ERROR_NOT_INITIALIZED;                                                     \
    } while (0)

typedef struct {
    const sim_device *at[SIM_MAX_DEVICES];
    int count;
} device_list;

static sim_device table[SIM_MAX_DEVICES];
static int table_size;
static device_list visible;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static _Atomic pid_t started_in;

static device_list cards_in_order(void) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_bus = order && strcmp(order, "PCI_BUS_ID") == 0;
    device_list cards = {0};
    for (const sim_device *d = table; d < table + table_size; d++) {
        if (d->parent >= 0 || d->handle_error || d->query_error)
            continue;
        int at = cards.count++;
        for (; at > 0; at--) {
            const sim_device *before = cards.at[at - 1];
            if (by_bus || before->speed == d->speed ? before->bus < d->bus
                                                    : before->speed > d->speed)
                break;
            cards.at[at] = before;
        }
        cards.at[at] = d;
    }
    return cards;
}

static const sim_device *named(const char *item, size_t size) {
    const sim_device *found = NULL;
    for (const sim_device *d = table; d < table + table_size; d++) {
        if (d->handle_error || d->query_error || strncmp(d->uuid, item, size) != 0)
            continue;
        if (found)
            return NULL;
        found = d;
    }
    return found;
}

static device_list masked(const device_list *cards, const char *mask) {
    bool by_name = strncmp(mask, "GPU-", 4) == 0 || strncmp(mask, "MIG-", 4) == 0;
    device_list chosen = {0};
    long keys[SIM_MAX_DEVICES];
    int count = 0;
    for (const char *item = mask; count < SIM_MAX_DEVICES; item++) {
        size_t size = strcspn(item, ",");
        char *end = NULL;
        const sim_device *d = by_name && size ? named(item, size) : NULL;
        long key = by_name ? (d ? d - table : -1) : strtol(item, &end, 10);
        if (key < 0 || end == item)
            break;
        for (int i = 0; i < count; i++)
            if (keys[i] == key)
                return chosen;
        keys[count++] = key;
        item = strchr(item, ',');
        if (!item)
            break;
    }
    for (int i = 0; i < count && (by_name || keys[i] < cards->count); i++)
        chosen.at[chosen.count++] = by_name ? &table[keys[i]] : cards->at[keys[i]];
    return chosen;
}

static const sim_device *first_slice(const sim_device *card) {
    for (const sim_device *d = table; d < table + table_size; d++)
        if (d->parent == card - table)
            return d;
    return NULL;
}

/* As drivers before R570 do, this exposes one MIG slice at most, and no whole card beside it. */
static void start(void) {
    table_size = sim_read_devices(table);
    device_list chosen = cards_in_order();
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    if (mask)
        chosen = masked(&chosen, mask);
    for (int i = 0; i < chosen.count; i++) {
        const sim_device *d = chosen.at[i]->mig_mode ? first_slice(chosen.at[i]) : chosen.at[i];
        if (d && d->parent >= 0) {
            visible = (device_list){{d}, 1};
            break;
        }
        if (d)
            visible.at[visible.count++] = d;
    }
    started_in = getpid();
}

const sim_device *sim_driver_device(int ordinal) {
    bool exists = started_in == getpid() && ordinal >= 0 && ordinal < visible.count;
    return exists ? visible.at[ordinal] : NULL;
}

CUresult cuInit(unsigned int Flags) {
    ENTER(false);
    if (Flags)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_once(&once, start);
    if (started_in != getpid())
        return CUDA_ERROR_NOT_INITIALIZED;
    return visible.count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    ENTER(false);
    const char *version = getenv("SIM_CUDA_VERSION");
    *driverVersion = version ? (int)strtol(version, NULL, 10) : CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(true);
    *count = visible.count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(true);
    *device = ordinal;
    return sim_driver_device(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
    ENTER(true);
    const sim_device *d = sim_driver_device(dev);
    if (!d)
        return CUDA_ERROR_INVALID_DEVICE;
    snprintf(name, (size_t)len, "%s", d->name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev) {
    ENTER(true);
    const sim_device *d = sim_driver_device(dev);
    if (!d)
        return CUDA_ERROR_INVALID_DEVICE;
    const char *digit = d->uuid + 4;
    for (int i = 0; i < 16; i++, digit += 2) {
        digit += *digit == '-';
        uuid->bytes[i] = (char)strtol((char[]){digit[0], digit[1], 0}, NULL, 16);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice dev) {
    ENTER(true);
    const sim_device *d = sim_driver_device(dev);
    if (!d)
        return CUDA_ERROR_INVALID_DEVICE;
    *bytes = d->total - d->reserved;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    ENTER(true);
    const sim_device *d = sim_driver_device(dev);
    if (!d)
        return CUDA_ERROR_INVALID_DEVICE;
    const int values[][2] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, d->major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, d->minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, d->units},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, d->integrated},
        {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 0},
        {CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, d->bus},
        {CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 0},
    };
    for (size_t i = 0; i < sizeof values / sizeof values[0]; i++) {
        if (values[i][0] == (int)attrib) {
            *pi = values[i][1];
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_INVALID_VALUE;
}
