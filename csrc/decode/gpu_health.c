#include "decode/gpu_health.h"

#define DRM "sys/class/drm/renderD%d/device"
#define PCI "sys/bus/pci/devices"

#define NVIDIA_VENDOR 0x10DE
#define OTHER_BRIDGE_CLASS 0x068000
#define MICROWATTS 1000000

hw_gpu_health hw_unknown_gpu_health(void) {
#define UNKNOWN(name) .name = HW_UNKNOWN,
#define NO_WORD(name) .name = NULL,
    return (hw_gpu_health){HW_HEALTH_FACTS(UNKNOWN, UNKNOWN, NO_WORD)};
#undef UNKNOWN
#undef NO_WORD
}

int64_t hw_add_counts(int64_t a, int64_t b) {
    if (a < 0 || b < 0)
        return a < 0 ? b : a;
    return a > INT64_MAX - b ? INT64_MAX : a + b;
}

typedef struct {
    hw_root *root;
    int render_minor;
    hw_gpu_health *health;
} amd_card;

/* Each block of the chip has a file such as umc_err_count, with the lines "ue: 0" and "ce: 0". */
static void add_block_errors(void *context, hw_text name) {
    const amd_card *card = context;
    if (!hw_text_contains(name, "_err_count"))
        return;
    hw_text counts =
        hw_root_read(card->root, DRM "/ras/%.*s", card->render_minor, (int)name.size, name.data);
    hw_gpu_health *health = card->health;
    health->ecc_uncorrected =
        hw_add_counts(health->ecc_uncorrected, hw_text_number(hw_text_field(counts, "ue", ':')));
    health->ecc_corrected =
        hw_add_counts(health->ecc_corrected, hw_text_number(hw_text_field(counts, "ce", ':')));
}

/* Lines are "page : size : flag". The flag is R for a page that has been retired, P for one that is
 * pending, and F for one whose retirement failed. */
static void read_bad_pages(const amd_card *card) {
    hw_text pages = hw_root_read(card->root, DRM "/ras/gpu_vram_bad_pages", card->render_minor);
    if (!pages.data)
        return;
    hw_gpu_health *health = card->health;
    health->retirement_failed = health->retirement_pending = false;
    for (hw_text line; hw_text_split(&pages, '\n', &line);) {
        health->retirement_failed |= hw_text_has_item(line, ':', "F");
        health->retirement_pending |= hw_text_has_item(line, ':', "P");
    }
}

/* The file has a hexadecimal count for each GPU of the hive. */
static int64_t xgmi_links(const amd_card *card) {
    hw_text counts = hw_root_read(card->root, DRM "/xgmi_num_links", card->render_minor);
    int64_t total = HW_UNKNOWN;
    for (hw_text word; hw_text_word(&counts, &word);) {
        uint64_t links;
        if (!hw_text_digits(&word, 16, &links) || word.size > 0 || links > UINT8_MAX)
            return HW_UNKNOWN;
        total = hw_add_counts(total, (int64_t)links);
    }
    return total;
}

static int64_t watts(const amd_card *card, int monitor, const char *file) {
    int64_t power =
        hw_root_number(card->root, DRM "/hwmon/hwmon%d/%s", card->render_minor, monitor, file);
    return power >= MICROWATTS ? power / MICROWATTS : HW_UNKNOWN;
}

hw_gpu_health hw_decode_amd_health(hw_root *root, int render_minor) {
    hw_gpu_health health = hw_unknown_gpu_health();
    amd_card card = {root, render_minor, &health};
    hw_root_list(root, add_block_errors, &card, DRM "/ras", render_minor);
    read_bad_pages(&card);
    health.active_links = xgmi_links(&card);
    health.pcie_width = hw_root_number(root, DRM "/current_link_width", render_minor);
    health.pcie_max_width = hw_root_number(root, DRM "/max_link_width", render_minor);

    hw_idset monitors;
    if (hw_root_numbered(root, &monitors, "hwmon", DRM "/hwmon", render_minor)) {
        int first = hw_idset_next(&monitors, 0);
        health.power_limit_w = watts(&card, first, "power1_cap");
        health.default_power_limit_w = watts(&card, first, "power1_cap_default");
    }
    hw_text vbios = hw_text_trim(hw_root_read(root, DRM "/vbios_version", render_minor));
    hw_text_copy(vbios, health.vbios, sizeof health.vbios);
    return health;
}

typedef struct {
    hw_root *root;
    bool found;
} switch_search;

static void look_for_switch(void *context, hw_text address) {
    switch_search *search = context;
    int size = (int)address.size;
    search->found =
        search->found ||
        (hw_root_number(search->root, PCI "/%.*s/vendor", size, address.data) == NVIDIA_VENDOR &&
         hw_root_number(search->root, PCI "/%.*s/class", size, address.data) == OTHER_BRIDGE_CLASS);
}

bool hw_decode_has_nvswitch(hw_root *root) {
    switch_search search = {root, false};
    hw_root_list(root, look_for_switch, &search, PCI);
    return search.found;
}
