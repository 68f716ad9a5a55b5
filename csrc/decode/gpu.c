#include "decode/gpu.h"

#include <stdio.h>

#define PCI_DEVICES "sys/bus/pci/devices"

void hw_gpu_list_clear(hw_gpu_list *list) {
    list->count = 0;
    list->driver_version[0] = '\0';
    list->cuda_version = HW_UNKNOWN;
}

hw_gpu *hw_gpu_list_add(hw_gpu_list *list) {
    if (list->count == HW_MAX_GPUS)
        return NULL;
    hw_gpu *gpu = &list->at[list->count++];
    *gpu = (hw_gpu){.error = 0};
    gpu->major = gpu->minor = gpu->total_bytes = gpu->free_bytes = HW_UNKNOWN;
    gpu->numa_node = gpu->device_id = gpu->units = gpu->number = HW_UNKNOWN;
    gpu->bf16 = gpu->tf32 = gpu->fp8 = gpu->unified_memory = HW_UNKNOWN;
    return gpu;
}

static bool contains(int64_t value, const int *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i] == value)
            return true;
    return false;
}

void hw_gpu_set_nvidia_arch(hw_gpu *gpu, int major, int minor) {
    /* The Jetsons, as in torch 2.14.1's DEVICE_REQUIREMENT (2026), and GB10. The formats are those
     * that ptxas 13.0 (2025) accepts for each target. */
    static const int integrated[] = {53, 62, 72, 87, 101, 110, 121};
    if (major < 1 || major > 99 || minor < 0 || minor > 9)
        return;
    int sm = 10 * major + minor;
    gpu->major = major;
    gpu->minor = minor;
    snprintf(gpu->arch, sizeof gpu->arch, "sm_%d", sm);
    gpu->bf16 = gpu->tf32 = sm >= 80;
    gpu->fp8 = sm >= 89;
    if (contains(sm, integrated, HW_COUNT(integrated)))
        gpu->unified_memory = true;
}

void hw_gpu_set_nvidia_units(hw_gpu *gpu, int64_t lanes) {
    /* The lanes of an SM, as hwloc's topology-cuda.c has them. */
    static const int with_64[] = {60, 70, 72, 75, 80};
    static const int with_128[] = {50, 52, 53, 61, 62, 86, 87, 89, 90, 100, 103, 120, 121};
    int64_t sm = 10 * gpu->major + gpu->minor;
    int per_unit = contains(sm, with_64, HW_COUNT(with_64))     ? 64
                   : contains(sm, with_128, HW_COUNT(with_128)) ? 128
                                                                : 0;
    if (per_unit > 0 && lanes > 0 && lanes % per_unit == 0)
        gpu->units = lanes / per_unit;
}

void hw_gpu_set_amd_arch(hw_gpu *gpu, int64_t target) {
    /* From ROCm's precision-support page and LLVM's AMDGPU features, as of 2025. A higher gfx
     * number does not imply more features, so the formats of an unlisted architecture stay
     * unknown. */
    static const struct {
        int first, last;
        bool bf16, tf32, fp8;
    } designs[] = {
        {60000, 90006, false, false, false},   /* GCN, to Vega 20 */
        {90008, 90008, true, false, false},    /* MI100 */
        {90009, 90009, false, false, false},   /* Raven 2 */
        {90010, 90010, true, false, false},    /* MI200 */
        {90012, 90012, false, false, false},   /* Renoir */
        {90400, 90402, true, true, true},      /* MI300 */
        {90500, 90500, true, false, true},     /* MI350 */
        {100000, 109999, false, false, false}, /* RDNA 1 and 2 */
        {110000, 110599, true, false, false},  /* RDNA 3 */
        {120000, 120001, true, false, true},   /* RDNA 4 */
    };
    /* APUs up to RDNA 3.5 (2025). LLVM's AMDGPUUsage has the list. */
    static const int integrated[] = {70000,  80001,  90002,  90009,  90012,  100103, 100303, 100305,
                                     100306, 100307, 110003, 110500, 110501, 110502, 110503};
    if (target < 10000 || target > 999999)
        return;
    gpu->major = target / 10000;
    gpu->minor = target / 100 % 100;
    snprintf(gpu->arch, sizeof gpu->arch, "gfx%d%x%x", (int)gpu->major, (unsigned)gpu->minor,
             (unsigned)(target % 100));
    for (size_t i = 0; i < HW_COUNT(designs); i++) {
        if (target >= designs[i].first && target <= designs[i].last) {
            gpu->bf16 = designs[i].bf16;
            gpu->tf32 = designs[i].tf32;
            gpu->fp8 = designs[i].fp8;
        }
    }
    if (contains(target, integrated, HW_COUNT(integrated)))
        gpu->unified_memory = true;
}

void hw_gpu_set_address(hw_gpu *gpu, hw_root *root, uint32_t domain, uint32_t bus, uint32_t device,
                        uint32_t function) {
    snprintf(gpu->pci_bus_id, sizeof gpu->pci_bus_id, "%04x:%02x:%02x.%x", (unsigned)domain,
             (unsigned)bus & 0xFF, (unsigned)device & 0x1F, (unsigned)function & 7);
    gpu->numa_node = hw_root_number(root, PCI_DEVICES "/%s/numa_node", gpu->pci_bus_id);
}
