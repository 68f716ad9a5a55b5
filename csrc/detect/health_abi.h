/* The parts of NVML and the CUDA driver that the health checks call, declared here so that building
 * needs no toolkit. tests/sim/health_abi.c checks them against NVIDIA's headers. */
#ifndef HW_DETECT_HEALTH_ABI_H
#define HW_DETECT_HEALTH_ABI_H

#include "detect/nvidia_abi.h"

/* X(our name after HW_HEALTH_, NVIDIA's name, value) */
#define HW_HEALTH_CONSTANTS(X)                                                                     \
    X(INVALID_ARGUMENT, NVML_ERROR_INVALID_ARGUMENT, 2)                                            \
    X(NOT_SUPPORTED, NVML_ERROR_NOT_SUPPORTED, 3)                                                  \
    X(NO_PERMISSION, NVML_ERROR_NO_PERMISSION, 4)                                                  \
    X(INSUFFICIENT_SIZE, NVML_ERROR_INSUFFICIENT_SIZE, 7)                                          \
    X(FUNCTION_NOT_FOUND, NVML_ERROR_FUNCTION_NOT_FOUND, 13)                                       \
    X(CORRUPTED_INFOROM, NVML_ERROR_CORRUPTED_INFOROM, 14)                                         \
    X(GPU_IS_LOST, NVML_ERROR_GPU_IS_LOST, 15)                                                     \
    X(RESET_REQUIRED, NVML_ERROR_RESET_REQUIRED, 16)                                               \
    X(VERSION_MISMATCH, NVML_ERROR_ARGUMENT_VERSION_MISMATCH, 25)                                  \
    X(DEPRECATED, NVML_ERROR_DEPRECATED, 26)                                                       \
    X(CORRECTED, NVML_MEMORY_ERROR_TYPE_CORRECTED, 0)                                              \
    X(UNCORRECTED, NVML_MEMORY_ERROR_TYPE_UNCORRECTED, 1)                                          \
    X(SINCE_DRIVER_LOAD, NVML_VOLATILE_ECC, 0)                                                     \
    X(HARDWARE_SLOWDOWN, nvmlClocksThrottleReasonHwSlowdown, 0x8)                                  \
    X(SOFTWARE_THERMAL, nvmlClocksEventReasonSwThermalSlowdown, 0x20)                              \
    X(HARDWARE_THERMAL, nvmlClocksThrottleReasonHwThermalSlowdown, 0x40)                           \
    X(POWER_BRAKE, nvmlClocksThrottleReasonHwPowerBrakeSlowdown, 0x80)                             \
    X(MARGIN_V1, nvmlMarginTemperature_v1, 0x01000008)                                             \
    X(FABRIC_V2, nvmlGpuFabricInfo_v2, 0x02000024)                                                 \
    X(FABRIC_NOT_STARTED, NVML_GPU_FABRIC_STATE_NOT_STARTED, 1)                                    \
    X(FABRIC_IN_PROGRESS, NVML_GPU_FABRIC_STATE_IN_PROGRESS, 2)                                    \
    X(FABRIC_COMPLETED, NVML_GPU_FABRIC_STATE_COMPLETED, 3)                                        \
    X(MAX_FEATURES, NVML_GRID_LICENSE_FEATURE_MAX_COUNT, 3)                                        \
    X(MAX_LINKS, NVML_NVLINK_MAX_LINKS, 36)                                                        \
    X(LINK_ASLEEP, NVML_NVLINK_STATE_SLEEP, 2)                                                     \
    X(P2P_NVLINK, NVML_P2P_CAPS_INDEX_NVLINK, 2)                                                   \
    X(P2P_OK, NVML_P2P_STATUS_OK, 0)                                                               \
    X(P2P_UNKNOWN, NVML_P2P_STATUS_UNKNOWN, 6)                                                     \
    X(FIELD_RETIRED_SINGLE_BIT, NVML_FI_DEV_RETIRED_SBE, 29)                                       \
    X(FIELD_RETIRED_DOUBLE_BIT, NVML_FI_DEV_RETIRED_DBE, 30)                                       \
    X(FIELD_LINKS, NVML_FI_DEV_NVLINK_LINK_COUNT, 91)                                              \
    X(FIELD_SWITCH_LINKS, NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT, 147)                          \
    X(FIELD_LINK_REPLAYS, NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, 161)                                 \
    X(FIELD_LINK_RECOVERIES, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY, 162)                            \
    X(FIELD_LINK_CRC_ERRORS, NVML_FI_DEV_NVLINK_ERROR_DL_CRC, 163)                                 \
    X(FIELD_LINK_STATE, NVML_FI_DEV_NVLINK_GET_STATE, 165)                                         \
    X(FIELD_LINK_RECOVERY_EVENTS, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, 215)              \
    X(FIELD_RECOVERY_ACTION, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 230)                             \
    X(TYPE_UNSIGNED, NVML_VALUE_TYPE_UNSIGNED_INT, 1)                                              \
    X(TYPE_UNSIGNED_LONG, NVML_VALUE_TYPE_UNSIGNED_LONG, 2)                                        \
    X(TYPE_UNSIGNED_LONG_LONG, NVML_VALUE_TYPE_UNSIGNED_LONG_LONG, 3)                              \
    X(TYPE_LONG_LONG, NVML_VALUE_TYPE_SIGNED_LONG_LONG, 4)                                         \
    X(TYPE_INT, NVML_VALUE_TYPE_SIGNED_INT, 5)                                                     \
    X(TYPE_UNSIGNED_SHORT, NVML_VALUE_TYPE_UNSIGNED_SHORT, 6)

/* X(NVIDIA's name, value, our name for it) */
#define HW_RECOVERY_ACTIONS(X)                                                                     \
    X(NVML_GPU_RECOVERY_ACTION_NONE, 0, "none")                                                    \
    X(NVML_GPU_RECOVERY_ACTION_GPU_RESET, 1, "gpu-reset")                                          \
    X(NVML_GPU_RECOVERY_ACTION_NODE_REBOOT, 2, "node-reboot")                                      \
    X(NVML_GPU_RECOVERY_ACTION_DRAIN_P2P, 3, "drain-p2p")                                          \
    X(NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET, 4, "drain-and-reset")                              \
    X(NVML_GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN, 5, "recover-imex-domain")                      \
    X(NVML_GPU_RECOVERY_ACTION_BUS_RESET, 6, "bus-reset")                                          \
    X(NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT, 7, "system-reboot")

#define HW_COMPUTE_MODES(X)                                                                        \
    X(NVML_COMPUTEMODE_DEFAULT, 0, "default")                                                      \
    X(NVML_COMPUTEMODE_PROHIBITED, 2, "prohibited")                                                \
    X(NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, 3, "exclusive-process")

/* The parts of the fabric's health mask, the most serious first:
 * X(NVIDIA's name, shift, mask, the first and last values that mean a fault, our name for it) */
#define HW_FABRIC_FAULTS(X)                                                                        \
    X(INCORRECT_CONFIGURATION, 8, 0xF, 2, 15, "incorrect-configuration")                           \
    X(ROUTE_UNHEALTHY, 4, 0x3, 1, 1, "route-unhealthy")                                            \
    X(DEGRADED_BW, 0, 0x3, 1, 1, "degraded-bandwidth")                                             \
    X(ROUTE_RECOVERY, 2, 0x3, 1, 1, "route-recovery")                                              \
    X(ACCESS_TIMEOUT_RECOVERY, 6, 0x3, 1, 1, "access-timeout-recovery")

/* The errors that can stop a context from being created, or a copy, after cuInit has succeeded. */
#define HW_CUDA_CARD_FAULTS(X)                                                                     \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2, "out-of-memory")                                                \
    X(CUDA_ERROR_DEVICE_UNAVAILABLE, 46, "unavailable")                                            \
    X(CUDA_ERROR_INVALID_DEVICE, 101, "unavailable")                                               \
    X(CUDA_ERROR_ECC_UNCORRECTABLE, 214, "ecc")                                                    \
    X(CUDA_ERROR_MPS_CONNECTION_FAILED, 805, "mps")                                                \
    X(CUDA_ERROR_MPS_RPC_FAILURE, 806, "mps")                                                      \
    X(CUDA_ERROR_MPS_SERVER_NOT_READY, 807, "mps")                                                 \
    X(CUDA_ERROR_MPS_MAX_CLIENTS_REACHED, 808, "mps")                                              \
    X(CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED, 809, "mps")

/* Expands a row of HW_RECOVERY_ACTIONS, HW_COMPUTE_MODES or HW_CUDA_CARD_FAULTS to a switch
 * case. */
#define HW_RETURN_WORD(theirs, value, word)                                                        \
    case value:                                                                                    \
        return word;

#define HW_HEALTH_CONSTANT(ours, theirs, value) HW_HEALTH_##ours = (value),
enum { HW_HEALTH_CONSTANTS(HW_HEALTH_CONSTANT) };
#undef HW_HEALTH_CONSTANT

typedef struct {
    unsigned fieldId, scopeId;
    long long timestamp, latencyUsec;
    unsigned valueType, nvmlReturn;
    union {
        int siVal;
        unsigned uiVal;
        unsigned long ulVal;
        unsigned long long ullVal;
        unsigned short usVal;
    } value;
} hw_nvml_field;

typedef struct {
    unsigned version;
    int marginTemperature;
} hw_nvml_margin;

typedef struct {
    unsigned char clusterUuid[16];
    unsigned status, cliqueId;
    unsigned char state;
} hw_nvml_fabric;

typedef struct {
    unsigned version;
    unsigned char clusterUuid[16];
    unsigned status, cliqueId;
    unsigned char state;
    unsigned healthMask;
} hw_nvml_fabric_v2;

typedef struct {
    unsigned bUnrepairableMemory;
} hw_nvml_unrepairable;

typedef struct {
    unsigned featureCode, featureState;
    char licenseInfo[128], productName[128];
    unsigned featureEnabled;
    unsigned licenseExpiry[4];
} hw_nvml_feature;

typedef struct {
    int isGridLicenseSupported;
    unsigned licensableFeaturesCount;
    hw_nvml_feature gridLicensableFeatures[HW_HEALTH_MAX_FEATURES];
} hw_nvml_features;

/* Processes are only counted, so their layout does not matter. */
typedef struct nvmlProcessInfo_v2_st hw_nvml_process;

/* X(name, parameters). Every function returns a code, 0 for success. */
#define HW_NVML_HEALTH_FUNCTIONS(X)                                                                \
    X(nvmlDeviceGetCount_v2, (unsigned *))                                                         \
    X(nvmlDeviceGetFieldValues, (hw_nvml_device, int, hw_nvml_field *))                            \
    X(nvmlDeviceGetMemoryInfo, (hw_nvml_device, hw_nvml_memory *))                                 \
    X(nvmlDeviceGetEccMode, (hw_nvml_device, unsigned *, unsigned *))                              \
    X(nvmlDeviceGetTotalEccErrors, (hw_nvml_device, unsigned, unsigned, unsigned long long *))     \
    X(nvmlDeviceGetRemappedRows, (hw_nvml_device, unsigned *, unsigned *, unsigned *, unsigned *)) \
    X(nvmlDeviceGetRetiredPagesPendingStatus, (hw_nvml_device, unsigned *))                        \
    X(nvmlDeviceGetUnrepairableMemoryFlag_v1, (hw_nvml_device, hw_nvml_unrepairable *))            \
    X(nvmlDeviceGetCurrentClocksEventReasons, (hw_nvml_device, unsigned long long *))              \
    X(nvmlDeviceGetCurrentClocksThrottleReasons, (hw_nvml_device, unsigned long long *))           \
    X(nvmlDeviceGetMarginTemperature, (hw_nvml_device, hw_nvml_margin *))                          \
    X(nvmlDeviceGetEnforcedPowerLimit, (hw_nvml_device, unsigned *))                               \
    X(nvmlDeviceGetPowerManagementDefaultLimit, (hw_nvml_device, unsigned *))                      \
    X(nvmlDeviceGetCurrPcieLinkWidth, (hw_nvml_device, unsigned *))                                \
    X(nvmlDeviceGetMaxPcieLinkWidth, (hw_nvml_device, unsigned *))                                 \
    X(nvmlDeviceGetMaxPcieLinkGeneration, (hw_nvml_device, unsigned *))                            \
    X(nvmlDeviceGetPcieReplayCounter, (hw_nvml_device, unsigned *))                                \
    X(nvmlDeviceGetNvLinkState, (hw_nvml_device, unsigned, unsigned *))                            \
    X(nvmlDeviceGetP2PStatus, (hw_nvml_device, hw_nvml_device, unsigned, unsigned *))              \
    X(nvmlDeviceGetGpuFabricInfoV, (hw_nvml_device, hw_nvml_fabric_v2 *))                          \
    X(nvmlDeviceGetGpuFabricInfo, (hw_nvml_device, hw_nvml_fabric *))                              \
    X(nvmlDeviceGetGridLicensableFeatures_v4, (hw_nvml_device, hw_nvml_features *))                \
    X(nvmlDeviceValidateInforom, (hw_nvml_device))                                                 \
    X(nvmlDeviceGetComputeRunningProcesses_v3, (hw_nvml_device, unsigned *, hw_nvml_process *))    \
    X(nvmlDeviceGetComputeMode, (hw_nvml_device, unsigned *))                                      \
    X(nvmlDeviceGetPersistenceMode, (hw_nvml_device, unsigned *))                                  \
    X(nvmlDeviceGetVbiosVersion, (hw_nvml_device, char *, unsigned))

typedef struct CUctx_st *hw_cuda_context;

#define HW_CUDA_PROOF_FUNCTIONS(X)                                                                 \
    X(cuInit, (unsigned))                                                                          \
    X(cuDeviceGet, (int *, int))                                                                   \
    X(cuDevicePrimaryCtxRetain, (hw_cuda_context *, int))                                          \
    X(cuCtxSetCurrent, (hw_cuda_context))                                                          \
    X(cuMemAlloc_v2, (unsigned long long *, size_t))                                               \
    X(cuMemcpyHtoD_v2, (unsigned long long, const void *, size_t))                                 \
    X(cuMemcpyDtoH_v2, (void *, unsigned long long, size_t))

#endif
