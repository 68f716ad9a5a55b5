/* Lists the running machine's GPUs from the CUDA driver and from AMD's KFD; NVML is in nvml.h. Only
 * the CUDA driver applies masks such as CUDA_VISIBLE_DEVICES. */
#ifndef HW_DETECT_GPUS_H
#define HW_DETECT_GPUS_H

#include "decode/gpu.h"

/* Returned instead of a vendor's error code if the library is missing or lacks an essential
 * function. */
#define HW_NO_LIBRARY (-1)

/* Vendor-neutral names for error codes. Python branches on these names, and only prints the
 * code. */
#define HW_GPU_FAULTS(X)                                                                           \
    X(NO_LIBRARY, "no-library")                                                                    \
    X(STUB_LIBRARY, "stub-library")                                                                \
    X(NO_DRIVER, "no-driver")                                                                      \
    X(NO_DEVICE, "no-device")                                                                      \
    X(VERSION_MISMATCH, "version-mismatch")                                                        \
    X(COMPAT_UNSUPPORTED, "compat-unsupported")                                                    \
    X(NOT_READY, "not-ready")                                                                      \
    X(FORBIDDEN, "forbidden")                                                                      \
    X(LOST, "lost")                                                                                \
    X(TIMED_OUT, "timed-out")                                                                      \
    X(OTHER, "other")

#define HW_FAULT_CONSTANT(constant, name) HW_FAULT_##constant,
typedef enum { HW_FAULT_NONE, HW_GPU_FAULTS(HW_FAULT_CONSTANT) } hw_gpu_fault;

/* Checks that the CUDA driver's library loads and is not the toolkit's stub. Returns 0, the
 * driver's error code or HW_NO_LIBRARY. This does not initialise CUDA. */
int hw_cuda_driver_check(void);
/* Lists the devices in CUDA's order. Returns 0, the driver's error code or HW_NO_LIBRARY. This
 * initialises CUDA, which breaks it in any later fork, so call it only in a dedicated child
 * process. */
int hw_cuda_driver_list(hw_root *root, hw_gpu_list *list);
hw_gpu_fault hw_cuda_driver_fault(int code);

/* Lists AMD's GPUs. On the live machine, a GPU whose device files cannot be opened has `error`
 * set. */
void hw_amd_list(hw_root *root, hw_gpu_list *list);
hw_gpu_fault hw_amd_fault(int status);

/* The vendors whose drivers are installed. Finding out initialises no driver, so it cannot hang. */
typedef struct {
    int count;
    /* Each is a value of `Gpu.vendor`, in the order of VENDORS in _gpu/survey.py. */
    const char *names[8];
} hw_gpu_vendors;

hw_gpu_vendors hw_find_gpu_vendors(hw_root *root);

#endif
