/* The remote ends of the simulated cards' NVLinks. Of a card's "links", the first "switch_links" go
 * to a switch, and the rest go to the card on bus "bridged_bus". */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "detect/nvlink_abi.h"
#include "sim/health.h"

_Static_assert(HW_NVLINK_MAX_LINKS == NVML_NVLINK_MAX_LINKS, "links");
_Static_assert((int)HW_NVLINK_TO_SWITCH == (int)NVML_NVLINK_DEVICE_TYPE_SWITCH, "switch");

/* tests/sim/abi.c checks that NVIDIA's struct has the same layout as ours. */
#define hw_nvml_pci nvmlPciInfo_t
/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a parameter list. */
#define SAME_SIGNATURE(name, parameters)                                                           \
    _Static_assert(_Generic(&(name), nvmlReturn_t(*) parameters: 1, default: 0), #name);
/* NOLINTEND(bugprone-macro-parentheses) */
HW_NVLINK_FUNCTIONS(SAME_SIGNATURE)

/* Sets `bus` to that of the card at the link's other end, or to -1 for a switch. */
static nvmlReturn_t remote_bus(nvmlDevice_t device, unsigned link, long long *bus) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    nvmlEnableState_t up;
    nvmlReturn_t status = nvmlDeviceGetNvLinkState(device, link, &up);
    if (status == NVML_SUCCESS)
        status = nvmlDeviceGetUUID(device, uuid, sizeof uuid);
    if (status != NVML_SUCCESS)
        return status;
    long long switched = 0;
    sim_health(uuid, "switch_links", 0, &switched);
    *bus = -1;
    if (link < switched)
        return NVML_SUCCESS;
    return (nvmlReturn_t)sim_health(uuid, "bridged_bus", NVML_ERROR_NOT_SUPPORTED, bus);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned int link,
                                                 nvmlIntNvLinkDeviceType_t *pNvLinkDeviceType) {
    long long bus;
    nvmlReturn_t status = remote_bus(device, link, &bus);
    if (status == NVML_SUCCESS)
        *pNvLinkDeviceType = bus < 0 ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU;
    return status;
}

/* A switch's address has all its bits set, as in a virtual machine that hides it. */
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned int link,
                                                 nvmlPciInfo_t *pci) {
    long long bus;
    nvmlReturn_t status = remote_bus(device, link, &bus);
    if (status == NVML_SUCCESS) {
        unsigned rest = bus < 0 ? ~0U : 0;
        *pci = (nvmlPciInfo_t){.domain = rest, .bus = (unsigned)bus, .device = rest};
    }
    return status;
}
