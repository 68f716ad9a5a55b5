/* Detects a hypervisor or a container. The detectors return a static name, or NULL if there is
 * none. */
#ifndef HW_DECODE_VIRTUALIZATION_H
#define HW_DECODE_VIRTUALIZATION_H

#include "base/root.h"

/* Recognises a hypervisor by the firmware's "VENDOR PRODUCT" string. */
const char *hw_hypervisor_of_identity(hw_text identity);
const char *hw_linux_hypervisor(hw_root *root);
const char *hw_linux_container(hw_root *root);
/* Writes the firmware's "VENDOR PRODUCT" string, which may be empty. */
void hw_linux_identity(hw_root *root, char *identity, size_t capacity);

#endif
