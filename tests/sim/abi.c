/* Compiles only if hwcfg's declarations of NVML and the CUDA driver agree with NVIDIA's headers. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <cuda.h>
#include <nvml.h>

#include "detect/nvidia_abi.h"

#define SAME(ours, theirs) _Static_assert((long long)(ours) == (long long)(theirs), #theirs);
#define SAME_FIELD(ours, theirs, field)                                                            \
    SAME(sizeof(ours), sizeof(theirs))                                                             \
    SAME(offsetof(ours, field), offsetof(theirs, field))                                           \
    SAME(sizeof((ours){0}.field), sizeof((theirs){0}.field))

SAME(HW_NVML_UNINITIALIZED, NVML_ERROR_UNINITIALIZED)
SAME(HW_NVML_NOT_SUPPORTED, NVML_ERROR_NOT_SUPPORTED)
SAME(HW_NVML_NO_PERMISSION, NVML_ERROR_NO_PERMISSION)
SAME(HW_NVML_FUNCTION_NOT_FOUND, NVML_ERROR_FUNCTION_NOT_FOUND)
SAME(HW_NVML_GPU_IS_LOST, NVML_ERROR_GPU_IS_LOST)
SAME(HW_NVML_DRIVER_NOT_LOADED, NVML_ERROR_DRIVER_NOT_LOADED)
SAME(HW_NVML_VERSION_MISMATCH, NVML_ERROR_LIB_RM_VERSION_MISMATCH)
SAME(HW_NVML_MEMORY_V2, nvmlMemory_v2)
SAME(HW_NVML_MIG_ENABLED, NVML_DEVICE_MIG_ENABLE)
SAME(HW_NVML_DRIVER_WDDM, NVML_DRIVER_WDDM)
SAME(HW_NVML_CLOCK_GRAPHICS, NVML_CLOCK_GRAPHICS)
SAME(HW_NVML_CLOCK_MEMORY, NVML_CLOCK_MEM)
SAME(HW_NVML_LOWEST_PSTATE, NVML_PSTATE_15)
SAME(HW_CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY)
SAME(HW_CUDA_ERROR_NO_DEVICE, CUDA_ERROR_NO_DEVICE)
SAME(HW_CUDA_ERROR_SYSTEM_NOT_READY, CUDA_ERROR_SYSTEM_NOT_READY)
SAME(HW_CUDA_ERROR_DRIVER_MISMATCH, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
SAME(HW_CUDA_ERROR_COMPAT_UNSUPPORTED, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE)
SAME(HW_CUDA_MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
SAME(HW_CUDA_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED)
SAME(HW_CUDA_PCI_BUS, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)
SAME(HW_CUDA_PCI_DEVICE, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)
SAME(HW_CUDA_PCI_DOMAIN, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)
SAME(HW_CUDA_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
SAME(HW_CUDA_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)

SAME_FIELD(hw_nvml_memory, nvmlMemory_t, total)
SAME_FIELD(hw_nvml_memory, nvmlMemory_t, free)
SAME_FIELD(hw_nvml_memory_v2, nvmlMemory_v2_t, version)
SAME_FIELD(hw_nvml_memory_v2, nvmlMemory_v2_t, total)
SAME_FIELD(hw_nvml_memory_v2, nvmlMemory_v2_t, reserved)
SAME_FIELD(hw_nvml_memory_v2, nvmlMemory_v2_t, free)
SAME_FIELD(hw_nvml_pci, nvmlPciInfo_t, domain)
SAME_FIELD(hw_nvml_pci, nvmlPciInfo_t, bus)
SAME_FIELD(hw_nvml_pci, nvmlPciInfo_t, device)
SAME_FIELD(hw_nvml_pci, nvmlPciInfo_t, pciDeviceId)
SAME_FIELD(hw_nvml_attributes, nvmlDeviceAttributes_t, multiprocessorCount)
SAME(sizeof(hw_cuda_uuid), sizeof(CUuuid))

/* The layouts are equal, so NVIDIA's types can replace ours when comparing the signatures. */
#define hw_nvml_memory nvmlMemory_t
#define hw_nvml_memory_v2 nvmlMemory_v2_t
#define hw_nvml_pci nvmlPciInfo_t
#define hw_nvml_attributes nvmlDeviceAttributes_t
#define hw_cuda_uuid CUuuid

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a parameter list. */
#define SAME_SIGNATURE(name, parameters)                                                           \
    _Static_assert(_Generic(&(name), unsigned(*) parameters: 1, default: 0), #name);
/* NOLINTEND(bugprone-macro-parentheses) */

HW_NVML_FUNCTIONS(SAME_SIGNATURE)
HW_CUDA_DRIVER_FUNCTIONS(SAME_SIGNATURE)
