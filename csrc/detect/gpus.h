/* The running machine's GPUs, from each source that knows of them; NVML is in nvml.h. Masks are not
 * applied, except by the CUDA driver. */
#ifndef HW_DETECT_GPUS_H
#define HW_DETECT_GPUS_H

#include "decode/gpu.h"

/* In place of a vendor's error code: there is no such library, or it lacks an essential call. */
#define HW_NO_LIBRARY (-1)

/* What a vendor's error code means. Python gets these names, and the code only to print it. */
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

/* Whether the CUDA driver's library loads and is a real one: 0, the driver's code or HW_NO_LIBRARY.
 * This does not start CUDA. */
int hw_cuda_driver_check(void);
/* The devices in CUDA's order; returns 0, the driver's code or HW_NO_LIBRARY. This starts CUDA,
 * which no later fork survives, so it is for a process made for the purpose. */
int hw_cuda_driver_list(hw_root *root, hw_gpu_list *list);
hw_gpu_fault hw_cuda_driver_fault(int code);

/* KFD's list. On the live machine, a GPU whose device files cannot be used has an error. */
void hw_amd_list(hw_root *root, hw_gpu_list *list);
hw_gpu_fault hw_amd_fault(int status);

/* Whose drivers are installed. This starts none of them, so it cannot hang. */
typedef struct {
    bool nvidia, amd, apple;
} hw_gpu_vendors;

hw_gpu_vendors hw_find_gpu_vendors(hw_root *root);

#endif
