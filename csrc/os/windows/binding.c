#include "os/binding.h"

#include "os/windows/win32.h"

/* A process's mask covers one processor group, so a machine with several is left alone. */
hw_status hw_os_bind_process(const hw_idset *cpus) {
    if (GetActiveProcessorGroupCount() != 1 || hw_idset_next(cpus, 8 * sizeof(DWORD_PTR)) >= 0)
        return HW_ABSENT;
    DWORD_PTR mask = (DWORD_PTR)cpus->words[0];
    return SetProcessAffinityMask(GetCurrentProcess(), mask) ? HW_OK : HW_DENIED;
}
