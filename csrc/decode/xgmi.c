#include "decode/xgmi.h"

#define NODES "sys/class/kfd/kfd/topology/nodes"

/* CRAT_IOLINK_TYPE_XGMI in Linux's kfd_crat.h. */
#define XGMI_LINK 11
/* CPUs, cards and their partitions together. */
#define MAX_NODES 512

static int64_t property(hw_text properties, const char *key) {
    return hw_text_number(hw_text_field(properties, key, ' '));
}

/* A node's PCI address. It is HW_UNKNOWN for a CPU, which xGMI can reach too, and for a GPU that
 * this process may not use. */
static hw_pci_address gpu_address(hw_root *root, int node) {
    hw_text properties = hw_root_read(root, NODES "/%d/properties", node);
    int64_t location = property(properties, "location_id"), domain = property(properties, "domain");
    if (property(properties, "simd_count") <= 0 || location < 0 || location > UINT16_MAX ||
        domain > UINT32_MAX)
        return HW_UNKNOWN;
    return (domain < 0 ? 0 : domain << 16) | location;
}

/* A card's partitions are numbered in the PCI function bits, and each repeats the first one's
 * links. */
static bool is_later_partition(const hw_pci_address *addresses, int node) {
    return node > 0 && addresses[node - 1] != HW_UNKNOWN &&
           addresses[node - 1] >> 3 == addresses[node] >> 3;
}

bool hw_decode_xgmi(hw_root *root, hw_peer_visitor *visit, void *context) {
    hw_idset nodes, links;
    hw_pci_address addresses[MAX_NODES];
    hw_root_numbered(root, &nodes, "", NODES);
    for (int node = 0; node < MAX_NODES; node++)
        addresses[node] = hw_idset_has(&nodes, node) ? gpu_address(root, node) : HW_UNKNOWN;

    bool listed = false;
    for (int node = 0; node < MAX_NODES; node++) {
        if (addresses[node] == HW_UNKNOWN || is_later_partition(addresses, node))
            continue;
        listed |= hw_root_numbered(root, &links, "", NODES "/%d/io_links", node);
        HW_FOR_EACH_ID(link, &links) {
            hw_text properties = hw_root_read(root, NODES "/%d/io_links/%d/properties", node, link);
            int64_t peer = property(properties, "node_to");
            if (property(properties, "type") == XGMI_LINK && peer >= 0 && peer < MAX_NODES &&
                addresses[peer] != HW_UNKNOWN && !is_later_partition(addresses, (int)peer))
                visit(context, addresses[node], addresses[peer], HW_UNKNOWN);
        }
    }
    return listed;
}
