/* The parts of NVML and the CUDA driver that detection calls, declared here so that building needs
 * no toolkit. tests/sim/abi.c checks them against NVIDIA's headers. */
#ifndef HW_DETECT_NVIDIA_ABI_H
#define HW_DETECT_NVIDIA_ABI_H

#include <stddef.h>

enum {
    HW_NVML_UNINITIALIZED = 1,
    HW_NVML_NOT_SUPPORTED = 3,
    HW_NVML_NO_PERMISSION = 4,
    HW_NVML_DRIVER_NOT_LOADED = 9,
    HW_NVML_FUNCTION_NOT_FOUND = 13,
    HW_NVML_GPU_IS_LOST = 15,
    HW_NVML_VERSION_MISMATCH = 18,
    HW_NVML_MEMORY_V2 = 0x02000028,
    HW_NVML_MIG_ENABLED = 1,
    HW_NVML_DRIVER_WDDM = 0,
    HW_NVML_CLOCK_GRAPHICS = 0,
    HW_NVML_CLOCK_MEMORY = 2,
    HW_NVML_LOWEST_PSTATE = 15,

    HW_CUDA_ERROR_STUB_LIBRARY = 34,
    HW_CUDA_ERROR_NO_DEVICE = 100,
    HW_CUDA_ERROR_SYSTEM_NOT_READY = 802,
    HW_CUDA_ERROR_DRIVER_MISMATCH = 803,
    HW_CUDA_ERROR_COMPAT_UNSUPPORTED = 804,

    HW_CUDA_MULTIPROCESSORS = 16,
    HW_CUDA_INTEGRATED = 18,
    HW_CUDA_PCI_BUS = 33,
    HW_CUDA_PCI_DEVICE = 34,
    HW_CUDA_PCI_DOMAIN = 50,
    HW_CUDA_MAJOR = 75,
    HW_CUDA_MINOR = 76
};

typedef struct nvmlDevice_st *hw_nvml_device;

typedef struct {
    unsigned long long total, free, used;
} hw_nvml_memory;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} hw_nvml_memory_v2;

typedef struct {
    char busIdLegacy[16];
    unsigned domain, bus, device, pciDeviceId, pciSubSystemId;
    char busId[32];
} hw_nvml_pci;

typedef struct {
    unsigned multiprocessorCount, engines_and_slices[7];
    unsigned long long memorySizeMB;
} hw_nvml_attributes;

typedef struct {
    unsigned char bytes[16];
} hw_cuda_uuid;

/* X(name, parameters). Every function returns a code, 0 for success. */
#define HW_NVML_FUNCTIONS(X)                                                                       \
    X(nvmlInit_v2, (void))                                                                         \
    X(nvmlSystemGetDriverVersion, (char *, unsigned))                                              \
    X(nvmlSystemGetCudaDriverVersion_v2, (int *))                                                  \
    X(nvmlDeviceGetCount_v2, (unsigned *))                                                         \
    X(nvmlDeviceGetHandleByIndex_v2, (unsigned, hw_nvml_device *))                                 \
    X(nvmlDeviceGetName, (hw_nvml_device, char *, unsigned))                                       \
    X(nvmlDeviceGetUUID, (hw_nvml_device, char *, unsigned))                                       \
    X(nvmlDeviceGetCudaComputeCapability, (hw_nvml_device, int *, int *))                          \
    X(nvmlDeviceGetNumGpuCores, (hw_nvml_device, unsigned *))                                      \
    X(nvmlDeviceGetAttributes_v2, (hw_nvml_device, hw_nvml_attributes *))                          \
    X(nvmlDeviceGetPciInfo_v3, (hw_nvml_device, hw_nvml_pci *))                                    \
    X(nvmlDeviceGetMemoryInfo, (hw_nvml_device, hw_nvml_memory *))                                 \
    X(nvmlDeviceGetMemoryInfo_v2, (hw_nvml_device, hw_nvml_memory_v2 *))                           \
    X(nvmlDeviceGetDriverModel, (hw_nvml_device, unsigned *, unsigned *))                          \
    X(nvmlDeviceGetMigMode, (hw_nvml_device, unsigned *, unsigned *))                              \
    X(nvmlDeviceGetMaxMigDeviceCount, (hw_nvml_device, unsigned *))                                \
    X(nvmlDeviceGetMigDeviceHandleByIndex, (hw_nvml_device, unsigned, hw_nvml_device *))           \
    X(nvmlDeviceGetVbiosVersion, (hw_nvml_device, char *, unsigned))                               \
    X(nvmlDeviceGetPerformanceState, (hw_nvml_device, unsigned *))                                 \
    X(nvmlDeviceGetClockInfo, (hw_nvml_device, unsigned, unsigned *))

#define HW_CUDA_DRIVER_FUNCTIONS(X)                                                                \
    X(cuInit, (unsigned))                                                                          \
    X(cuDriverGetVersion, (int *))                                                                 \
    X(cuDeviceGetCount, (int *))                                                                   \
    X(cuDeviceGet, (int *, int))                                                                   \
    X(cuDeviceGetName, (char *, int, int))                                                         \
    X(cuDeviceGetUuid, (hw_cuda_uuid *, int))                                                      \
    X(cuDeviceGetUuid_v2, (hw_cuda_uuid *, int))                                                   \
    X(cuDeviceTotalMem_v2, (size_t *, int))                                                        \
    X(cuDeviceGetAttribute, (int *, unsigned, int))

/* The first macro declares a function pointer in a struct. The second loads it into a struct called
 * `api` from a handle called `library`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a declarator and a parameter list. */
#define HW_DECLARE_FUNCTION(name, parameters) int(*name) parameters;
#define HW_LOAD_FUNCTION(name, parameters)                                                         \
    api->name = (int(*) parameters)hw_library_function(library, #name);
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
