#include "decode/pci.h"

#include <stdio.h>

#define DEVICES "sys/bus/pci/devices"
#define ADAPTERS "sys/class/infiniband"

/* Consumes "0000:3b", and gives the address of that bus's device 0. */
static hw_pci_address parse_bus(hw_text *rest) {
    uint64_t domain, bus;
    if (!hw_text_digits(rest, 16, &domain) || !hw_text_skip(rest, ":") ||
        !hw_text_digits(rest, 16, &bus) || domain > UINT32_MAX || bus > 0xFF)
        return HW_UNKNOWN;
    return (hw_pci_address)(domain << 16 | bus << 8);
}

hw_pci_address hw_pci_parse(hw_text text) {
    uint64_t device, function;
    hw_pci_address bus = parse_bus(&text);
    if (bus == HW_UNKNOWN || !hw_text_skip(&text, ":") || !hw_text_digits(&text, 16, &device) ||
        !hw_text_skip(&text, ".") || !hw_text_digits(&text, 16, &function) || text.size > 0 ||
        device > 0x1F || function > 7)
        return HW_UNKNOWN;
    return bus | (hw_pci_address)(device << 3 | function);
}

void hw_pci_format(hw_pci_address address, char text[HW_PCI_TEXT]) {
    text[0] = '\0';
    if (address != HW_UNKNOWN)
        snprintf(text, HW_PCI_TEXT, "%04x:%02x:%02x.%x", (unsigned)(address >> 16),
                 (unsigned)(address >> 8 & 0xFF), (unsigned)(address >> 3 & 0x1F),
                 (unsigned)(address & 7));
}

/* The path can contain other components, which are skipped: a platform's or hypervisor's buses
 * above the root bus, and a second root bus below Intel's VMD. */
void hw_pci_parse_path(hw_text path, hw_pci_place *place) {
    *place = (hw_pci_place){.address = HW_UNKNOWN, .numa_node = HW_UNKNOWN, .root_bus = HW_UNKNOWN};
    int count = 0;
    for (hw_text name; hw_text_split(&path, '/', &name);) {
        hw_pci_address address = hw_pci_parse(name);
        if (address != HW_UNKNOWN) {
            place->address = address;
            if (count < HW_PCI_MAX_DEPTH)
                place->path[count] = address;
            count++;
        } else if (count == 0 && hw_text_skip(&name, "pci")) {
            place->root_bus = parse_bus(&name);
        }
    }
    place->depth = place->root_bus != HW_UNKNOWN && count <= HW_PCI_MAX_DEPTH ? count : 0;
}

void hw_pci_locate(hw_root *root, hw_pci_address address, hw_pci_place *place) {
    char name[HW_PCI_TEXT];
    hw_pci_format(address, name);
    hw_pci_parse_path(name[0] ? hw_root_read_link(root, DEVICES "/%s", name) : HW_NO_TEXT, place);
    if (place->address != address)
        place->depth = 0;
    place->address = address;
    if (name[0])
        place->numa_node = hw_root_number(root, DEVICES "/%s/numa_node", name);
}

static hw_pci_distance under_one_host_bridge(const hw_pci_place *a, const hw_pci_place *b) {
    int shared = 0;
    while (shared < a->depth && shared < b->depth && a->path[shared] == b->path[shared])
        shared++;
    if (shared == 0)
        return HW_PCI_PHB;
    /* A switch shows as two bridges. Below its upstream port lie a downstream port and a device. */
    return a->depth - shared <= 2 && b->depth - shared <= 2 ? HW_PCI_PIX : HW_PCI_PXB;
}

hw_pci_distance hw_pci_distance_between(const hw_pci_place *a, const hw_pci_place *b,
                                        bool one_node) {
    if (a->address == HW_UNKNOWN || b->address == HW_UNKNOWN)
        return HW_PCI_UNKNOWN;
    if (a->address >> 3 == b->address >> 3) /* functions of one card */
        return a->address == b->address ? HW_PCI_SELF : HW_PCI_PIX;
    bool placed = a->depth > 0 && b->depth > 0;
    if (placed && a->root_bus == b->root_bus)
        return under_one_host_bridge(a, b);
    bool on_nodes = a->numa_node != HW_UNKNOWN && b->numa_node != HW_UNKNOWN;
    if (on_nodes && a->numa_node != b->numa_node)
        return HW_PCI_SYS;
    return placed && (on_nodes || one_node) ? HW_PCI_NODE : HW_PCI_UNKNOWN;
}

typedef struct {
    hw_root *root;
    int64_t vendor, base_class;
    hw_pci_address *found;
    int count, capacity;
} kind_search;

static int64_t read_base_class(hw_root *root, const char *name) {
    int64_t code = hw_root_number(root, DEVICES "/%s/class", name);
    return code == HW_UNKNOWN ? HW_UNKNOWN : code >> 16;
}

static void add_if_same_kind(void *context, hw_text entry) {
    kind_search *search = context;
    char name[HW_PCI_TEXT];
    hw_pci_address address = hw_pci_parse(entry);
    hw_pci_format(address, name);
    if (name[0] && search->count < search->capacity &&
        hw_root_number(search->root, DEVICES "/%s/vendor", name) == search->vendor &&
        read_base_class(search->root, name) == search->base_class)
        search->found[search->count++] = address;
}

int hw_pci_same_kind(hw_root *root, hw_pci_address address, hw_pci_address *found, int capacity) {
    char name[HW_PCI_TEXT];
    hw_pci_format(address, name);
    kind_search search = {.root = root, .found = found, .capacity = capacity};
    search.vendor = name[0] ? hw_root_number(root, DEVICES "/%s/vendor", name) : HW_UNKNOWN;
    search.base_class = name[0] ? read_base_class(root, name) : HW_UNKNOWN;
    if (search.vendor != HW_UNKNOWN && search.base_class != HW_UNKNOWN)
        hw_root_list(root, add_if_same_kind, &search, DEVICES);
    return search.count;
}

typedef struct {
    hw_root *root;
    hw_rdma_adapter *found;
    int count, capacity;
} adapter_search;

static hw_pci_address last_address_in(hw_text link) {
    hw_pci_place place;
    hw_pci_parse_path(link, &place);
    return place.address;
}

static void add_adapter(void *context, hw_text entry) {
    adapter_search *search = context;
    hw_rdma_adapter adapter;
    if (search->count == search->capacity ||
        !hw_text_copy(entry, adapter.name, sizeof adapter.name))
        return;
    adapter.address =
        last_address_in(hw_root_read_link(search->root, ADAPTERS "/%s/device", adapter.name));
    /* A subfunction's device is not a PCI one, but lies below one. */
    if (adapter.address == HW_UNKNOWN)
        adapter.address =
            last_address_in(hw_root_read_link(search->root, ADAPTERS "/%s", adapter.name));
    if (adapter.address == HW_UNKNOWN)
        return;
    char name[HW_PCI_TEXT];
    hw_pci_format(adapter.address, name);
    adapter.physical_function =
        last_address_in(hw_root_read_link(search->root, DEVICES "/%s/physfn", name));
    search->found[search->count++] = adapter;
}

int hw_pci_rdma_adapters(hw_root *root, hw_rdma_adapter *found, int capacity) {
    adapter_search search = {.root = root, .found = found, .capacity = capacity};
    hw_root_list(root, add_adapter, &search, ADAPTERS);
    return search.count;
}
