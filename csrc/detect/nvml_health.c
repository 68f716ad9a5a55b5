#include <string.h>

#include "detect/health.h"
#include "detect/health_abi.h"
#include "detect/nvml.h"
#include "os/process.h"
#include "os/thread.h"

#define SLOWDOWNS                                                                                  \
    (HW_HEALTH_HARDWARE_SLOWDOWN | HW_HEALTH_SOFTWARE_THERMAL | HW_HEALTH_HARDWARE_THERMAL |       \
     HW_HEALTH_POWER_BRAKE)
#define CLOCK_SAMPLES 3
#define CLOCK_PAUSE_NS 10000000

typedef struct {
    HW_NVML_HEALTH_FUNCTIONS(HW_DECLARE_FUNCTION)
} health_api;

typedef struct {
    health_api api;
    hw_nvml_device device;
    hw_gpu_health health;
    /* The subject of the current calls, which becomes `failed_query` if one of them fails. */
    const char *query;
} nvml_card;

bool hw_nvml_is_unavailable(int code) {
    return code == HW_HEALTH_NOT_SUPPORTED || code == HW_HEALTH_NO_PERMISSION ||
           code == HW_HEALTH_FUNCTION_NOT_FOUND || code == HW_HEALTH_VERSION_MISMATCH ||
           code == HW_HEALTH_DEPRECATED;
}

/* Records an error code in the card's health and returns it. Any call can report that the card is
 * lost or needs a reset. Of the other failures, only the first is recorded. */
static int record_error(nvml_card *card, int code) {
    hw_gpu_health *health = &card->health;
    if (code == HW_HEALTH_GPU_IS_LOST) {
        health->lost = true;
    } else if (code == HW_HEALTH_RESET_REQUIRED) {
        health->reset_required = true;
    } else if (code != 0 && !hw_nvml_is_unavailable(code) && !health->failed_query) {
        health->failed_query = card->query;
        health->failed_query_error = code;
    }
    return code;
}

/* Like record_error, for a call where the code `expected` is a valid answer and not a failure. */
static int record_error_unless(nvml_card *card, int expected, int code) {
    return code == expected ? code : record_error(card, code);
}

/* A function that the library lacks fails like any other call. */
#define CALL(name, ...)                                                                            \
    (card->api.name ? card->api.name(__VA_ARGS__) : HW_HEALTH_FUNCTION_NOT_FOUND)
#define ASK(name, ...) record_error(card, CALL(name, card->device, __VA_ARGS__))
#define ASK_UNLESS(expected, name, ...)                                                            \
    record_error_unless(card, expected, CALL(name, card->device, __VA_ARGS__))

static int64_t read_number(nvml_card *card, int (*function)(hw_nvml_device, unsigned *)) {
    unsigned value;
    return function && record_error(card, function(card->device, &value)) == 0 ? value : HW_UNKNOWN;
}

static int64_t count_of(unsigned long long value) {
    return value <= INT64_MAX ? (int64_t)value : HW_UNKNOWN;
}

/* A driver returns "invalid argument" for a field that is newer than the driver. */
static int64_t read_field(nvml_card *card, unsigned id, unsigned scope) {
    hw_nvml_field answer = {.fieldId = id, .scopeId = scope};
    if (ASK_UNLESS(HW_HEALTH_INVALID_ARGUMENT, nvmlDeviceGetFieldValues, 1, &answer) != 0 ||
        record_error_unless(card, HW_HEALTH_INVALID_ARGUMENT, (int)answer.nvmlReturn) != 0)
        return HW_UNKNOWN;
    switch (answer.valueType) {
    case HW_HEALTH_TYPE_UNSIGNED:
        return answer.value.uiVal;
    case HW_HEALTH_TYPE_UNSIGNED_LONG:
        return count_of(answer.value.ulVal);
    case HW_HEALTH_TYPE_UNSIGNED_LONG_LONG:
    case HW_HEALTH_TYPE_LONG_LONG:
        return count_of(answer.value.ullVal);
    case HW_HEALTH_TYPE_INT:
        return answer.value.siVal >= 0 ? answer.value.siVal : HW_UNKNOWN;
    case HW_HEALTH_TYPE_UNSIGNED_SHORT:
        return answer.value.usVal;
    default:
        return HW_UNKNOWN;
    }
}

/* Lifetime counts are history, so only those since the driver was loaded are read. */
static int64_t ecc_errors(nvml_card *card, unsigned kind) {
    unsigned long long count;
    int code = ASK(nvmlDeviceGetTotalEccErrors, kind, HW_HEALTH_SINCE_DRIVER_LOAD, &count);
    return code == 0 ? count_of(count) : HW_UNKNOWN;
}

static void read_memory(nvml_card *card) {
    hw_gpu_health *health = &card->health;
    unsigned enabled, correctable, uncorrectable, pending, failed;
    if (ASK(nvmlDeviceGetEccMode, &enabled, &pending) == 0)
        health->ecc_enabled = enabled;
    health->ecc_uncorrected = ecc_errors(card, HW_HEALTH_UNCORRECTED);
    health->ecc_corrected = ecc_errors(card, HW_HEALTH_CORRECTED);
    if (ASK(nvmlDeviceGetRemappedRows, &correctable, &uncorrectable, &pending, &failed) == 0) {
        health->remapped_uncorrectable_rows = uncorrectable;
        health->remap_pending = pending;
        health->remap_failed = failed;
    }
    health->retirement_pending =
        read_number(card, card->api.nvmlDeviceGetRetiredPagesPendingStatus);
    int64_t single_bit = read_field(card, HW_HEALTH_FIELD_RETIRED_SINGLE_BIT, 0);
    health->retired_pages =
        hw_add_counts(single_bit, read_field(card, HW_HEALTH_FIELD_RETIRED_DOUBLE_BIT, 0));
    /* nvml.h gives this struct one word and nvidia-ml-py two, so there is room for both. */
    hw_nvml_unrepairable status[2] = {{0}, {0}};
    if (ASK(nvmlDeviceGetUnrepairableMemoryFlag_v1, status) == 0)
        health->unrepairable_memory = status[0].bUnrepairableMemory;
}

/* A change of performance state sets a slowdown bit for a moment, so every sample must show it. */
static void read_slowdowns(nvml_card *card) {
    unsigned long long lasting = SLOWDOWNS, reasons;
    for (int sample = 0; sample < CLOCK_SAMPLES && lasting; sample++) {
        if (sample > 0)
            hw_sleep_ns(CLOCK_PAUSE_NS);
        int code = ASK(nvmlDeviceGetCurrentClocksEventReasons, &reasons);
        /* Drivers before 535 know the call only by its older name. */
        if (hw_nvml_is_unavailable(code))
            code = ASK(nvmlDeviceGetCurrentClocksThrottleReasons, &reasons);
        if (code != 0)
            return;
        lasting &= reasons;
    }
    hw_gpu_health *health = &card->health;
    health->hardware_slowdown = (lasting & HW_HEALTH_HARDWARE_SLOWDOWN) != 0;
    health->thermal_slowdown = (lasting & HW_HEALTH_HARDWARE_THERMAL) != 0;
    health->power_brake = (lasting & HW_HEALTH_POWER_BRAKE) != 0;
    health->software_thermal_slowdown = (lasting & HW_HEALTH_SOFTWARE_THERMAL) != 0;
}

static int64_t watts(int64_t milliwatts) {
    return milliwatts >= 1000 ? milliwatts / 1000 : HW_UNKNOWN;
}

static void read_power(nvml_card *card) {
    hw_gpu_health *health = &card->health;
    hw_nvml_margin margin = {.version = HW_HEALTH_MARGIN_V1};
    /* Some cool cards also report a margin of 0 or less, so that is ignored. A card that is really
     * hot shows it in its slowdown flags. */
    if (ASK(nvmlDeviceGetMarginTemperature, &margin) == 0 && margin.marginTemperature > 0)
        health->thermal_margin_c = margin.marginTemperature;
    health->power_limit_w = watts(read_number(card, card->api.nvmlDeviceGetEnforcedPowerLimit));
    health->default_power_limit_w =
        watts(read_number(card, card->api.nvmlDeviceGetPowerManagementDefaultLimit));
}

/* The current PCIe generation is not read, because an idle card drops to Gen 1. */
static void read_pcie(nvml_card *card) {
    hw_gpu_health *health = &card->health;
    health->pcie_width = read_number(card, card->api.nvmlDeviceGetCurrPcieLinkWidth);
    health->pcie_max_width = read_number(card, card->api.nvmlDeviceGetMaxPcieLinkWidth);
    health->pcie_max_generation = read_number(card, card->api.nvmlDeviceGetMaxPcieLinkGeneration);
    health->pcie_replays = read_number(card, card->api.nvmlDeviceGetPcieReplayCounter);
}

/* From Blackwell on, the last of these replaces the others. */
static int64_t link_errors(nvml_card *card, unsigned link) {
    static const unsigned ids[] = {HW_HEALTH_FIELD_LINK_REPLAYS, HW_HEALTH_FIELD_LINK_RECOVERIES,
                                   HW_HEALTH_FIELD_LINK_CRC_ERRORS,
                                   HW_HEALTH_FIELD_LINK_RECOVERY_EVENTS};
    int64_t errors = HW_UNKNOWN;
    for (size_t i = 0; i < HW_COUNT(ids); i++)
        errors = hw_add_counts(errors, read_field(card, ids[i], link));
    return errors;
}

static void read_links(nvml_card *card) {
    int64_t links = read_field(card, HW_HEALTH_FIELD_LINKS, 0), active = HW_UNKNOWN,
            errors = HW_UNKNOWN;
    if (links == HW_UNKNOWN || links > HW_HEALTH_MAX_LINKS)
        links = HW_HEALTH_MAX_LINKS;
    for (unsigned link = 0; link < links; link++) {
        unsigned up;
        int code = ASK_UNLESS(HW_HEALTH_INVALID_ARGUMENT, nvmlDeviceGetNvLinkState, link, &up);
        if (code == HW_HEALTH_NOT_SUPPORTED || code == HW_HEALTH_INVALID_ARGUMENT)
            continue;
        /* Leave the count unknown: without this link, a healthy card would seem to be missing
         * one. */
        if (code != 0)
            return;
        up = up || read_field(card, HW_HEALTH_FIELD_LINK_STATE, link) == HW_HEALTH_LINK_ASLEEP;
        active = hw_add_counts(active, up);
        errors = hw_add_counts(errors, link_errors(card, link));
    }
    card->health.active_links = active;
    card->health.link_errors = errors;
}

/* Errors here may be caused by the peer, so they are not recorded against this card. */
static int64_t linked_peers(const nvml_card *card, unsigned index) {
    unsigned cards, status;
    if (CALL(nvmlDeviceGetCount_v2, &cards) != 0)
        return HW_UNKNOWN;
    int64_t linked = HW_UNKNOWN;
    for (unsigned other = 0; other < cards; other++) {
        hw_nvml_device peer;
        if (other != index && hw_nvml_card(other, &peer) == 0 &&
            CALL(nvmlDeviceGetP2PStatus, card->device, peer, HW_HEALTH_P2P_NVLINK, &status) == 0 &&
            status != HW_HEALTH_P2P_UNKNOWN)
            linked = hw_add_counts(linked, status == HW_HEALTH_P2P_OK);
    }
    return linked;
}

/* The most serious fault in the mask, or "none". NULL if the driver filled in no part of the
 * mask. */
static const char *fabric_fault(unsigned health_mask) {
#define RETURN_IF_FAULTY(name, shift, mask, first, last, word)                                     \
    if ((health_mask >> (shift) & (mask)) >= (first) &&                                            \
        (health_mask >> (shift) & (mask)) <= (last))                                               \
        return word;
    HW_FABRIC_FAULTS(RETURN_IF_FAULTY)
#undef RETURN_IF_FAULTY
    return health_mask ? "none" : NULL;
}

/* A hash distinguishes clusters while keeping their UUIDs out of reports. A card whose NVLinks stay
 * inside its node has a UUID of zeros, which hashes to 0. */
static int64_t cluster_digest(const hw_nvml_fabric_v2 *fabric) {
    uint32_t digest = 0;
    for (size_t i = 0; i < sizeof fabric->clusterUuid; i++)
        digest = (digest ^ fabric->clusterUuid[i]) * 16777619U;
    return digest;
}

static void read_fabric(nvml_card *card) {
    hw_gpu_health *health = &card->health;
    hw_nvml_fabric_v2 fabric = {.version = HW_HEALTH_FABRIC_V2};
    int code = ASK(nvmlDeviceGetGpuFabricInfoV, &fabric);
    if (hw_nvml_is_unavailable(code)) {
        hw_nvml_fabric first = {0};
        code = ASK(nvmlDeviceGetGpuFabricInfo, &first);
        fabric = (hw_nvml_fabric_v2){
            .state = first.state, .status = first.status, .cliqueId = first.cliqueId};
        memcpy(fabric.clusterUuid, first.clusterUuid, sizeof fabric.clusterUuid);
    }
    if (code != 0)
        return;
    if (fabric.state == HW_HEALTH_FABRIC_NOT_STARTED) {
        health->fabric = "not-started";
    } else if (fabric.state == HW_HEALTH_FABRIC_IN_PROGRESS) {
        health->fabric = "in-progress";
    } else if (fabric.state == HW_HEALTH_FABRIC_COMPLETED &&
               fabric.status != HW_HEALTH_NOT_SUPPORTED) {
        health->fabric = fabric.status == 0 ? "ready" : "failed";
        health->fabric_fault = fabric_fault(fabric.healthMask);
        int64_t cluster = cluster_digest(&fabric);
        if (cluster != 0) {
            health->fabric_cluster = cluster;
            health->fabric_clique = fabric.cliqueId;
        }
    }
}

static const char *recovery_action(int64_t action) {
    switch (action) {
        HW_RECOVERY_ACTIONS(HW_RETURN_WORD)
    default:
        return action == HW_UNKNOWN ? NULL : "other";
    }
}

static const char *compute_mode(int64_t mode) {
    switch (mode) {
        HW_COMPUTE_MODES(HW_RETURN_WORD)
    default:
        return NULL;
    }
}

static void read_use(nvml_card *card) {
    hw_gpu_health *health = &card->health;
    unsigned processes = 0;
    int code = ASK_UNLESS(HW_HEALTH_INSUFFICIENT_SIZE, nvmlDeviceGetComputeRunningProcesses_v3,
                          &processes, NULL);
    if (code == 0 || code == HW_HEALTH_INSUFFICIENT_SIZE)
        health->processes = processes;
    health->compute_mode = compute_mode(read_number(card, card->api.nvmlDeviceGetComputeMode));
    health->persistence = read_number(card, card->api.nvmlDeviceGetPersistenceMode);
}

/* Only a virtual GPU, or a card under the vGPU driver, has features that need a licence. */
static void read_licence(nvml_card *card) {
    hw_nvml_features all = {0};
    if (ASK(nvmlDeviceGetGridLicensableFeatures_v4, &all) != 0 || !all.isGridLicenseSupported)
        return;
    for (unsigned i = 0; i < all.licensableFeaturesCount && i < HW_HEALTH_MAX_FEATURES; i++) {
        const hw_nvml_feature *feature = &all.gridLicensableFeatures[i];
        if (feature->featureEnabled)
            card->health.licensed = card->health.licensed == true || feature->featureState != 0;
    }
}

static void read_firmware(nvml_card *card, bool validate_inforom) {
    hw_gpu_health *health = &card->health;
    if (ASK(nvmlDeviceGetVbiosVersion, health->vbios, sizeof health->vbios - 1) != 0)
        health->vbios[0] = '\0';
    if (!validate_inforom)
        return;
    int code = record_error_unless(card, HW_HEALTH_CORRUPTED_INFOROM,
                                   CALL(nvmlDeviceValidateInforom, card->device));
    if (code == 0 || code == HW_HEALTH_CORRUPTED_INFOROM)
        health->inforom_corrupt = code != 0;
}

hw_gpu_health hw_nvml_health(unsigned index, bool validate_inforom) {
    nvml_card reading = {.health = hw_unknown_gpu_health(), .query = "state"}, *card = &reading;
    void *library = hw_nvml_library();
    if (!library)
        return card->health;
    health_api *api = &card->api;
    HW_NVML_HEALTH_FUNCTIONS(HW_LOAD_FUNCTION)
    if (record_error(card, hw_nvml_card(index, &card->device)) != 0)
        return card->health;

    card->health.lost = card->health.reset_required = false;
    card->health.recovery_action =
        recovery_action(read_field(card, HW_HEALTH_FIELD_RECOVERY_ACTION, 0));
    /* The most important readings come first, because only the first failure is recorded. */
    card->query = "memory errors";
    read_memory(card);
    card->query = "slowdowns";
    read_slowdowns(card);
    /* The GPU listing already has the memory figures. This call only records why they are
     * missing. */
    card->query = "memory use";
    ASK(nvmlDeviceGetMemoryInfo, &(hw_nvml_memory){0});
    card->query = "power and temperature";
    read_power(card);
    card->query = "PCIe link";
    read_pcie(card);
    card->query = "NVLinks";
    read_links(card);
    card->health.switch_links = read_field(card, HW_HEALTH_FIELD_SWITCH_LINKS, 0);
    card->health.linked_peers = linked_peers(card, index);
    read_fabric(card);
    card->query = "users";
    read_use(card);
    card->query = "licence";
    read_licence(card);
    card->query = "firmware";
    read_firmware(card, validate_inforom);
    return card->health;
}
