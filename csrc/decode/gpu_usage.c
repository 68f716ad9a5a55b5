#include "decode/gpu_usage.h"

#define DRM "sys/class/drm/renderD%d/device"
#define KFD "sys/class/kfd/kfd"

void hw_gpu_usage_clear(hw_gpu_usage *usage) {
    usage->error = 0;
    usage->busy_percent = usage->memory_bytes = usage->power_mw = usage->slowdowns = HW_UNKNOWN;
    usage->energy_mj = usage->ecc_uncorrected = usage->process_count = HW_UNKNOWN;
}

void hw_gpu_usage_add_process(hw_gpu_usage *usage, uint32_t pid) {
    if (usage->process_count >= 0 && usage->process_count < HW_MAX_GPU_PROCESSES)
        usage->pids[usage->process_count++] = pid;
}

/* hwmon counts in millionths of a watt or joule. Returns thousandths, from the first file that
 * can be read. `second_file` may be NULL. */
static int64_t read_sensor(hw_root *root, int render_minor, const char *file,
                           const char *second_file) {
    hw_idset monitors;
    if (!hw_root_numbered(root, &monitors, "hwmon", DRM "/hwmon", render_minor))
        return HW_UNKNOWN;
    int first = hw_idset_next(&monitors, 0);
    int64_t value = hw_root_number(root, DRM "/hwmon/hwmon%d/%s", render_minor, first, file);
    if (value < 0 && second_file)
        value = hw_root_number(root, DRM "/hwmon/hwmon%d/%s", render_minor, first, second_file);
    return value < 0 ? HW_UNKNOWN : value / 1000;
}

/* KFD's own id for the GPU with this render node. */
static int64_t kfd_gpu_id(hw_root *root, int render_minor) {
    hw_idset nodes;
    if (!hw_root_numbered(root, &nodes, "", KFD "/topology/nodes"))
        return HW_UNKNOWN;
    HW_FOR_EACH_ID(node, &nodes) {
        hw_text properties = hw_root_read(root, KFD "/topology/nodes/%d/properties", node);
        if (hw_text_number(hw_text_field(properties, "drm_render_minor", ' ')) == render_minor)
            return hw_root_number(root, KFD "/topology/nodes/%d/gpu_id", node);
    }
    return HW_UNKNOWN;
}

typedef struct {
    hw_root *root;
    unsigned gpu_id;
    hw_gpu_usage *usage;
    bool unreadable;
} process_search;

/* A process that has opened KFD has a file for every GPU, which holds 0 for those that it does not
 * use. */
static void add_if_it_holds_memory(void *context, hw_text name) {
    process_search *search = context;
    int64_t pid = hw_text_number(name);
    if (pid <= 0 || pid > INT32_MAX)
        return;
    if (hw_root_number(search->root, KFD "/proc/%d/vram_%u", (int)pid, search->gpu_id) > 0)
        hw_gpu_usage_add_process(search->usage, (uint32_t)pid);
    search->unreadable |= search->root->status == HW_DENIED;
}

static void read_processes(hw_root *root, int render_minor, hw_gpu_usage *usage) {
    int64_t gpu_id = kfd_gpu_id(root, render_minor);
    if (gpu_id <= 0 || gpu_id > UINT32_MAX)
        return;
    process_search search = {root, (unsigned)gpu_id, usage, false};
    usage->process_count = 0;
    bool listed = hw_root_list(root, add_if_it_holds_memory, &search, KFD "/proc");
    if (!listed || (search.unreadable && usage->process_count == 0))
        usage->process_count = HW_UNKNOWN;
}

void hw_decode_amd_usage(hw_root *root, int render_minor, hw_gpu_usage_part part,
                         hw_gpu_usage *usage) {
    hw_gpu_usage_clear(usage);
    if (part == HW_GPU_ACTIVITY) {
        int64_t busy = hw_root_number(root, DRM "/gpu_busy_percent", render_minor);
        usage->busy_percent = busy <= 100 ? busy : HW_UNKNOWN;
        usage->memory_bytes = hw_root_number(root, DRM "/mem_info_vram_used", render_minor);
        usage->power_mw = read_sensor(root, render_minor, "power1_average", "power1_input");
    } else if (part == HW_GPU_COUNTERS) {
        usage->energy_mj = read_sensor(root, render_minor, "energy1_input", NULL);
    } else {
        read_processes(root, render_minor, usage);
    }
}
