#define _GNU_SOURCE
#include "os/binding.h"

#include <dirent.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A thread that has not moved yet may start another, so the list is re-read until all have. */
#define MAX_PASSES 64

/* One cpu_set_t holds only 1,024 CPUs. */
typedef cpu_set_t wide_cpu_set[HW_MAX_IDS / (8 * sizeof(cpu_set_t))];

/* Returns NULL if /proc is missing or belongs to another PID namespace, whose thread ids differ. */
static DIR *open_own_threads(void) {
    char own[64];
    snprintf(own, sizeof own, "/proc/self/task/%ld", syscall(SYS_gettid));
    return access(own, F_OK) == 0 ? opendir("/proc/self/task") : NULL;
}

/* A thread may exit meanwhile, and kernel threads (io_uring's) may refuse. Neither is an error. */
static bool move_stragglers(DIR *threads, const wide_cpu_set wanted) {
    bool moved = false;
    rewinddir(threads);
    for (const struct dirent *entry; (entry = readdir(threads)) != NULL;) {
        wide_cpu_set has;
        int64_t id = hw_text_number(hw_text_of(entry->d_name));
        if (id > 0 && sched_getaffinity((pid_t)id, sizeof has, has) == 0 &&
            memcmp(has, wanted, sizeof has) != 0)
            moved |= sched_setaffinity((pid_t)id, sizeof has, wanted) == 0;
    }
    return moved;
}

hw_status hw_os_bind_process(const hw_idset *cpus) {
    wide_cpu_set set;
    CPU_ZERO_S(sizeof set, set);
    HW_FOR_EACH_ID(cpu, cpus)
        CPU_SET_S((size_t)cpu, sizeof set, set);
    DIR *threads = open_own_threads();
    if (!threads)
        return HW_ABSENT;
    /* The kernel drops the CPUs that the cpuset forbids, so the other threads get this thread's
     * result. */
    bool bound =
        sched_setaffinity(0, sizeof set, set) == 0 && sched_getaffinity(0, sizeof set, set) == 0;
    int passes = 0;
    while (bound && passes < MAX_PASSES && move_stragglers(threads, set))
        passes++;
    closedir(threads);
    return bound ? HW_OK : HW_DENIED;
}
