#include "os/posix/host.h"

#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/sysinfo.h>

#include "os/platform.h"

void hw_os_fetch_host(hw_raw_host *host) {
    hw_posix_fetch_uname(host);
#ifdef HW_ARM64
    host->hwcap[0] = getauxval(AT_HWCAP);
    host->hwcap[1] = getauxval(AT_HWCAP2);
    if (host->hwcap[0] & HWCAP_CPUID)
        __asm__("mrs %0, MIDR_EL1" : "=r"(host->midr));
#endif
}

static int64_t soft_limit(int resource) {
    struct rlimit limit;
    bool set = getrlimit(resource, &limit) == 0 && limit.rlim_cur < (rlim_t)INT64_MAX;
    return set ? (int64_t)limit.rlim_cur : 0;
}

void hw_os_fetch_memory(hw_raw_memory *memory) {
    struct sysinfo system;
    if (sysinfo(&system) == 0)
        memory->total = (int64_t)system.totalram * system.mem_unit;
    /* A tmpfs with no limit has no blocks. */
    struct statvfs shm;
    if (statvfs("/dev/shm", &shm) == 0 && shm.f_blocks > 0)
        memory->shm = (int64_t)(shm.f_blocks * shm.f_frsize);
    memory->address_space_limit = soft_limit(RLIMIT_AS);
    memory->data_limit = soft_limit(RLIMIT_DATA);
}
