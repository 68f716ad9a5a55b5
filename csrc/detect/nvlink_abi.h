/* The NVML functions that report where NVLinks lead. tests/sim/nvml/nvlink.c checks them against
 * NVIDIA's header. */
#ifndef HW_DETECT_NVLINK_ABI_H
#define HW_DETECT_NVLINK_ABI_H

#include "detect/nvidia_abi.h"

enum { HW_NVLINK_MAX_LINKS = 36, HW_NVLINK_TO_SWITCH = 2 };

#define HW_NVLINK_FUNCTIONS(X)                                                                     \
    X(nvmlDeviceGetCount_v2, (unsigned *))                                                         \
    X(nvmlDeviceGetPciInfo_v3, (hw_nvml_device, hw_nvml_pci *))                                    \
    X(nvmlDeviceGetNvLinkState, (hw_nvml_device, unsigned, unsigned *))                            \
    X(nvmlDeviceGetNvLinkRemoteDeviceType, (hw_nvml_device, unsigned, unsigned *))                 \
    X(nvmlDeviceGetNvLinkRemotePciInfo_v2, (hw_nvml_device, unsigned, hw_nvml_pci *))

#endif
