/* The raw results of system calls, which os/ fetches and decode/ interprets. */
#ifndef HW_BASE_RAW_H
#define HW_BASE_RAW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Copies a sysctl's value and returns its size, or 0 if it is absent or does not fit. */
typedef size_t hw_sysctl(const char *name, void *value, size_t capacity);

/* A field that an OS does not provide stays zero. */
typedef struct {
    char machine[32];
    char release[128];
    uint64_t midr;
    /* Linux on arm64: AT_HWCAP and AT_HWCAP2. */
    uint64_t hwcap[2];
    /* macOS. */
    hw_sysctl *sysctl;
    /* Windows: bit N is IsProcessorFeaturePresent(N); the rest comes from the registry. */
    uint64_t processor_features[2];
    char processor_name[128];
    char system_identity[192];
    uint32_t clock_mhz;
} hw_raw_host;

/* Windows: GetLogicalProcessorInformationEx's records and the job's CPU rate control. */
typedef struct {
    unsigned char *records;
    size_t size;
    uint32_t rate_flags, rate;
} hw_raw_processors;

/* Bytes, or HW_UNKNOWN. `limit` and `used` describe a Windows job object: index 0 is for this
 * process, and index 1 for all of the job's processes. */
typedef struct {
    int64_t total, available, shm;
    int64_t limit[2], used[2];
    /* Linux: the soft limits of `ulimit -v` and `ulimit -d`, or 0 where there is none. */
    int64_t address_space_limit, data_limit;
} hw_raw_memory;

#endif
