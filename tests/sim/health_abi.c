/* Compiles only if the declarations for health and usage agree with NVIDIA's headers. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <cuda.h>
#include <nvml.h>

#include "detect/health_abi.h"
#include "detect/usage_abi.h"

#define SAME(ours, theirs) _Static_assert((long long)(ours) == (long long)(theirs), #theirs);
#define SAME_CONSTANT(ours, theirs, value) SAME(HW_HEALTH_##ours, theirs)
#define SAME_CASE(theirs, value, word) SAME(value, theirs)
#define SAME_MEMBER(ours, theirs, member)                                                          \
    SAME(sizeof(ours), sizeof(theirs))                                                             \
    SAME(offsetof(ours, member), offsetof(theirs, member))                                         \
    SAME(sizeof((ours){0}.member), sizeof((theirs){0}.member))

#define SAME_PART(name, shift, mask, first, last, word)                                            \
    SAME(shift, NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_##name)                                          \
    SAME(mask, NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_##name)

HW_HEALTH_CONSTANTS(SAME_CONSTANT)
HW_FABRIC_FAULTS(SAME_PART)
HW_RECOVERY_ACTIONS(SAME_CASE)
HW_COMPUTE_MODES(SAME_CASE)
HW_CUDA_CARD_FAULTS(SAME_CASE)

SAME_MEMBER(hw_nvml_field, nvmlFieldValue_t, fieldId)
SAME_MEMBER(hw_nvml_field, nvmlFieldValue_t, scopeId)
SAME_MEMBER(hw_nvml_field, nvmlFieldValue_t, valueType)
SAME_MEMBER(hw_nvml_field, nvmlFieldValue_t, nvmlReturn)
SAME_MEMBER(hw_nvml_field, nvmlFieldValue_t, value)
SAME_MEMBER(hw_nvml_margin, nvmlMarginTemperature_t, version)
SAME_MEMBER(hw_nvml_margin, nvmlMarginTemperature_t, marginTemperature)
SAME_MEMBER(hw_nvml_fabric, nvmlGpuFabricInfo_t, status)
SAME_MEMBER(hw_nvml_fabric, nvmlGpuFabricInfo_t, state)
SAME_MEMBER(hw_nvml_fabric_v2, nvmlGpuFabricInfo_v2_t, version)
SAME_MEMBER(hw_nvml_fabric_v2, nvmlGpuFabricInfo_v2_t, status)
SAME_MEMBER(hw_nvml_fabric_v2, nvmlGpuFabricInfo_v2_t, state)
SAME_MEMBER(hw_nvml_fabric, nvmlGpuFabricInfo_t, clusterUuid)
SAME_MEMBER(hw_nvml_fabric, nvmlGpuFabricInfo_t, cliqueId)
SAME_MEMBER(hw_nvml_fabric_v2, nvmlGpuFabricInfo_v2_t, clusterUuid)
SAME_MEMBER(hw_nvml_fabric_v2, nvmlGpuFabricInfo_v2_t, cliqueId)
SAME_MEMBER(hw_nvml_fabric_v2, nvmlGpuFabricInfo_v2_t, healthMask)
SAME_MEMBER(hw_nvml_feature, nvmlGridLicensableFeature_t, featureState)
SAME_MEMBER(hw_nvml_feature, nvmlGridLicensableFeature_t, featureEnabled)
SAME_MEMBER(hw_nvml_features, nvmlGridLicensableFeatures_t, isGridLicenseSupported)
SAME_MEMBER(hw_nvml_features, nvmlGridLicensableFeatures_t, licensableFeaturesCount)
SAME_MEMBER(hw_nvml_features, nvmlGridLicensableFeatures_t, gridLicensableFeatures)
SAME_MEMBER(hw_nvml_unrepairable, nvmlUnrepairableMemoryStatus_v1_t, bUnrepairableMemory)
SAME_MEMBER(hw_nvml_utilization, nvmlUtilization_t, gpu)
SAME_MEMBER(hw_nvml_process_info, nvmlProcessInfo_t, pid)
SAME_MEMBER(hw_nvml_memory, nvmlMemory_t, used)
SAME_MEMBER(hw_nvml_memory_v2, nvmlMemory_v2_t, used)

/* The layouts are equal, so NVIDIA's types can replace ours when comparing the signatures. The
 * versioned call is declared with the newest struct, and accepts the older ones too. */
#define hw_nvml_field nvmlFieldValue_t
#define hw_nvml_memory nvmlMemory_t
#define hw_nvml_memory_v2 nvmlMemory_v2_t
#define hw_nvml_utilization nvmlUtilization_t
#define hw_nvml_process_info nvmlProcessInfo_t
#define hw_nvml_margin nvmlMarginTemperature_t
#define hw_nvml_fabric nvmlGpuFabricInfo_t
#define hw_nvml_fabric_v2 nvmlGpuFabricInfoV_t
#define hw_nvml_features nvmlGridLicensableFeatures_t
#define hw_nvml_unrepairable nvmlUnrepairableMemoryStatus_v1_t

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a parameter list. */
#define SAME_SIGNATURE(name, parameters)                                                           \
    _Static_assert(_Generic(&(name), unsigned(*) parameters: 1, default: 0), #name);
/* NOLINTEND(bugprone-macro-parentheses) */

HW_NVML_HEALTH_FUNCTIONS(SAME_SIGNATURE)
HW_NVML_USAGE_FUNCTIONS(SAME_SIGNATURE)
HW_CUDA_PROOF_FUNCTIONS(SAME_SIGNATURE)
