#include "os/binding.h"

/* macOS has no affinity. */
hw_status hw_os_bind_process(const hw_idset *cpus) {
    (void)cpus;
    return HW_ABSENT;
}
