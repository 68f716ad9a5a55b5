#include "decode/node_memory.h"

#include "decode/pci.h"

#define NODES "sys/devices/system/node"
#define CARDS "proc/driver/nvidia/gpus"
#define MAX_CARDS 64
/* No node is so large, and sums of such numbers over every node still fit. */
#define MAX_NODE_BYTES (INT64_C(1) << 50)
/* The most nodes that Linux can be built for. */
#define MAX_NODES 1024

typedef struct {
    hw_root *root;
    /* `candidates` are the nodes with no CPUs, and `nodes` are those of them that are a GPU's
     * memory. */
    hw_idset candidates, nodes;
    /* The last card found that reports a node, and that node. */
    hw_pci_address card;
    int node;
} gpu_node_search;

/* The line is "Node 1 MemFree:   99614720 kB", and counts of huge pages have no unit. */
static int64_t node_field(hw_text lines, const char *name, int64_t (*parse)(hw_text)) {
    for (hw_text line, word; hw_text_split(&lines, '\n', &line);) {
        hw_text_word(&line, &word);
        hw_text_word(&line, &word);
        int64_t value = parse(hw_text_field(line, name, ':'));
        if (value >= 0 && value < MAX_NODE_BYTES)
            return value;
    }
    return 0;
}

static void add_node(hw_root *root, int node, hw_node_sums *sums) {
    static const char *const spare[] = {"MemFree", "Active(file)", "Inactive(file)",
                                        "SReclaimable"};
    hw_text lines = hw_root_read(root, NODES "/node%d/meminfo", node);
    sums->total += node_field(lines, "MemTotal", hw_text_size);
    sums->huge_pages += node_field(lines, "HugePages_Total", hw_text_number);
    for (size_t i = 0; i < HW_COUNT(spare); i++)
        sums->spare += node_field(lines, spare[i], hw_text_size);
}

static int64_t size_of_node(hw_root *root, int node) {
    hw_node_sums sums = {0};
    add_node(root, node, &sums);
    return sums.total;
}

static bool has_cpus(hw_root *root, int node) {
    return hw_text_trim(hw_root_read(root, NODES "/node%d/cpulist", node)).size > 0;
}

/* Only a card whose memory is coherent with the CPUs has a numa_status file. */
static void add_node_of_card(void *context, hw_text entry) {
    gpu_node_search *found = context;
    char name[HW_PCI_TEXT];
    if (!hw_text_copy(entry, name, sizeof name))
        return;
    hw_text status = hw_root_read(found->root, CARDS "/%s/numa_status", name);
    int64_t node = hw_text_number(hw_text_field(status, "Node", ':'));
    if (!hw_idset_has(&found->candidates, node))
        return;
    hw_idset_add(&found->nodes, node);
    found->card = hw_pci_parse(entry);
    found->node = (int)node;
}

static void assume_all_are_cards(void *context, hw_text entry) {
    (void)entry;
    gpu_node_search *found = context;
    found->nodes = found->candidates;
}

/* A container's driver folder lists only its own cards. Each further card on the bus accounts for
 * one node that has no CPU and exactly the size of a listed card's. */
static void add_hidden_cards(gpu_node_search *found) {
    hw_pci_address on_bus[MAX_CARDS];
    int64_t size = size_of_node(found->root, found->node);
    int cards = HW_UNKNOWN;
    HW_FOR_EACH_ID(node, &found->candidates) {
        if (hw_idset_has(&found->nodes, node) || size_of_node(found->root, node) != size)
            continue;
        if (cards < 0)
            cards = hw_pci_same_kind(found->root, found->card, on_bus, MAX_CARDS);
        if (hw_idset_count(&found->nodes) < cards)
            hw_idset_add(&found->nodes, node);
    }
}

/* The nodes that the process's cpuset allows, or all of `nodes` if that is unknown. */
static hw_idset allowed_among(hw_root *root, const hw_idset *nodes) {
    hw_idset allowed;
    hw_text status = hw_root_read(root, "proc/self/status");
    hw_idset_parse_list(hw_text_field(status, "Mems_allowed_list", ':'), &allowed);
    hw_idset_intersect(&allowed, nodes);
    return hw_idset_next(&allowed, 0) >= 0 ? allowed : *nodes;
}

hw_node_memory hw_linux_node_memory(hw_root *root, bool ask_driver) {
    hw_node_memory memory = {0};
    hw_idset nodes;
    if (!hw_idset_parse_list(hw_root_read(root, NODES "/has_memory"), &nodes))
        hw_root_numbered(root, &nodes, "node", NODES);
    if (hw_idset_count(&nodes) < 2 || hw_idset_next(&nodes, MAX_NODES) >= 0)
        return memory;

    gpu_node_search found = {.root = root, .node = HW_UNKNOWN};
    HW_FOR_EACH_ID(node, &nodes)
        if (!has_cpus(root, node))
            hw_idset_add(&found.candidates, node);
    if (hw_idset_count(&found.candidates) > 0)
        hw_root_list(root, ask_driver ? add_node_of_card : assume_all_are_cards, &found, CARDS);
    bool has_gpu_nodes = hw_idset_count(&found.nodes) > 0;
    memory.needs_driver = has_gpu_nodes && !ask_driver;
    hw_idset allowed = allowed_among(root, &nodes);
    if (found.node >= 0)
        add_hidden_cards(&found);
    if (!has_gpu_nodes && hw_idset_count(&allowed) == hw_idset_count(&nodes))
        return memory;
    HW_FOR_EACH_ID(node, &nodes) {
        hw_node_sums *ram = hw_idset_has(&allowed, node) ? &memory.allowed : &memory.forbidden;
        add_node(root, node, hw_idset_has(&found.nodes, node) ? &memory.cards : ram);
    }
    return memory;
}
