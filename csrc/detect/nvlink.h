/* Which of the running machine's NVIDIA GPUs are joined by NVLink. */
#ifndef HW_DETECT_NVLINK_H
#define HW_DETECT_NVLINK_H

#include "decode/pci.h"

/* Visits each pair that is joined directly or through NVSwitches, once from each end. False if NVML
 * is not started or cannot say. */
bool hw_nvlink_peers(hw_peer_visitor *visit, void *context);

#endif
