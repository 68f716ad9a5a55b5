/* Where devices sit in the PCI tree, from the links in Linux's sys/. */
#ifndef HW_DECODE_PCI_H
#define HW_DECODE_PCI_H

#include "base/root.h"

/* The limit on the length of a device's path, which counts the bridges above it and the device
 * itself. On machines with three tiers of switches the length is eight. */
#define HW_PCI_MAX_DEPTH 32
/* Room for an address as text, whose domain may have eight digits. */
#define HW_PCI_TEXT 24

/* domain << 16 | bus << 8 | device << 3 | function, or HW_UNKNOWN. */
typedef int64_t hw_pci_address;

typedef struct {
    hw_pci_address address;
    int64_t numa_node;
    /* The address of the root bus's device 0, which identifies the host bridge. */
    hw_pci_address root_bus;
    /* The path from the root port down to the device itself. `depth` is 0 if the path is
     * unknown. */
    hw_pci_address path[HW_PCI_MAX_DEPTH];
    int depth;
} hw_pci_place;

/* The distance labels of `nvidia-smi topo -m`, nearest first. */
typedef enum {
    HW_PCI_SELF,
    HW_PCI_PIX,  /* at most one switch */
    HW_PCI_PXB,  /* several switches */
    HW_PCI_PHB,  /* a host bridge */
    HW_PCI_NODE, /* two host bridges of one NUMA node */
    HW_PCI_SYS,  /* the link between NUMA nodes */
    HW_PCI_UNKNOWN
} hw_pci_distance;

/* Called for two GPUs that are linked by NVLink or xGMI. The count `links` may be HW_UNKNOWN. */
typedef void hw_peer_visitor(void *context, hw_pci_address from, hw_pci_address to, int64_t links);

/* Parses an address such as "0000:3b:00.0". Returns HW_UNKNOWN if it is malformed. */
hw_pci_address hw_pci_parse(hw_text text);
/* Writes the address as text, or "" if it is unknown. */
void hw_pci_format(hw_pci_address address, char text[HW_PCI_TEXT]);

/* Fills `place` from a sysfs path such as "../devices/pci0000:00/0000:00:01.1/0000:01:00.0". */
void hw_pci_parse_path(hw_text path, hw_pci_place *place);
void hw_pci_locate(hw_root *root, hw_pci_address address, hw_pci_place *place);
/* `one_node` is true if the machine has one NUMA node. Firmware then often leaves the devices'
 * nodes unset. */
hw_pci_distance hw_pci_distance_between(const hw_pci_place *a, const hw_pci_place *b,
                                        bool one_node);

/* Finds the devices with the same vendor and base class as the one at `address`, including that
 * one, whether or not this process may use them. Returns their count, which is at most
 * `capacity`. */
int hw_pci_same_kind(hw_root *root, hw_pci_address address, hw_pci_address *found, int capacity);

typedef struct {
    char name[64];
    /* `physical_function` is known only for an SR-IOV virtual function. */
    hw_pci_address address, physical_function;
} hw_rdma_adapter;

/* Finds the InfiniBand, RoCE and EFA adapters on the PCI bus, in no particular order. Returns their
 * count, which is at most `capacity`. */
int hw_pci_rdma_adapters(hw_root *root, hw_rdma_adapter *found, int capacity);

#endif
