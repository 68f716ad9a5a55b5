#include "decode/kfd.h"

#include <stdio.h>
#include <string.h>

#define NODES "sys/class/kfd/kfd/topology/nodes"
#define DRM "sys/class/drm/renderD%d/device"

#define AMD_VENDOR 0x1002
#define MI300A 0x74A0
#define MAX_BANKS 16
#define MAX_RENDER_MINOR (1 << 20)

typedef struct {
    int id;
    int64_t domain, location; /* location is bus << 8 | device << 3 | function */
} kfd_node;

static int64_t property(hw_text properties, const char *key) {
    return hw_text_number(hw_text_field(properties, key, ' '));
}

/* Reads the node's properties file into `node` and `gpu`. Returns false if it is not an AMD GPU. */
static bool read_node(hw_root *root, kfd_node *node, hw_gpu *gpu) {
    hw_text properties = hw_root_read(root, NODES "/%d/properties", node->id);
    if (root->status == HW_DENIED) {
        gpu->error = HW_DENIED;
        return true;
    }
    int64_t vendor = property(properties, "vendor_id");
    int64_t simds = property(properties, "simd_count");
    if (simds <= 0 || (vendor != AMD_VENDOR && vendor != HW_UNKNOWN))
        return false;

    int64_t minor = property(properties, "drm_render_minor");
    gpu->number = minor > 0 && minor < MAX_RENDER_MINOR ? minor : HW_UNKNOWN;
    gpu->device_id = property(properties, "device_id");
    int64_t simds_per_unit = property(properties, "simd_per_cu");
    if (simds_per_unit > 0 && simds % simds_per_unit == 0)
        gpu->units = simds / simds_per_unit;
    gpu->unified_memory = property(properties, "cpu_cores_count") > 0 || gpu->device_id == MI300A;
    hw_gpu_set_amd_arch(gpu, property(properties, "gfx_target_version"));

    uint64_t serial;
    hw_text digits = hw_text_field(properties, "unique_id", ' ');
    if (hw_text_digits(&digits, 10, &serial) && serial != 0)
        snprintf(gpu->uuid, sizeof gpu->uuid, "GPU-%08x%08x", (unsigned)(serial >> 32),
                 (unsigned)(serial & UINT32_MAX));

    /* Kernels that do not print the PCI domain support only domain 0. */
    int64_t domain = property(properties, "domain");
    node->domain = domain < 0 ? 0 : domain;
    node->location = property(properties, "location_id");
    return true;
}

/* From MI300 on, a card's partitions share its PCI address and are numbered in the function
 * bits. */
static bool is_partition(hw_root *root, const hw_gpu_list *list, const kfd_node *nodes, int at) {
    const hw_gpu *gpu = &list->at[at];
    if (gpu->major != 9 || gpu->minor < 4 || nodes[at].location < 0)
        return false;
    for (int i = 0; i < list->count; i++)
        if (nodes[i].location % 8 > 0 && nodes[i].domain == nodes[at].domain &&
            nodes[i].location / 8 == nodes[at].location / 8)
            return true;
    hw_text mode = hw_root_read(root, DRM "/current_compute_partition", (int)gpu->number);
    return hw_text_contains(mode, "PX") && !hw_text_contains(mode, "SPX");
}

static int64_t bank_bytes(hw_root *root, int node) {
    int64_t total = 0;
    for (int bank = 0; bank < MAX_BANKS; bank++) {
        hw_text properties = hw_root_read(root, NODES "/%d/mem_banks/%d/properties", node, bank);
        if (!properties.data)
            break;
        int64_t heap = property(properties, "heap_type");
        int64_t size = property(properties, "size_in_bytes");
        /* Heaps 1 and 2 are the frame buffer's public and private parts. */
        if ((heap == 1 || heap == 2) && size > 0 && size < INT64_MAX / MAX_BANKS)
            total += size;
    }
    return total > 0 ? total : HW_UNKNOWN;
}

/* DRM's figures are the whole card's, so they say nothing of a partition. */
static void read_card_memory(hw_root *root, hw_gpu *gpu) {
    int64_t vram = hw_root_number(root, DRM "/mem_info_vram_total", (int)gpu->number);
    if (gpu->total_bytes == HW_UNKNOWN && vram > 0)
        gpu->total_bytes = vram;
    /* An integrated GPU whose total exceeds its reserved VRAM allocates from host RAM (the GTT
     * pool). */
    const char *pool = gpu->unified_memory && gpu->total_bytes > vram ? "gtt" : "vram";
    int64_t used = hw_root_number(root, DRM "/mem_info_%s_used", (int)gpu->number, pool);
    if (used >= 0 && gpu->total_bytes >= 0)
        gpu->free_bytes = used < gpu->total_bytes ? gpu->total_bytes - used : 0;
}

static bool next_item_equals(hw_text *line, int64_t expected) {
    hw_text item;
    uint64_t value;
    if (!hw_text_split(line, ',', &item))
        return false;
    item = hw_text_trim(item);
    return hw_text_digits(&item, 16, &value) && item.size == 0 && value == (uint64_t)expected;
}

/* ROCm takes the name from libdrm's table, whose lines are "device, revision, name". */
static void read_name(hw_root *root, hw_gpu *gpu) {
    int64_t revision = hw_root_number(root, DRM "/revision", (int)gpu->number);
    hw_text table = revision < 0 ? HW_NO_TEXT : hw_root_read(root, "usr/share/libdrm/amdgpu.ids");
    for (hw_text line; hw_text_split(&table, '\n', &line);) {
        if (next_item_equals(&line, gpu->device_id) && next_item_equals(&line, revision)) {
            hw_text_copy(hw_text_trim(line), gpu->name, sizeof gpu->name);
            return;
        }
    }
    hw_text product = hw_root_read(root, DRM "/product_name", (int)gpu->number);
    hw_text_copy(hw_text_trim(product), gpu->name, sizeof gpu->name);
}

static void read_details(hw_root *root, hw_gpu_list *list, const kfd_node *nodes, int at) {
    hw_gpu *gpu = &list->at[at];
    bool partition = is_partition(root, list, nodes, at);
    if (nodes[at].location >= 0) {
        uint32_t location = (uint32_t)nodes[at].location;
        hw_gpu_set_address(gpu, root, (uint32_t)nodes[at].domain, location >> 8, location >> 3,
                           partition ? 0 : location);
    }
    if (gpu->numa_node == HW_UNKNOWN)
        gpu->numa_node = hw_root_number(root, DRM "/numa_node", (int)gpu->number);
    gpu->total_bytes = bank_bytes(root, nodes[at].id);
    if (!partition)
        read_card_memory(root, gpu);

    /* Only the first partition's render node has the card's files. */
    const hw_gpu *before = at > 0 ? gpu - 1 : NULL;
    if (partition && before && strcmp(before->pci_bus_id, gpu->pci_bus_id) == 0) {
        memcpy(gpu->name, before->name, sizeof gpu->name);
        gpu->numa_node = before->numa_node;
    } else {
        read_name(root, gpu);
    }
}

bool hw_kfd_loaded(hw_root *root) {
    hw_idset ids;
    return hw_root_numbered(root, &ids, "", NODES);
}

void hw_decode_kfd(hw_root *root, hw_gpu_list *list) {
    hw_gpu_list_clear(list);
    hw_idset ids;
    if (!hw_root_numbered(root, &ids, "", NODES))
        return;
    kfd_node nodes[HW_MAX_GPUS];
    int count = 0;
    HW_FOR_EACH_ID(id, &ids) {
        hw_gpu *gpu = hw_gpu_list_add(list);
        if (!gpu)
            break;
        nodes[count] = (kfd_node){id, 0, HW_UNKNOWN};
        count += read_node(root, &nodes[count], gpu);
        list->count = count;
    }
    for (int i = 0; i < count; i++)
        if (!list->at[i].error)
            read_details(root, list, nodes, i);
    /* Only AMD's out-of-tree module has a version of its own. */
    hw_text version = hw_text_trim(hw_root_read(root, "sys/module/amdgpu/version"));
    hw_text_copy(version, list->driver_version, sizeof list->driver_version);
}

/* Lines are "1: 1700Mhz *", where the star marks the current level. */
static int64_t current_mhz(hw_text levels) {
    for (hw_text line, label; hw_text_split(&levels, '\n', &line);) {
        uint64_t mhz;
        if (!hw_text_contains(line, "*") || !hw_text_split(&line, ':', &label))
            continue;
        line = hw_text_trim(line);
        if (hw_text_digits(&line, 10, &mhz) && mhz <= INT32_MAX)
            return (int64_t)mhz;
    }
    return HW_UNKNOWN;
}

hw_gpu_state hw_decode_drm_state(hw_root *root, int render_minor) {
    hw_gpu_state state = HW_UNKNOWN_GPU_STATE;
    hw_text text = hw_root_read(root, DRM "/vbios_version", render_minor);
    hw_text_copy(hw_text_trim(text), state.vbios, sizeof state.vbios);
    text = hw_root_read(root, DRM "/power_dpm_force_performance_level", render_minor);
    hw_text_copy(hw_text_trim(text), state.performance_level, sizeof state.performance_level);
    state.core_mhz = current_mhz(hw_root_read(root, DRM "/pp_dpm_sclk", render_minor));
    state.memory_mhz = current_mhz(hw_root_read(root, DRM "/pp_dpm_mclk", render_minor));
    return state;
}
