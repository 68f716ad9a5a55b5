"""The health readings of one physical GPU card, with field names that suit every vendor."""

from typing import NamedTuple

# "gfx1" is here because AMD's driver may report only a Radeon's architecture as its name.
_RETAIL_NAMES = ("GeForce", "RTX", "Quadro", "TITAN", "Radeon", "gfx1")


class CardHealth(NamedTuple):
    """The health readings that a card's driver reports. A reading that is unknown is None.

    Attributes:
        index: The `Gpu.index` of the visible GPU on this card, or None if a mask hides the card.
        number: The driver's own number for the card: NVML's index, or the DRM render node's minor.
        name, pci_bus_id: The same as the fields of `Gpu`.
        unresponsive: The driver did not answer before the timeout.
        lost, reset_required: A driver call reported that the card has fallen off the bus, or that
            it needs a reset.
        failed_query, failed_query_error: The first query that the driver answered with an error,
            such as "memory errors", and that error's code. A query that is unsupported or not
            permitted does not count; it only leaves its reading unknown.
        recovery_action: The action that the driver recommends, such as "none", "gpu-reset" or
            "node-reboot".
        ecc_enabled: Whether ECC protects the card's memory.
        ecc_uncorrected, ecc_corrected: The number of memory errors since the driver was loaded.
        remap_failed, remap_pending: A bad memory row could not be remapped, or will be remapped at
            the next reset.
        remapped_uncorrectable_rows: The number of rows remapped for uncorrectable errors in the
            card's lifetime.
        retirement_failed, retirement_pending: A bad memory page could not be retired, or is waiting
            to be retired. These apply to cards that retire pages instead of remapping rows.
        retired_pages: The number of pages retired in the card's lifetime.
        unrepairable_memory: The card has no way left to repair its memory.
        hardware_slowdown: The hardware is throttling the clocks to half speed or less.
        thermal_slowdown, power_brake: The cause of that throttling is heat, or a signal from the
            power supply.
        software_thermal_slowdown: The driver is lowering the clocks to cool the card.
        thermal_margin_c: How many degrees the card can warm up before it is throttled.
        power_limit_w, default_power_limit_w: The current power limit, and the factory default.
        pcie_width, pcie_max_width: The PCIe lanes in use, and the most that both the card and its
            slot support.
        pcie_max_generation: The newest PCIe generation that both the card and its slot support.
        pcie_replays: The number of PCIe packets retransmitted since the card's last reset.
        active_links: The number of NVLink or xGMI links that are up.
        links_built_in: The links are wired into a baseboard, so a missing bridge cannot explain a
            link that is down.
        behind_switch: The card's machine has NVSwitches.
        partial_mesh: The card may be wired to cards that were not assigned to this machine, so some
            of its links can be down although nothing is wrong.
        link_errors: The replays, recoveries and CRC errors on the card's NVLinks since its last
            reset.
        linked_peers: The number of cards that this one can reach over NVLink.
        fabric: The state of the card's registration with the NVSwitch fabric: "ready",
            "in-progress", "not-started" or "failed".
        fabric_fault: The fault that the fabric reports, such as "none" or "degraded-bandwidth".
        fabric_cluster, fabric_clique: Cards in different nodes can reach each other over NVLink if
            both of these match. `fabric_cluster` is a hash of the cluster's UUID.
        licensed: Whether a virtual GPU has its licence. None if the card needs no licence.
        inforom_corrupt: The card's infoROM fails its checksums.
        processes: The number of compute processes on the card.
        used_bytes: The memory in use on the card, or on its visible MIG slice.
        compute_mode: "default", "exclusive-process" or "prohibited".
        persistence: Whether the driver stays loaded between jobs (persistence mode).
        vbios: The version of the card's firmware.
    """

    index: int | None = None  # type: ignore[assignment]  # it hides tuple.index
    number: int | None = None
    name: str | None = None
    pci_bus_id: str | None = None
    unresponsive: bool | None = None
    lost: bool | None = None
    reset_required: bool | None = None
    failed_query: str | None = None
    failed_query_error: int | None = None
    recovery_action: str | None = None
    ecc_enabled: bool | None = None
    ecc_uncorrected: int | None = None
    ecc_corrected: int | None = None
    remap_failed: bool | None = None
    remap_pending: bool | None = None
    remapped_uncorrectable_rows: int | None = None
    retirement_failed: bool | None = None
    retirement_pending: bool | None = None
    retired_pages: int | None = None
    unrepairable_memory: bool | None = None
    hardware_slowdown: bool | None = None
    thermal_slowdown: bool | None = None
    power_brake: bool | None = None
    software_thermal_slowdown: bool | None = None
    thermal_margin_c: int | None = None
    power_limit_w: int | None = None
    default_power_limit_w: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_max_generation: int | None = None
    pcie_replays: int | None = None
    active_links: int | None = None
    links_built_in: bool | None = None
    behind_switch: bool | None = None
    partial_mesh: bool | None = None
    link_errors: int | None = None
    linked_peers: int | None = None
    fabric: str | None = None
    fabric_fault: str | None = None
    fabric_cluster: int | None = None
    fabric_clique: int | None = None
    licensed: bool | None = None
    inforom_corrupt: bool | None = None
    processes: int | None = None
    used_bytes: int | None = None
    compute_mode: str | None = None
    persistence: bool | None = None
    vbios: str | None = None


def is_retail_card(name: str | None) -> bool:
    """Whether a card with this name is a consumer or workstation model.

    Many manufacturers sell each such model with their own VBIOS and power limit, so a difference in
    those between two cards is normal.
    """
    return any(word in (name or "") for word in _RETAIL_NAMES)
