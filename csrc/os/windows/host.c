#include "os/host.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"
#include "os/platform.h"
#include "os/process.h"
#include "os/windows/win32.h"

#include <psapi.h>

#define PROCESSOR_KEY L"HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0"
#define FIRMWARE_KEY L"HARDWARE\\DESCRIPTION\\System\\BIOS"

static bool read_value(const wchar_t *key, const wchar_t *name, DWORD type, void *out, DWORD size) {
    return RegGetValueW(HKEY_LOCAL_MACHINE, key, name, type, NULL, out, &size) == ERROR_SUCCESS;
}

static void read_text(const wchar_t *key, const wchar_t *name, char *out, size_t capacity) {
    wchar_t wide[256];
    char text[3 * HW_COUNT(wide)];
    bool found = read_value(key, name, RRF_RT_REG_SZ, wide, sizeof wide) &&
                 hw_narrow(wide, text, sizeof text);
    hw_text_copy(hw_text_trim(hw_text_of(found ? text : "")), out, capacity);
}

/* The names that Python's platform.release() gives. GetVersionEx would lie without a manifest. */
static const char *release_name(void) {
    typedef LONG(WINAPI * version_getter)(OSVERSIONINFOEXW *);
    version_getter get =
        (version_getter)hw_library_function(hw_library_loaded("ntdll.dll"), "RtlGetVersion");
    OSVERSIONINFOEXW version = {.dwOSVersionInfoSize = sizeof version};
    if (!get || get(&version) != 0 || version.dwMajorVersion != 10)
        return "";
    DWORD build = version.dwBuildNumber;
    if (version.wProductType == VER_NT_WORKSTATION)
        return build >= 22000 ? "11" : "10";
    return build >= 26100   ? "2025Server"
           : build >= 20348 ? "2022Server"
           : build >= 17763 ? "2019Server"
                            : "2016Server";
}

void hw_os_fetch_host(hw_raw_host *host) {
#if defined(HW_ARM64)
    hw_text_copy(hw_text_of("aarch64"), host->machine, sizeof host->machine);
    read_value(PROCESSOR_KEY, L"CP 4000", RRF_RT_REG_QWORD, &host->midr, sizeof host->midr);
    for (DWORD feature = 0; feature < 128; feature++)
        if (IsProcessorFeaturePresent(feature))
            host->processor_features[feature / 64] |= UINT64_C(1) << feature % 64;
#elif defined(HW_X86_64)
    hw_text_copy(hw_text_of("x86_64"), host->machine, sizeof host->machine);
#endif
    hw_text_copy(hw_text_of(release_name()), host->release, sizeof host->release);
    read_value(PROCESSOR_KEY, L"~MHz", RRF_RT_REG_DWORD, &host->clock_mhz, sizeof host->clock_mhz);
    read_text(PROCESSOR_KEY, L"ProcessorNameString", host->processor_name,
              sizeof host->processor_name);
    char vendor[96], product[96];
    read_text(FIRMWARE_KEY, L"SystemManufacturer", vendor, sizeof vendor);
    read_text(FIRMWARE_KEY, L"SystemProductName", product, sizeof product);
    snprintf(host->system_identity, sizeof host->system_identity, "%s%s%s", vendor,
             vendor[0] && product[0] ? " " : "", product);
}

static bool ask_job(JOBOBJECTINFOCLASS what, void *answer, DWORD size) {
    return QueryInformationJobObject(NULL, what, answer, size, NULL);
}

void hw_os_fetch_memory(hw_raw_memory *memory) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    if (GlobalMemoryStatusEx(&status)) {
        memory->total = (int64_t)status.ullTotalPhys;
        memory->available = (int64_t)status.ullAvailPhys;
    }
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {0};
    if (!ask_job(JobObjectExtendedLimitInformation, &limits, sizeof limits))
        return;
    if (limits.BasicLimitInformation.LimitFlags & JOB_OBJECT_LIMIT_PROCESS_MEMORY)
        memory->limit[0] = (int64_t)limits.ProcessMemoryLimit;
    if (limits.BasicLimitInformation.LimitFlags & JOB_OBJECT_LIMIT_JOB_MEMORY)
        memory->limit[1] = (int64_t)limits.JobMemoryLimit;

    /* Both limits are on committed memory. */
    PROCESS_MEMORY_COUNTERS process;
    if (K32GetProcessMemoryInfo(GetCurrentProcess(), &process, sizeof process))
        memory->used[0] = memory->used[1] = (int64_t)process.PagefileUsage;
    JOBOBJECT_LIMIT_VIOLATION_INFORMATION job;
    if (ask_job(JobObjectLimitViolationInformation, &job, sizeof job) &&
        (int64_t)job.JobMemory > memory->used[1])
        memory->used[1] = (int64_t)job.JobMemory;
}

void hw_os_fetch_processors(hw_raw_processors *processors) {
    DWORD size = 0;
    GetLogicalProcessorInformationEx(RelationAll, NULL, &size);
    void *records = size > 0 ? malloc(size) : NULL;
    if (records && GetLogicalProcessorInformationEx(RelationAll, records, &size))
        processors->size = size;
    processors->records = records;

    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate = {0};
    if (ask_job(JobObjectCpuRateControlInformation, &rate, sizeof rate)) {
        processors->rate_flags = rate.ControlFlags;
        processors->rate = rate.CpuRate;
    }
}

/* The masks cover one processor group. A process that is unrestricted there may use all groups. */
/* The affinity below is the process's, which a pinned thread does not change. */
void hw_os_add_openmp_places(hw_idset *cpus) {
    (void)cpus;
}

bool hw_os_affinity(hw_idset *cpus) {
    DWORD_PTR allowed = 0, present = 0;
    GROUP_AFFINITY thread;
    *cpus = (hw_idset){0};
    if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) || allowed == present ||
        !GetThreadGroupAffinity(GetCurrentThread(), &thread) ||
        thread.Group >= HW_COUNT(cpus->words))
        return false;
    cpus->words[thread.Group] = allowed;
    return true;
}
