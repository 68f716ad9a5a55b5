/* libFuzzer's entry point for every parser of untrusted input. The variable PARSER selects one. */
#include <stdlib.h>
#include <string.h>

#include "decode/accelerators.h"
#include "decode/gpu_health.h"
#include "decode/gpu_mask.h"
#include "decode/gpu_usage.h"
#include "decode/kfd.h"
#include "decode/last_cache.h"
#include "decode/limits.h"
#include "decode/process.h"
#include "decode/rdma.h"
#include "decode/surroundings.h"
#include "decode/torch_archs.h"
#include "decode/windows.h"
#include "decode/xgmi.h"
#include "detect/machine.h"

static void require(bool holds) {
    if (!holds)
        abort();
}

/* Reads a file from a fake file system that is encoded in the fuzzer's input. A section
 * "@END\ncontents" gives the contents of every path that ends with END. Each read gets a new buffer
 * of the exact size, so that ASan catches a read past the end of a file, or the use of a file's
 * contents after the next file has been read. */
static hw_status read_section(hw_root *root, const char *path, size_t enough) {
    (void)enough;
    hw_text rest = *(const hw_text *)root->backend, section, end;
    size_t length = strlen(path);
    while (hw_text_split(&rest, '@', &section)) {
        if (!hw_text_split(&section, '\n', &end) || end.size == 0 || end.size > length ||
            memcmp(path + length - end.size, end.data, end.size) != 0)
            continue;
        free(root->buffer);
        root->buffer = section.size ? malloc(section.size) : NULL;
        root->size = root->buffer ? section.size : 0;
        if (root->buffer)
            memcpy(root->buffer, section.data, section.size);
        return HW_OK;
    }
    return HW_ABSENT;
}

static hw_status read_link(hw_root *root, const char *path) {
    return read_section(root, path, 0);
}

static hw_status list_some(hw_root *root, const char *path, hw_entry_visitor *visit,
                           void *context) {
    (void)root;
    (void)path;
    hw_text names =
                hw_text_of("0 1 2 node0 node5 index0 index1 cpu0 cpu1 cpu9 hwmon3 umc_err_count"),
            name;
    while (hw_text_word(&names, &name))
        visit(context, name);
    return HW_OK;
}

static void finish_cpu(hw_cpu *cpu) {
    require(cpu->physical <= cpu->logical && cpu->performance_cores <= cpu->physical);
    require(cpu->packages <= cpu->logical && cpu->quota >= 0 && hw_cpu_usable(cpu) != 0);
    for (int i = 0; i < cpu->cache_count; i++)
        require(cpu->caches[i].size_bytes > 0 && cpu->caches[i].instances != 0);
    hw_cpu_free(cpu);
}

static void cpu_lists(hw_text text) {
    hw_idset set;
    require(hw_idset_parse_list(text, &set) || hw_idset_count(&set) == 0);
    require(hw_idset_parse_mask(text, &set) || hw_idset_count(&set) == 0);
}

static void limits(hw_root *root) {
    hw_idset cpus;
    hw_memory memory = hw_detect_memory(root, true);
    hw_detect_job_memory(root, HW_UNKNOWN, &memory);
    require(memory.resident_available < 0 || memory.resident_available >= memory.usable_available);
    require(memory.total < 0 || memory.usable <= memory.total);
    require(hw_linux_cpu_quota(root) >= 0 && hw_linux_throttled_ns(root) >= HW_UNKNOWN);
    hw_linux_affinity(root, &cpus);
}

static void machine(hw_root *root, const hw_cpuid *dump) {
    hw_cpu cpu;
    hw_host host;
    hw_detect_host(root, dump, &host);
    hw_detect_cpu(root, dump, &cpu);
    finish_cpu(&cpu);
}

static void cpuid_dump(hw_root *root, hw_text text) {
    hw_cpuid dump;
    if (hw_cpuid_parse(&dump, text))
        machine(root, &dump);
}

static void gpu_masks(hw_text text) {
    const hw_text uuids[] = {hw_text_of("GPU-ab"), hw_text_of("GPU-ac"), HW_NO_TEXT};
    hw_gpu_choice choices[2];
    hw_decode_cuda_mask(text, uuids, 3, &choices[0]);
    hw_decode_rocr_mask(text, uuids, 3, &choices[1]);
    for (const hw_gpu_choice *choice = choices; choice < choices + 2; choice++)
        for (int i = 0, seen = 0; i < choice->count; seen |= 1 << choice->at[i++])
            require(choice->at[i] >= 0 && choice->at[i] < 3 && !(seen >> choice->at[i] & 1));
}

static void note_device(void *context, int64_t device, int64_t kind) {
    (void)context;
    require(device >= HW_UNKNOWN && kind >= HW_UNKNOWN);
}

static void kfd(hw_root *root) {
    static hw_gpu_list list;
    hw_decode_kfd(root, &list);
    for (int i = 0; i < list.count; i++)
        require(list.at[i].free_bytes <= list.at[i].total_bytes);
    hw_decode_drm_state(root, 128);
    hw_pci_devices_of(root, 0x1002, note_device, NULL);
    hw_has_dxg(root);
}

static void health(hw_root *root) {
    static hw_rdma_ports ports;
    hw_gpu_health card = hw_decode_amd_health(root, 128);
    require(card.ecc_uncorrected >= HW_UNKNOWN && card.active_links >= HW_UNKNOWN);
    for (hw_gpu_usage_part part = HW_GPU_ACTIVITY; part <= HW_GPU_PROCESSES; part++) {
        hw_gpu_usage usage;
        hw_decode_amd_usage(root, 128, part, &usage);
        require(usage.busy_percent <= 100 && usage.process_count <= HW_MAX_GPU_PROCESSES);
    }
    hw_decode_has_nvswitch(root);
    hw_decode_rdma_ports(root, &ports);
    for (int i = 0; i < ports.count; i++)
        require(ports.at[i].rate_mbps == HW_UNKNOWN || ports.at[i].rate_mbps > 0);
}

static void note_peers(void *context, hw_pci_address from, hw_pci_address to, int64_t links) {
    (void)context;
    require(from >= 0 && to >= 0 && links >= HW_UNKNOWN);
}

static void pci_tree(hw_root *root, hw_text text) {
    static int32_t caches[HW_MAX_IDS];
    hw_pci_place named = {.address = hw_pci_parse(text)}, linked;
    hw_pci_parse_path(text, &named);
    hw_pci_locate(root, 0, &linked);
    require(named.depth <= HW_PCI_MAX_DEPTH && linked.depth <= HW_PCI_MAX_DEPTH);
    require(hw_pci_distance_between(&named, &linked, true) ==
            hw_pci_distance_between(&linked, &named, true));
    hw_rdma_adapter adapters[4];
    hw_pci_address alike[4];
    require(hw_pci_rdma_adapters(root, adapters, 4) <= 4 &&
            hw_pci_same_kind(root, 0, alike, 4) <= 4);
    hw_decode_xgmi(root, note_peers, NULL);
    hw_idset cpus;
    hw_idset_parse_list(hw_text_of("0-3,9"), &cpus);
    hw_sysfs_last_caches(root, &cpus, caches);
}

static size_t read_text(void *context, uint64_t offset, char *buffer, size_t size) {
    const hw_text *text = context;
    if (offset >= text->size)
        return 0;
    size = size < text->size - offset ? size : text->size - (size_t)offset;
    memcpy(buffer, text->data + offset, size);
    return size;
}

static void torch_archs(hw_text text) {
    char list[HW_MAX_ARCH_LIST];
    if (hw_decode_torch_archs(&(hw_binary_file){read_text, &text}, list))
        require(list[0] && hw_text_contains(text, list));
}

static void windows_records(hw_text text) {
    hw_cpu cpu;
    hw_cpu_init(&cpu);
    hw_windows_cpu(&(hw_raw_processors){(unsigned char *)text.data, text.size, 5, 2500}, &cpu);
    finish_cpu(&cpu);
}

static void process_files(hw_text text) {
    hw_process_stat stat;
    if (hw_decode_stat(text, &stat))
        require(stat.ticks >= 0 && stat.faults >= 0 && strlen(stat.name) < sizeof stat.name);
    bool (*const decoders[])(hw_text, int64_t *, int64_t *) = {
        hw_decode_statm, hw_decode_schedstat, hw_decode_io, hw_decode_smaps_rollup};
    for (size_t i = 0; i < HW_COUNT(decoders); i++) {
        int64_t first = 0, second = 0;
        decoders[i](text, &first, &second);
        require(first >= 0 && second >= 0 && first <= HW_MAX_COUNTER && second <= HW_MAX_COUNTER);
    }
    require(hw_environ_number(text, "RANK") <= INT32_MAX);
    hw_waits_for_data(text);
}

/* The input is cut at each '~', and each part is the machine at the time of one sample. */
static void surroundings(hw_root *root, hw_text text) {
    hw_surroundings around = {0};
    for (hw_text part; hw_text_split(&text, '~', &part);) {
        hw_system_sample sample = {0};
        root->backend = &part;
        hw_surroundings_locate(&around, root, "1");
        hw_surroundings_read(&around, root, true, &sample);
#define REQUIRE_COUNT(name) require(sample.name >= HW_UNKNOWN);
        HW_SYSTEM_FIELDS(REQUIRE_COUNT)
#undef REQUIRE_COUNT
    }
    root->backend = NULL;
    hw_surroundings_free(&around);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    hw_text text = {(const char *)data, size}, parser = hw_text_of(getenv("PARSER"));
    hw_root root = {
        .read = read_section, .read_link = read_link, .list = list_some, .backend = &text};
    if (hw_text_equals(parser, "cpu_lists"))
        cpu_lists(text);
    else if (hw_text_equals(parser, "mountinfo"))
        limits(&root);
    else if (hw_text_equals(parser, "cpuinfo") || hw_text_equals(parser, "sysfs"))
        machine(&root, NULL);
    else if (hw_text_equals(parser, "cpuid"))
        cpuid_dump(&root, text);
    else if (hw_text_equals(parser, "gpu_masks"))
        gpu_masks(text);
    else if (hw_text_equals(parser, "kfd"))
        kfd(&root);
    else if (hw_text_equals(parser, "health"))
        health(&root);
    else if (hw_text_equals(parser, "pci"))
        pci_tree(&root, text);
    else if (hw_text_equals(parser, "torch_archs"))
        torch_archs(text);
    else if (hw_text_equals(parser, "windows"))
        windows_records(text);
    else if (hw_text_equals(parser, "process"))
        process_files(text);
    else if (hw_text_equals(parser, "surroundings"))
        surroundings(&root, text);
    else
        abort();
    hw_root_close(&root);
    return 0;
}
