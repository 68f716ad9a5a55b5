/* The health readings of one card, with field names that suit every vendor. */
#ifndef HW_DECODE_GPU_HEALTH_H
#define HW_DECODE_GPU_HEALTH_H

#include "base/root.h"

/* hwcfg._gpu.card_health.CardHealth explains each of these. */
#define HW_HEALTH_FACTS(FLAG, NUMBER, WORD)                                                        \
    FLAG(lost)                                                                                     \
    FLAG(reset_required)                                                                           \
    WORD(failed_query)                                                                             \
    NUMBER(failed_query_error)                                                                     \
    WORD(recovery_action)                                                                          \
    FLAG(ecc_enabled)                                                                              \
    NUMBER(ecc_uncorrected)                                                                        \
    NUMBER(ecc_corrected)                                                                          \
    FLAG(remap_failed)                                                                             \
    FLAG(remap_pending)                                                                            \
    NUMBER(remapped_uncorrectable_rows)                                                            \
    FLAG(retirement_failed)                                                                        \
    FLAG(retirement_pending)                                                                       \
    NUMBER(retired_pages)                                                                          \
    FLAG(unrepairable_memory)                                                                      \
    FLAG(hardware_slowdown)                                                                        \
    FLAG(thermal_slowdown)                                                                         \
    FLAG(power_brake)                                                                              \
    FLAG(software_thermal_slowdown)                                                                \
    NUMBER(thermal_margin_c)                                                                       \
    NUMBER(power_limit_w)                                                                          \
    NUMBER(default_power_limit_w)                                                                  \
    NUMBER(pcie_width)                                                                             \
    NUMBER(pcie_max_width)                                                                         \
    NUMBER(pcie_max_generation)                                                                    \
    NUMBER(pcie_replays)                                                                           \
    NUMBER(active_links)                                                                           \
    NUMBER(switch_links)                                                                           \
    NUMBER(link_errors)                                                                            \
    NUMBER(linked_peers)                                                                           \
    WORD(fabric)                                                                                   \
    WORD(fabric_fault)                                                                             \
    NUMBER(fabric_cluster)                                                                         \
    NUMBER(fabric_clique)                                                                          \
    FLAG(licensed)                                                                                 \
    FLAG(inforom_corrupt)                                                                          \
    NUMBER(processes)                                                                              \
    WORD(compute_mode)                                                                             \
    FLAG(persistence)

/* An unknown FLAG or NUMBER is HW_UNKNOWN, an unknown WORD (a static string) is NULL, and an
 * unknown VBIOS is empty. */
typedef struct {
#define HW_HEALTH_NUMBER(name) int64_t name;
#define HW_HEALTH_WORD(name) const char *name;
    HW_HEALTH_FACTS(HW_HEALTH_NUMBER, HW_HEALTH_NUMBER, HW_HEALTH_WORD)
#undef HW_HEALTH_NUMBER
#undef HW_HEALTH_WORD
    char vbios[64];
} hw_gpu_health;

hw_gpu_health hw_unknown_gpu_health(void);

/* The sum of two counts, ignoring one that is unknown. It saturates at INT64_MAX. */
int64_t hw_add_counts(int64_t a, int64_t b);

/* Reads a card's health from the amdgpu driver's files. It never opens xgmi_error, because reading
 * that file clears it. */
hw_gpu_health hw_decode_amd_health(hw_root *root, int render_minor);

/* Whether the PCI bus has an NVSwitch. */
bool hw_decode_has_nvswitch(hw_root *root);

#endif
