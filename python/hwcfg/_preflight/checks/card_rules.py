"""The rules by which a card's health readings show a fault. `hwcfg run` applies them too.

Past events are not faults: lifetime error counts, replay totals and the PCIe generation of an idle
card are never checked. An unknown value never causes a fault to be reported.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from hwcfg._gpu.card_health import CardHealth, is_retail_card
from hwcfg._preflight.finding import Finding, found

# These are the limits of NVIDIA's DCGM (DcgmHealthWatch.cpp and Software.cpp) and, for corrected
# errors, of Azure's azurehpc-health-checks, as of December 2026.
_TOO_MANY_REMAPPED_ROWS = 512
_TOO_MANY_RETIRED_PAGES = 63
_MAX_CORRECTED_ERRORS = 20_000_000
_REPLAYS_PER_MINUTE_PER_GT = 0.06
# Gigatransfers per second on one lane, by PCIe generation.
_GT_PER_LANE = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}

# If one of these queries fails, a fault that would end the job could go unnoticed.
CRITICAL_QUERIES = ("state", "memory errors", "slowdowns", "memory use")


def _state_faults(card: CardHealth) -> Iterator[Finding]:
    if card.unresponsive:
        yield found("gpu-driver-unresponsive/card")
    if card.lost:
        yield found("gpu-lost")
    elif card.failed_query:
        finding = found("gpu-query-failed", query=card.failed_query, code=card.failed_query_error)
        yield finding.as_warning(when=card.failed_query not in CRITICAL_QUERIES)
    action = card.recovery_action if card.recovery_action != "none" else None
    if action or card.reset_required:
        only_p2p = action == "drain-p2p" and not card.reset_required
        yield found("gpu-needs-recovery", action=action or "gpu-reset").as_warning(when=only_p2p)
    if card.fabric in ("not-started", "in-progress", "failed"):
        # Without an NVSwitch there is no fabric to register with, and the CUDA test shows whether
        # the card works.
        needs_no_fabric = card.fabric == "not-started" and not card.behind_switch
        yield found(f"gpu-fabric-unready/{card.fabric}").as_warning(when=needs_no_fabric)
    if card.fabric_fault not in (None, "none"):
        yield found("gpu-fabric-unhealthy", fault=card.fabric_fault)
    if card.licensed is False:
        yield found("gpu-unlicensed")
    if card.inforom_corrupt:
        yield found("gpu-inforom-corrupt")
    if card.persistence is False:
        yield found("gpu-persistence-off")


def _memory_faults(card: CardHealth) -> Iterator[Finding]:
    if card.ecc_uncorrected:
        yield found("gpu-ecc-uncorrected", count=card.ecc_uncorrected)
    if (card.ecc_corrected or 0) > _MAX_CORRECTED_ERRORS:
        yield found("gpu-ecc-flood", count=card.ecc_corrected)
    if card.remap_failed:
        yield found("gpu-remap-failed")
    if card.remap_pending:
        yield found("gpu-remap-pending")
    if card.retirement_failed:
        yield found("gpu-retirement-failed")
    if card.retirement_pending:
        # NVIDIA's cards keep using the bad page until a reset, so for them this is an error. Only
        # AMD's cards report `retirement_failed`.
        yield found("gpu-retirement-pending").as_warning(when=card.retirement_failed is not None)
    if (card.remapped_uncorrectable_rows or 0) >= _TOO_MANY_REMAPPED_ROWS:
        yield found("gpu-memory-worn/rows", count=card.remapped_uncorrectable_rows)
    if (card.retired_pages or 0) >= _TOO_MANY_RETIRED_PAGES:
        yield found("gpu-memory-worn/pages", count=card.retired_pages)
    if card.unrepairable_memory:
        yield found("gpu-memory-worn/unrepairable")


def _clock_faults(card: CardHealth) -> Iterator[Finding]:
    if card.power_brake:
        yield found("gpu-slowdown/power-brake")
    elif card.thermal_slowdown:
        yield found("gpu-slowdown/thermal")
    elif card.hardware_slowdown:
        yield found("gpu-slowdown")
    elif card.software_thermal_slowdown:
        yield found("gpu-overheating")


def _link_faults(card: CardHealth, same_model: Sequence[CardHealth]) -> Iterator[Finding]:
    # Zero links is normal for a PCIe card that has no NVLink bridge fitted.
    links = card.active_links if card.active_links or card.links_built_in else None
    most_links = max(other.active_links or 0 for other in same_model)
    if card.partial_mesh:
        if links is not None and links < most_links:
            yield found("gpu-links-down/partial-mesh", count=links, usual=most_links)
    elif links is not None and links < most_links:
        yield found("gpu-links-down", count=links, usual=most_links)
    # A virtual machine with one GPU can be given an NVSwitch but none of its links.
    elif links == 0 and len(same_model) > 1:
        yield found("gpu-links-down/all" if card.behind_switch else "gpu-links-down/board")
    elif card.behind_switch and card.linked_peers == 0:
        # A card in MIG mode cannot be a peer, and its `linked_peers` is None.
        peer_counts = [other.linked_peers for other in same_model if other.linked_peers is not None]
        if len(peer_counts) > 1 and not any(peer_counts):
            yield found("gpu-no-peer-path")


def _usual_vbios(cards: Sequence[CardHealth]) -> str | None:
    """Returns the most common VBIOS version, or None if four or more cards are split evenly in two.

    An even split is normal for dual-GPU boards, where each of the two GPUs has its own VBIOS.
    """
    counts = Counter(card.vbios for card in cards if card.vbios is not None).most_common()
    is_even_split = len(counts) == 2 and counts[0][1] == counts[1][1] > 1
    return None if is_even_split or not counts else counts[0][0]


def _mismatches(card: CardHealth, same_model: Sequence[CardHealth]) -> Iterator[Finding]:
    # The value must be below both the other cards' and this card's own maximum. Healthy cloud cards
    # all run at x8 of x16, and a workstation's second slot may have only 8 lanes.
    for name, field, own_maximum in (
        ("gpu-narrow-pcie", "pcie_width", card.pcie_max_width),
        ("gpu-low-power-limit", "power_limit_w", card.default_power_limit_w),
    ):
        value, usual = getattr(card, field), max(getattr(other, field) or 0 for other in same_model)
        if value and value < min(usual, own_maximum or usual):
            yield found(name, value=value, usual=usual)
    if card.ecc_enabled is False and any(other.ecc_enabled for other in same_model):
        yield found("gpu-mixed-ecc")
    usual_vbios = _usual_vbios(same_model)
    if card.vbios and usual_vbios and card.vbios != usual_vbios and not is_retail_card(card.name):
        yield found("gpu-mixed-vbios", value=card.vbios, usual=usual_vbios)


def card_faults(cards: Sequence[CardHealth]) -> Iterator[Finding]:
    """Yields the faults of a node's visible cards. Hidden cards are used only for comparison."""
    for card in cards:
        if card.index is None:
            continue
        same_model = [other for other in cards if other.name == card.name] if card.name else [card]
        for finding in (
            *_state_faults(card),
            *_memory_faults(card),
            *_clock_faults(card),
            *_link_faults(card, same_model),
            *_mismatches(card, same_model),
        ):
            yield finding.on_gpus(card.index)


def replays_allowed_per_minute(card: CardHealth) -> float:
    lane_speed = _GT_PER_LANE.get(card.pcie_max_generation or 0, max(_GT_PER_LANE.values()))
    return _REPLAYS_PER_MINUTE_PER_GT * lane_speed * (card.pcie_width or 16)
