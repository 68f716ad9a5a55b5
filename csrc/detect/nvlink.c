#include "detect/nvlink.h"

#include "detect/nvlink_abi.h"
#include "detect/nvml.h"
#include "os/process.h"

/* Four times as many cards as a DGX-2 has. Any more are left out. */
#define MAX_CARDS 64

typedef struct {
    HW_NVLINK_FUNCTIONS(HW_DECLARE_FUNCTION)
} nvlink_api;

/* A card's links that are up. */
typedef struct {
    hw_pci_address address, direct[HW_NVLINK_MAX_LINKS];
    int direct_count, switched_count;
} card_links;

static bool load(nvlink_api *api) {
    void *library = hw_nvml_library();
    if (!library)
        return false;
    HW_NVLINK_FUNCTIONS(HW_LOAD_FUNCTION)
    return api->nvmlDeviceGetCount_v2 && api->nvmlDeviceGetPciInfo_v3 &&
           api->nvmlDeviceGetNvLinkState && api->nvmlDeviceGetNvLinkRemoteDeviceType &&
           api->nvmlDeviceGetNvLinkRemotePciInfo_v2;
}

static hw_pci_address address_of(const hw_nvml_pci *pci) {
    return (hw_pci_address)pci->domain << 16 | (pci->bus & 0xFF) << 8 | (pci->device & 0x1F) << 3;
}

/* A card without NVLink fails the first call for every link, as do the links that a card lacks. */
static bool read_card(const nvlink_api *api, unsigned index, card_links *card) {
    hw_nvml_device device;
    hw_nvml_pci pci;
    if (hw_nvml_card(index, &device) != 0 || api->nvmlDeviceGetPciInfo_v3(device, &pci) != 0)
        return false;
    *card = (card_links){.address = address_of(&pci)};
    for (unsigned link = 0; link < HW_NVLINK_MAX_LINKS; link++) {
        unsigned up, kind;
        if (api->nvmlDeviceGetNvLinkState(device, link, &up) != 0 || !up)
            continue;
        /* A switch need not have an address: virtual machines hide it. */
        if (api->nvmlDeviceGetNvLinkRemoteDeviceType(device, link, &kind) == 0 &&
            kind == HW_NVLINK_TO_SWITCH)
            card->switched_count++;
        else if (api->nvmlDeviceGetNvLinkRemotePciInfo_v2(device, link, &pci) == 0)
            card->direct[card->direct_count++] = address_of(&pci);
    }
    return true;
}

static int links_between(const card_links *a, const card_links *b) {
    int count = a->switched_count < b->switched_count ? a->switched_count : b->switched_count;
    for (int i = 0; i < a->direct_count; i++)
        count += a->direct[i] == b->address;
    return count;
}

bool hw_nvlink_peers(hw_peer_visitor *visit, void *context) {
    nvlink_api api;
    unsigned listed;
    if (!load(&api) || api.nvmlDeviceGetCount_v2(&listed) != 0)
        return false;
    card_links cards[MAX_CARDS];
    int count = 0;
    for (unsigned index = 0; index < listed && index < MAX_CARDS; index++)
        count += read_card(&api, index, &cards[count]);
    for (const card_links *a = cards; a < cards + count; a++)
        for (const card_links *b = cards; b < cards + count; b++)
            if (a != b && links_between(a, b) > 0)
                visit(context, a->address, b->address, links_between(a, b));
    return true;
}
