/* Which AMD GPUs are joined by xGMI, from the kernel's KFD files. */
#ifndef HW_DECODE_XGMI_H
#define HW_DECODE_XGMI_H

#include "decode/pci.h"

/* Visits each pair that is joined directly, once from each end. False if no links are listed. */
bool hw_decode_xgmi(hw_root *root, hw_peer_visitor *visit, void *context);

#endif
