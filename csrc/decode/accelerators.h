/* Finds accelerators through Linux's own files, without their vendors' libraries. */
#ifndef HW_DECODE_ACCELERATORS_H
#define HW_DECODE_ACCELERATORS_H

#include "base/root.h"

/* `kind` is the base class and the subclass, such as 0x0302. Either number may be HW_UNKNOWN. */
typedef void hw_pci_device_visitor(void *context, int64_t device, int64_t kind);

/* Visits each device of one PCI vendor, with or without a driver. False if the bus cannot be
 * listed. */
bool hw_pci_devices_of(hw_root *root, int64_t vendor, hw_pci_device_visitor *visit, void *context);

/* Whether /dev/dxg exists. WSL2 exposes Windows's GPUs through it, without revealing their
 * vendor. */
bool hw_has_dxg(hw_root *root);

#endif
