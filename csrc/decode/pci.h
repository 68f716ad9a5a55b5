/* Where devices sit in the PCI tree, from the links in Linux's sys/. */
#ifndef HW_DECODE_PCI_H
#define HW_DECODE_PCI_H

#include "base/root.h"

/* Bridges above a device, and the device. Machines with three tiers of switches have eight. */
#define HW_PCI_MAX_DEPTH 32
/* Room for an address as text, whose domain may have eight digits. */
#define HW_PCI_TEXT 24

/* domain << 16 | bus << 8 | device << 3 | function, or HW_UNKNOWN. */
typedef int64_t hw_pci_address;

typedef struct {
    hw_pci_address address;
    int64_t numa_node;
    /* The address of the root bus's device 0, which stands for the host bridge. */
    hw_pci_address root_bus;
    /* From the root port down to the device itself. `depth` is 0 where the links do not say. */
    hw_pci_address path[HW_PCI_MAX_DEPTH];
    int depth;
} hw_pci_place;

/* The classes of `nvidia-smi topo -m`, nearest first. */
typedef enum {
    HW_PCI_SELF,
    HW_PCI_PIX,  /* at most one switch */
    HW_PCI_PXB,  /* several switches */
    HW_PCI_PHB,  /* a host bridge */
    HW_PCI_NODE, /* two host bridges of one NUMA node */
    HW_PCI_SYS,  /* the link between NUMA nodes */
    HW_PCI_UNKNOWN
} hw_pci_distance;

/* For two GPUs with a link of their own beside PCI. `links` may be HW_UNKNOWN. */
typedef void hw_peer_visitor(void *context, hw_pci_address from, hw_pci_address to, int64_t links);

/* "0000:3b:00.0". */
hw_pci_address hw_pci_parse(hw_text text);
/* Empty for an unknown address. */
void hw_pci_format(hw_pci_address address, char text[HW_PCI_TEXT]);

/* Takes the place from a path such as "../devices/pci0000:00/0000:00:01.1/0000:01:00.0". */
void hw_pci_parse_path(hw_text path, hw_pci_place *place);
void hw_pci_locate(hw_root *root, hw_pci_address address, hw_pci_place *place);
/* `one_node` says that the machine has one NUMA node, which firmware then often leaves unstated. */
hw_pci_distance hw_pci_distance_between(const hw_pci_place *a, const hw_pci_place *b,
                                        bool one_node);

/* The devices with the vendor and base class of the one at `address`, itself included, whether or
 * not this process may use them. Returns how many, which is at most `capacity`. */
int hw_pci_same_kind(hw_root *root, hw_pci_address address, hw_pci_address *found, int capacity);

typedef struct {
    char name[64];
    /* The second is known only for an SR-IOV virtual function. */
    hw_pci_address address, physical_function;
} hw_rdma_adapter;

/* InfiniBand, RoCE and EFA adapters on the PCI bus, in no order. Returns how many, as above. */
int hw_pci_rdma_adapters(hw_root *root, hw_rdma_adapter *found, int capacity);

#endif
