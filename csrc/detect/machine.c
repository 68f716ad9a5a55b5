#include "detect/machine.h"

#include <stdlib.h>
#include <string.h>

#include "decode/arm.h"
#include "decode/cpuinfo.h"
#include "decode/limits.h"
#include "decode/macos.h"
#include "decode/mounts.h"
#include "decode/slurm.h"
#include "decode/sysfs.h"
#include "decode/virtualization.h"
#include "decode/windows.h"
#include "decode/x86.h"
#include "detect/registers.h"
#include "os/host.h"
#include "os/platform.h"

static bool is_linux(const hw_root *root) {
    return !root->live || HW_OS == HW_LINUX;
}

static void set_text(char *field, size_t capacity, const char *text) {
    if (text[0])
        hw_text_copy(hw_text_of(text), field, capacity);
}

static void read_linux_identity(hw_root *root, hw_cpu *cpu) {
    hw_cpuinfo_identity(hw_root_read_start(root, HW_CPUINFO_HEAD_BYTES, "proc/cpuinfo"), cpu);
    if (!cpu->arch[0])
        hw_modalias_identity(hw_root_read(root, HW_SYS_CPU "/modalias"), cpu);
}

/* The kernel generates cpuinfo slowly, one CPU at a time, so it is read in full only as a last
 * resort. */
static void read_linux_topology(hw_root *root, hw_cpu *cpu, bool maybe_arm) {
    hw_idset online;
    if (!hw_sysfs_online(root, &online))
        hw_cpuinfo_online(hw_root_read(root, "proc/cpuinfo"), &online);
    if (!hw_cpu_set_online(cpu, &online))
        return;
    hw_sysfs_places(root, cpu);
    hw_sysfs_nodes(root, cpu);
    hw_sysfs_caches(root, cpu);
    if (maybe_arm)
        hw_sysfs_designs(root, cpu);
    hw_cpu_count_places(cpu);
    bool lacks_design = maybe_arm && cpu->places[cpu->place_count - 1].design == 0;
    if (cpu->physical < 0 || cpu->packages < 0 || lacks_design)
        hw_cpuinfo_places(hw_root_read(root, "proc/cpuinfo"), cpu);
    hw_sysfs_efficiency(root, cpu);
    hw_cpu_count_places(cpu);
}

static void detect_linux_cpu(hw_root *root, const hw_registers *registers, hw_cpu *cpu) {
    bool has_cpuid = registers->cpuid.count > 0;
    /* Under an emulator, cpuinfo describes the host and not the CPU that runs this code. */
    if (!has_cpuid && !registers->host.hwcap[0])
        read_linux_identity(root, cpu);
    bool maybe_arm =
        !has_cpuid && cpu->family < 0 &&
        (!cpu->name[0] || strcmp(cpu->arch, "aarch64") == 0 || strncmp(cpu->name, "ARM", 3) == 0);
    read_linux_topology(root, cpu, maybe_arm);
    hw_arm_identity(cpu, hw_arm_design_of_midr(registers->host.midr));
    cpu->quota = hw_linux_cpu_quota(root);
}

static void detect_windows_cpu(const hw_raw_host *host, hw_cpu *cpu) {
    hw_raw_processors processors = {0};
    hw_os_fetch_processors(&processors);
    hw_windows_cpu(&processors, cpu);
    free(processors.records);
    hw_arm_identity(cpu, hw_arm_design_of_midr(host->midr));
    set_text(cpu->name, sizeof cpu->name, host->processor_name);
}

/* LXCFS shows a container's N CPUs as 0 to N-1, while the affinity keeps the host's numbers. */
static bool is_renumbered(const hw_cpu *cpu) {
    hw_idset common = cpu->affinity;
    hw_idset_intersect(&common, &cpu->online);
    return cpu->place_count == cpu->logical && hw_idset_count(&cpu->affinity) >= cpu->logical &&
           hw_idset_count(&common) < cpu->logical;
}

static void detect_affinity(hw_root *root, hw_cpu *cpu) {
    if (root->live)
        hw_os_affinity(&cpu->affinity);
    else if (hw_linux_affinity(root, &cpu->affinity) && cpu->logical > 0 && !is_renumbered(cpu))
        hw_idset_intersect(&cpu->affinity, &cpu->online); /* files list offline CPUs too */
    if (hw_idset_next(&cpu->affinity, 0) < 0)
        cpu->affinity = cpu->online;
}

void hw_detect_cpu(hw_root *root, const hw_cpuid *dump, hw_cpu *cpu) {
    hw_registers registers;
    hw_registers_of(root, dump, &registers);
    hw_cpu_init(cpu);
    if (registers.cpuid.count > 0)
        hw_x86_identity(&registers.cpuid, cpu);

    if (is_linux(root))
        detect_linux_cpu(root, &registers, cpu);
    else if (registers.host.sysctl)
        hw_macos_cpu(registers.host.sysctl, cpu);
    else
        detect_windows_cpu(&registers.host, cpu);

    hw_registers_features(&registers, &cpu->features);
    if (hw_features_has(&cpu->features, "lm"))
        set_text(cpu->arch, sizeof cpu->arch, "x86_64");
    set_text(cpu->arch, sizeof cpu->arch, registers.host.machine);
    if (cpu->cache_count == 0)
        hw_x86_caches(&registers.cpuid, cpu);
    detect_affinity(root, cpu);
}

hw_memory hw_detect_memory(hw_root *root, bool ask_driver) {
    hw_raw_memory raw = hw_raw_memory_unknown();
    if (root->live) {
        hw_os_fetch_memory(&raw);
    } else {
        raw.shm = hw_root_number(root, HW_CAPTURED "shm_bytes");
        if (raw.shm < 0)
            raw.shm = hw_mounts_shm_bytes(hw_mounts_read(root));
        hw_linux_resource_limits(root, &raw);
    }
    return is_linux(root) ? hw_memory_from_linux(root, raw, ask_driver) : hw_memory_from_raw(&raw);
}

void hw_detect_job_memory(hw_root *root, int64_t live_grant, hw_memory *memory) {
    int64_t grant = root->live ? live_grant : hw_root_number(root, HW_CAPTURED "slurm_grant_bytes");
    if (is_linux(root))
        hw_slurm_apply_grant(root, grant, memory);
}

/* Prefers a hypervisor's name to HW_SOME_HYPERVISOR, and either of those to NULL. */
static const char *better_name(const char *first, const char *second) {
    return !first || (second && strcmp(first, HW_SOME_HYPERVISOR) == 0) ? second : first;
}

static void detect_linux_host(hw_root *root, bool has_cpuid, hw_host *host) {
    hw_idset online;
    hw_sysfs_online(root, &online);
    host->max_clock_mhz = hw_sysfs_max_clock_mhz(root, &online);
    host->container = hw_linux_container(root);
    host->hypervisor = hw_linux_hypervisor(root);
    hw_linux_identity(root, host->identity, sizeof host->identity);
    if (!has_cpuid) {
        hw_cpu cpu;
        hw_cpu_init(&cpu);
        read_linux_identity(root, &cpu);
        if (hw_features_has(&cpu.features, "hypervisor"))
            host->hypervisor = better_name(host->hypervisor, HW_SOME_HYPERVISOR);
    }
}

void hw_detect_host(hw_root *root, const hw_cpuid *dump, hw_host *host) {
    hw_registers registers;
    const hw_raw_host *raw = &registers.host;
    hw_registers_of(root, dump, &registers);
    *host = (hw_host){.max_clock_mhz = raw->clock_mhz > 0 ? raw->clock_mhz : HW_UNKNOWN};
    set_text(host->release, sizeof host->release, raw->release);
    set_text(host->identity, sizeof host->identity, raw->system_identity);
    if (is_linux(root)) {
        detect_linux_host(root, registers.cpuid.count > 0, host);
    } else if (raw->sysctl) {
        host->max_clock_mhz = hw_macos_max_clock_mhz(raw->sysctl);
        host->hypervisor = hw_macos_hypervisor(raw->sysctl);
    }
    if (host->max_clock_mhz < 0)
        host->max_clock_mhz = hw_x86_max_clock_mhz(&registers.cpuid);
    host->hypervisor = better_name(host->hypervisor, hw_x86_hypervisor(&registers.cpuid));
    host->hypervisor =
        better_name(host->hypervisor, hw_hypervisor_of_identity(hw_text_of(host->identity)));
}
