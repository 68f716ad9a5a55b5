#include "os/posix/host.h"

#include <mach/mach.h>
#include <sys/sysctl.h>

#include "os/thread.h"

static size_t read_sysctl(const char *name, void *value, size_t capacity) {
    return sysctlbyname(name, value, &capacity, NULL, 0) == 0 ? capacity : 0;
}

void hw_os_fetch_host(hw_raw_host *host) {
    hw_posix_fetch_uname(host);
    host->sysctl = read_sysctl;
}

void hw_os_fetch_memory(hw_raw_memory *memory) {
    int64_t total;
    if (read_sysctl("hw.memsize", &total, sizeof total) == sizeof total)
        memory->total = total;

    /* Counts are in the kernel's pages, which under Rosetta are not the process's. */
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    mach_port_t host = mach_host_self();
    if (host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages, &count) == KERN_SUCCESS)
        memory->available =
            ((int64_t)pages.free_count + pages.inactive_count) * (int64_t)vm_kernel_page_size;
    mach_port_deallocate(mach_task_self(), host);
}

/* macOS has no affinity. */

bool hw_os_affinity(hw_idset *cpus) {
    *cpus = (hw_idset){0};
    return false;
}

void hw_os_add_openmp_places(hw_idset *cpus) {
    (void)cpus;
}

bool hw_thread_pin(int cpu) {
    (void)cpu;
    return false;
}
