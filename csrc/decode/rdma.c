#include "decode/rdma.h"

#include <stdio.h>

#define ADAPTERS "sys/class/infiniband"
#define ADAPTER ADAPTERS "/%s"
#define PORT ADAPTER "/ports/%d"

#define MAX_GBPS 1000000

typedef struct {
    hw_root *root;
    hw_rdma_ports *ports;
    /* The numbers of the files in /dev/infiniband. A recording of sysfs alone has no /dev. */
    hw_idset device_files;
    bool has_dev;
} port_search;

/* Reads a one-line file of the port. States are written as "4: ACTIVE", and the number is
 * dropped. */
static void read_word(hw_root *root, const hw_rdma_port *port, const char *file, char *out,
                      size_t capacity) {
    hw_text text = hw_root_read(root, PORT "/%s", port->adapter, (int)port->port, file), number;
    if (hw_text_contains(text, ":"))
        hw_text_split(&text, ':', &number);
    hw_text_copy(hw_text_trim(text), out, capacity);
}

/* Parses a rate such as "400 Gb/sec (4X NDR)" or "2.5 Gb/sec (1X SDR)". */
static int64_t rate_mbps(hw_text text) {
    uint64_t whole;
    text = hw_text_trim(text);
    if (!hw_text_digits(&text, 10, &whole) || whole > MAX_GBPS)
        return HW_UNKNOWN;
    int64_t mbps = (int64_t)whole * 1000 + (hw_text_skip(&text, ".5") ? 500 : 0);
    return mbps > 0 && hw_text_skip(&text, " Gb/sec") ? mbps : HW_UNKNOWN;
}

typedef struct {
    hw_root *root;
    hw_rdma_port *port;
} interface_search;

static void take_interface_state(void *context, hw_text name) {
    const interface_search *search = context;
    hw_rdma_port *port = search->port;
    hw_text state = hw_root_read(search->root, ADAPTER "/device/net/%.*s/operstate", port->adapter,
                                 (int)name.size, name.data);
    if (hw_text_equals(hw_text_trim(state), "down"))
        snprintf(port->state, sizeof port->state, "DOWN");
}

static void read_port(hw_root *root, hw_rdma_port *port, bool efa) {
    const char *adapter = port->adapter;
    int number = (int)port->port;
    read_word(root, port, "state", port->state, sizeof port->state);
    read_word(root, port, "phys_state", port->physical_state, sizeof port->physical_state);
    read_word(root, port, "link_layer", port->link_layer, sizeof port->link_layer);
    port->rate_mbps = rate_mbps(hw_root_read(root, PORT "/rate", adapter, number));
    /* An EFA port always reads ACTIVE, so its network interface, if it has one, decides. */
    if (efa) {
        snprintf(port->link_layer, sizeof port->link_layer, "EFA");
        interface_search search = {root, port};
        hw_root_list(root, take_interface_state, &search, ADAPTER "/device/net", adapter);
    }
    /* Virtual functions are skipped: reading a counter sends a command to the firmware, and a host
     * can have a thousand functions. */
#define READ_COUNTER(folder, file)                                                                 \
    port->file = port->virtual_function                                                            \
                     ? HW_UNKNOWN                                                                  \
                     : hw_root_number(root, PORT "/" #folder "/" #file, adapter, number);
    HW_RDMA_COUNTERS(READ_COUNTER)
#undef READ_COUNTER
}

static void find_device_file(const port_search *search, hw_rdma_port *port) {
    hw_idset own;
    port->device_number = port->can_open = HW_UNKNOWN;
    if (hw_root_numbered(search->root, &own, "uverbs", ADAPTER "/device/infiniband_verbs",
                         port->adapter)) {
        /* Adapters of one PCI function share this folder, so any of its files will do. */
        hw_idset_intersect(&own, &search->device_files);
        port->device_number = hw_idset_next(&own, 0);
    } else if (hw_idset_count(&search->device_files) > 0) {
        return;
    }
    if (search->has_dev)
        port->can_open = port->device_number >= 0;
}

static void read_adapter(void *context, hw_text name) {
    const port_search *search = context;
    hw_root *root = search->root;
    hw_rdma_port shared = {0};
    hw_idset numbers;
    if (!hw_text_copy(name, shared.adapter, sizeof shared.adapter) ||
        !hw_root_numbered(root, &numbers, "", ADAPTER "/ports", shared.adapter))
        return;
    hw_text text = hw_root_read(root, ADAPTER "/hca_type", shared.adapter);
    hw_text_copy(hw_text_trim(text), shared.model, sizeof shared.model);
    text = hw_root_read(root, ADAPTER "/board_id", shared.adapter);
    hw_text_copy(hw_text_trim(text), shared.board, sizeof shared.board);
    text = hw_root_read(root, ADAPTER "/device/physfn/vendor", shared.adapter);
    shared.virtual_function = text.data != NULL;
    text = hw_root_read(root, ADAPTER "/device/uevent", shared.adapter);
    bool efa = hw_text_has_item(text, '\n', "DRIVER=efa");
    find_device_file(search, &shared);

    HW_FOR_EACH_ID(number, &numbers) {
        if (search->ports->count == HW_MAX_RDMA_PORTS)
            return;
        hw_rdma_port *port = &search->ports->at[search->ports->count++];
        *port = shared;
        port->port = number;
        read_port(root, port, efa);
    }
}

static void skip_entry(void *context, hw_text name) {
    (void)context;
    (void)name;
}

void hw_decode_rdma_ports(hw_root *root, hw_rdma_ports *ports) {
    port_search search = {.root = root, .ports = ports};
    search.has_dev = hw_root_numbered(root, &search.device_files, "uverbs", "dev/infiniband") ||
                     hw_root_list(root, skip_entry, NULL, "dev");
    ports->count = 0;
    hw_root_list(root, read_adapter, &search, ADAPTERS);
}
