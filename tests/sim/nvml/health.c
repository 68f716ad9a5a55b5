/* The simulated NVML's health calls. A value that the test did not set is reported as
 * unsupported. */
#include "sim/nvml/facts.h"

/* NOLINTBEGIN(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name) */
#define GETTER(function, type, name)                                                               \
    nvmlReturn_t function(nvmlDevice_t device, type *out) {                                        \
        READ(name);                                                                                \
        *out = (type)value;                                                                        \
        return NVML_SUCCESS;                                                                       \
    }

GETTER(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retirement_pending")
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "power_limit_mw")
GETTER(nvmlDeviceGetPowerManagementDefaultLimit, unsigned, "default_power_limit_mw")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "width")
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_width")
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, "generation")
GETTER(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, "max_generation")
GETTER(nvmlDeviceGetPcieReplayCounter, unsigned, "replays")
GETTER(nvmlDeviceGetComputeMode, nvmlComputeMode_t, "compute_mode")
GETTER(nvmlDeviceGetPersistenceMode, nvmlEnableState_t, "persistence")
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, "reasons")
/* NOLINTEND(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name) */

/* The bits in the value "blip" are set in every second sample. */
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long *clocksEventReasons) {
    static int samples;
    READ("reasons");
    *clocksEventReasons =
        (unsigned long long)(value | (++samples % 2) * fact_or(device, "blip", 0));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t device, nvmlEnableState_t *current,
                                  nvmlEnableState_t *pending) {
    READ("ecc");
    *current = (nvmlEnableState_t)value;
    *pending = (nvmlEnableState_t)fact_or(device, "ecc_after_reset", value);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t errorType,
                                         nvmlEccCounterType_t counterType,
                                         unsigned long long *eccCounts) {
    char name[32];
    snprintf(name, sizeof name, "%s_%s", counterType == NVML_VOLATILE_ECC ? "volatile" : "lifetime",
             errorType == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected" : "uncorrected");
    READ(name);
    *eccCounts = (unsigned long long)value;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned int *corrRows,
                                       unsigned int *uncRows, unsigned int *isPending,
                                       unsigned int *failureOccurred) {
    READ("rows_uncorrectable");
    *uncRows = (unsigned)value;
    *corrRows = (unsigned)fact_or(device, "rows_correctable", 0);
    *isPending = (unsigned)fact_or(device, "remap_pending", 0);
    *failureOccurred = (unsigned)fact_or(device, "remap_failed", 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUnrepairableMemoryFlag_v1(
    nvmlDevice_t device, nvmlUnrepairableMemoryStatus_v1_t *unrepairableMemoryStatus) {
    READ("unrepairable");
    unrepairableMemoryStatus->bUnrepairableMemory = (unsigned)value;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMarginTemperature(nvmlDevice_t device,
                                            nvmlMarginTemperature_t *marginTempInfo) {
    READ("margin");
    if (marginTempInfo->version != nvmlMarginTemperature_v1)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    marginTempInfo->marginTemperature = (int)value;
    return NVML_SUCCESS;
}

/* The links that are down come first. */
static bool is_up(nvmlDevice_t device, unsigned link) {
    return link >= fact_or(device, "links_down", 0) + fact_or(device, "links_asleep", 0);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned int link,
                                      nvmlEnableState_t *isActive) {
    READ("links");
    if (link >= value)
        return NVML_ERROR_INVALID_ARGUMENT;
    *isActive = is_up(device, link) ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return link == value - 1 ? (nvmlReturn_t)fact_or(device, "last_link_code", 0) : NVML_SUCCESS;
}

/* All errors are counted on the last link, so that hwcfg finds them only if it reads every link. */
static nvmlReturn_t read_field(nvmlDevice_t device, const nvmlFieldValue_t *field,
                               long long *value) {
    long long last_link = fact_or(device, "links", 0) - 1, down = fact_or(device, "links_down", 0);
    const char *counter;
    switch (field->fieldId) {
    case NVML_FI_DEV_RETIRED_SBE:
        return fact(device, "retired_single_bit", value);
    case NVML_FI_DEV_RETIRED_DBE:
        return fact(device, "retired_double_bit", value);
    case NVML_FI_DEV_NVLINK_LINK_COUNT:
        return fact(device, "links", value);
    case NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT:
        return fact(device, "switch_links", value);
    case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION:
        return fact(device, "recovery", value);
    case NVML_FI_DEV_NVLINK_GET_STATE:
        *value = is_up(device, field->scopeId) ? NVML_NVLINK_STATE_ACTIVE : NVML_NVLINK_STATE_SLEEP;
        *value = field->scopeId < down ? NVML_NVLINK_STATE_INACTIVE : *value;
        return field->scopeId <= last_link ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
    case NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY:
        counter = "link_replays";
        break;
    case NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY:
        counter = "link_recoveries";
        break;
    case NVML_FI_DEV_NVLINK_ERROR_DL_CRC:
        counter = "link_crc_errors";
        break;
    case NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS:
        counter = "link_recovery_events";
        break;
    default:
        return NVML_ERROR_NOT_SUPPORTED;
    }
    nvmlReturn_t status = fact(device, counter, value);
    *value *= field->scopeId == last_link;
    return status;
}

/* Each field has its own return code. The bytes that a field's type does not use are filled with
 * garbage, and so is the whole value of a field that failed. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int valuesCount,
                                      nvmlFieldValue_t *values) {
    nvmlReturn_t status = (nvmlReturn_t)sim_enter(__func__);
    for (nvmlFieldValue_t *field = values; !status && field < values + valuesCount; field++) {
        long long value = 0;
        bool is_counter = field->fieldId > NVML_FI_DEV_NVLINK_ECC_DATA_ERROR_COUNT_TOTAL &&
                          field->fieldId < NVML_FI_DEV_GET_GPU_RECOVERY_ACTION &&
                          field->fieldId != NVML_FI_DEV_NVLINK_GET_STATE;
        field->nvmlReturn = read_field(device, field, &value);
        field->valueType =
            is_counter ? NVML_VALUE_TYPE_UNSIGNED_LONG_LONG : NVML_VALUE_TYPE_UNSIGNED_INT;
        memset(&field->value, 0x5A, sizeof field->value);
        if (field->nvmlReturn == NVML_SUCCESS && is_counter)
            field->value.ullVal = (unsigned long long)value;
        else if (field->nvmlReturn == NVML_SUCCESS)
            field->value.uiVal = (unsigned)value;
    }
    return status;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device1, nvmlDevice_t device2,
                                    nvmlGpuP2PCapsIndex_t p2pIndex, nvmlGpuP2PStatus_t *p2pStatus) {
    nvmlDevice_t device = device1;
    READ("peer_path");
    long long peers = 0;
    nvmlReturn_t status = fact(device2, "peer_path", &peers);
    bool works = p2pIndex != NVML_P2P_CAPS_INDEX_NVLINK || (value && peers);
    *p2pStatus = works ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
    return status;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *gpuFabricInfo) {
    READ("fabric_state");
    gpuFabricInfo->state = (nvmlGpuFabricState_t)value;
    gpuFabricInfo->status = (nvmlReturn_t)fact_or(device, "fabric_status", 0);
    gpuFabricInfo->cliqueId = (unsigned)fact_or(device, "clique", 0);
    memset(gpuFabricInfo->clusterUuid, (int)fact_or(device, "cluster", 0),
           NVML_GPU_FABRIC_UUID_LEN);
    return NVML_SUCCESS;
}

/* Versions 2 and 3 of the struct start with the same fields, and only those are written. */
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *gpuFabricInfo) {
    READ("fabric_state");
    nvmlGpuFabricInfo_v2_t *fabric = (nvmlGpuFabricInfo_v2_t *)gpuFabricInfo;
    if (fabric->version != nvmlGpuFabricInfo_v2 && fabric->version != nvmlGpuFabricInfo_v3)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    fabric->state = (nvmlGpuFabricState_t)value;
    fabric->status = (nvmlReturn_t)fact_or(device, "fabric_status", 0);
    fabric->cliqueId = (unsigned)fact_or(device, "clique", 0);
    memset(fabric->clusterUuid, (int)fact_or(device, "cluster", 0), NVML_GPU_FABRIC_UUID_LEN);
    fabric->healthMask = (unsigned)fact_or(device, "fabric_health", 0);
    return NVML_SUCCESS;
}

/* Reports two features. The second is enabled, and the value "licence" gives its state. */
nvmlReturn_t
nvmlDeviceGetGridLicensableFeatures_v4(nvmlDevice_t device,
                                       nvmlGridLicensableFeatures_t *pGridLicensableFeatures) {
    READ("licence");
    *pGridLicensableFeatures = (nvmlGridLicensableFeatures_t){
        .isGridLicenseSupported = 1,
        .licensableFeaturesCount = 2,
        .gridLicensableFeatures = {{.featureState = !value},
                                   {.featureState = (unsigned)value, .featureEnabled = 1}},
    };
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceValidateInforom(nvmlDevice_t device) {
    READ("inforom_corrupt");
    return value ? NVML_ERROR_CORRUPTED_INFOROM : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *infoCount,
                                                     nvmlProcessInfo_t *infos) {
    READ("processes");
    unsigned room = *infoCount;
    *infoCount = (unsigned)value;
    if (room < value)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    unsigned first = (unsigned)fact_or(device, "first_pid", 4000);
    for (unsigned i = 0; i < value; i++)
        infos[i] = (nvmlProcessInfo_t){.pid = first + i};
    return NVML_SUCCESS;
}
