"""What each card says of its own health, and how it differs from like cards beside it.

History is no fault: lifetime counts, totals of replays and the PCIe generation of an idle card are
never judged. A fact that is unknown accuses nobody.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from hwcfg._cost.headroom import GPU_HEADROOM_PERCENT, budget_of
from hwcfg._gpu.card_health import CardHealth, is_retail
from hwcfg._preflight.checks.gpus import spare_gpus
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot

# The limits of NVIDIA's DCGM (DcgmHealthWatch.cpp and Software.cpp) and, for corrected errors, of
# Azure's azurehpc-health-checks, as of December 2026.
_TOO_MANY_ROWS = 512
_TOO_MANY_PAGES = 63
_MOST_CORRECTED = 20_000_000
_REPLAYS_A_MINUTE_PER_GT = 0.06
# Gigatransfers a second on one lane, by PCIe generation.
_GT_PER_LANE = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}

# An idle MPS server holds less than the first. A desktop holds less than the second, and a job in
# another container may show only as memory in use.
_IDLE_PROCESS_BYTES = 64 << 20
_DESKTOP_BYTES = 1 << 30

# A card that cannot answer about these may be hiding the very faults that end jobs.
_GRAVE_QUERIES = ("state", "memory errors", "slowdowns", "memory use")


def _state(card: CardHealth) -> Iterator[Finding]:
    if card.unresponsive:
        yield found("gpu-driver-unresponsive/card")
    if card.lost:
        yield found("gpu-lost")
    elif card.failed_query:
        finding = found("gpu-query-failed", query=card.failed_query, code=card.failed_query_error)
        yield finding._replace(lenient=card.failed_query not in _GRAVE_QUERIES)
    action = card.recovery_action if card.recovery_action != "none" else None
    if action or card.reset_required:
        only_peers = action == "drain-p2p" and not card.reset_required
        yield found("gpu-needs-recovery", action=action or "gpu-reset")._replace(lenient=only_peers)
    if card.fabric in ("not-started", "in-progress", "failed"):
        # A card with no switch has nothing to register with, and the proof shows if it works.
        idle = card.fabric == "not-started" and not card.behind_switch
        yield found(f"gpu-fabric-unready/{card.fabric}")._replace(lenient=idle)
    if card.fabric_fault not in (None, "none"):
        yield found("gpu-fabric-unhealthy", fault=card.fabric_fault)
    if card.licensed is False:
        yield found("gpu-unlicensed")
    if card.inforom_corrupt:
        yield found("gpu-inforom-corrupt")
    if card.persistence is False:
        yield found("gpu-persistence-off")


def _memory(card: CardHealth) -> Iterator[Finding]:
    if card.ecc_uncorrected:
        yield found("gpu-ecc-uncorrected", count=card.ecc_uncorrected)
    if (card.ecc_corrected or 0) > _MOST_CORRECTED:
        yield found("gpu-ecc-flood", count=card.ecc_corrected)
    if card.remap_failed:
        yield found("gpu-remap-failed")
    if card.remap_pending:
        yield found("gpu-remap-pending")
    if card.retirement_failed:
        yield found("gpu-retirement-failed")
    if card.retirement_pending:
        # NVIDIA's cards, which count their retired pages, go on using such a page until a reset.
        yield found("gpu-retirement-pending")._replace(lenient=card.retirement_failed is not None)
    if (card.remapped_uncorrectable_rows or 0) >= _TOO_MANY_ROWS:
        yield found("gpu-memory-worn/rows", count=card.remapped_uncorrectable_rows)
    if (card.retired_pages or 0) >= _TOO_MANY_PAGES:
        yield found("gpu-memory-worn/pages", count=card.retired_pages)
    if card.unrepairable_memory:
        yield found("gpu-memory-worn/unrepairable")


def _clocks(card: CardHealth) -> Iterator[Finding]:
    if card.power_brake:
        yield found("gpu-slowdown/power-brake")
    elif card.thermal_slowdown:
        yield found("gpu-slowdown/thermal")
    elif card.hardware_slowdown:
        yield found("gpu-slowdown")
    elif card.software_thermal_slowdown:
        yield found("gpu-overheating")


def expected_links(card: CardHealth) -> int | None:
    """Its active links, unless it has none because no bridge was fitted."""
    return card.active_links if card.active_links or card.links_built_in else None


def _links(card: CardHealth, like: Sequence[CardHealth]) -> Iterator[Finding]:
    links, most = expected_links(card), max(other.active_links or 0 for other in like)
    if card.partial_mesh:
        if links is not None and links < most:
            yield found("gpu-links-down/partial-mesh", count=links, usual=most)
    elif links is not None and links < most:
        yield found("gpu-links-down", count=links, usual=most)
    # A guest with one GPU can be given a switch and none of its links.
    elif links == 0 and len(like) > 1:
        yield found("gpu-links-down/all" if card.behind_switch else "gpu-links-down/board")
    elif card.behind_switch and card.linked_peers == 0:
        # A card in MIG mode is nobody's peer, and tells of none.
        peers = [other.linked_peers for other in like if other.linked_peers is not None]
        if len(peers) > 1 and not any(peers):
            yield found("gpu-no-peer-path")


def _commonest(values: list[Any]) -> Any:
    """None for an even split of four or more, as the two GPUs of a board have their own VBIOS."""
    counts = Counter(value for value in values if value is not None).most_common()
    halves = len(counts) == 2 and counts[0][1] == counts[1][1] > 1
    return None if halves or not counts else counts[0][0]


def _unlike(card: CardHealth, like: Sequence[CardHealth]) -> Iterator[Finding]:
    # A card must fall short both of its neighbours and of its own best. Sound cards in clouds all
    # read x8 of x16, and a workstation's second slot may have no more than x8.
    for name, fact, own_best in (
        ("gpu-narrow-pcie", "pcie_width", card.pcie_max_width),
        ("gpu-low-power-limit", "power_limit_w", card.default_power_limit_w),
    ):
        value, usual = getattr(card, fact), max(getattr(other, fact) or 0 for other in like)
        if value and value < min(usual, own_best or usual):
            yield found(name, value=value, usual=usual)
    if card.ecc_enabled is False and any(other.ecc_enabled for other in like):
        yield found("gpu-mixed-ecc", value=False, usual=True)
    usual = _commonest([other.vbios for other in like])
    if card.vbios and usual and card.vbios != usual and not is_retail(card.name):
        yield found("gpu-mixed-vbios", value=card.vbios, usual=usual)


def of_cards(cards: Sequence[CardHealth]) -> Iterator[Finding]:
    """The faults of one node's visible cards. Its hidden cards count only as neighbours."""
    for card in cards:
        if card.index is not None:
            like = [other for other in cards if other.name == card.name] if card.name else [card]
            own = *_state(card), *_memory(card), *_clocks(card)
            for finding in (*own, *_links(card, like), *_unlike(card, like)):
                yield finding._replace(gpus=(card.index,))


def _untold(card: CardHealth) -> list[str]:
    """The grave facts that a card like this should tell, unless another finding says why not."""
    if card.unresponsive or card.lost or card.failed_query in _GRAVE_QUERIES:
        return []
    untold = {
        "memory errors": card.ecc_enabled and card.ecc_uncorrected is None,
        "slowdowns": card.hardware_slowdown is None,
        "users": card.used_bytes is None and card.processes is None,
    }
    return [name for name, is_untold in untold.items() if is_untold]


def readable(snapshot: Snapshot) -> Iterator[Finding]:
    """A card that says nothing has not said that it is sound."""
    cards = {card.index: card for card in snapshot.latest.cards}
    # The reading stops at a card that hangs, which may be another rank's or hidden.
    stopped = any(card.unresponsive for card in snapshot.first.cards)
    for index in snapshot.gpus.own if snapshot.gpus.has_health else ():
        if index not in cards:
            finding = found("gpu-driver-unresponsive/card" if stopped else "gpu-health-unknown")
        elif untold := _untold(cards[index]):
            finding = found("gpu-health-partial", facts=untold)
        else:
            continue
        yield finding._replace(gpus=(index,))


def faults(snapshot: Snapshot) -> Iterator[Finding]:
    """A fault of a card that no rank uses is only a warning, and so is a hidden card that hangs."""
    spare = spare_gpus(snapshot)
    if any(card.unresponsive and card.index is None for card in snapshot.first.cards):
        yield found("gpu-driver-unresponsive/hidden")
    for finding in of_cards(snapshot.latest.cards):
        if finding.gpus[0] in snapshot.gpus.own:
            yield finding
        elif finding.gpus[0] in spare:
            yield finding._replace(lenient=True)


def growth(before: int | None, after: int | None) -> int:
    return 0 if before is None or after is None else after - before


def growing_errors(snapshot: Snapshot) -> Iterator[Finding]:
    # A short burst is no rate, so the allowance is never less than a whole minute's.
    minutes = max((snapshot.latest.moment - snapshot.first.moment) / 60, 1)
    for before, card in zip(snapshot.first.cards, snapshot.latest.cards, strict=True):
        if card.index is None:
            continue
        if (errors := growth(before.link_errors, card.link_errors)) > 0:
            yield found("gpu-link-errors", count=errors)._replace(gpus=(card.index,))
        speed = _GT_PER_LANE.get(card.pcie_max_generation or 0, max(_GT_PER_LANE.values()))
        allowed = _REPLAYS_A_MINUTE_PER_GT * speed * (card.pcie_width or 16) * minutes
        if (replays := growth(before.pcie_replays, card.pcie_replays)) > allowed:
            yield found("gpu-pcie-replays", count=replays)._replace(gpus=(card.index,))


def _occupation(card: CardHealth, gpu: dict[str, Any]) -> Finding | None:
    """`gpu` is the card's entry in the report."""
    if card.used_bytes is None:
        return found("gpu-occupied/processes") if card.processes else None
    total, limit = gpu["total_bytes"], gpu["limit_bytes"]
    if total - card.used_bytes < budget_of(limit or total, GPU_HEADROOM_PERCENT):
        return found("gpu-occupied", used_bytes=card.used_bytes)
    # A limit means that the card is meant to be shared, and this process's share is free.
    if limit or card.used_bytes <= (_IDLE_PROCESS_BYTES if card.processes else _DESKTOP_BYTES):
        return None
    return found("gpu-occupied", used_bytes=card.used_bytes)._replace(lenient=True)


def occupied(snapshot: Snapshot) -> Iterator[Finding]:
    """Only of a rank's own cards, as the other ranks may be proving theirs."""
    for card in snapshot.first.cards:
        if card.index is None or card.index not in snapshot.gpus.own:
            continue
        if finding := _occupation(card, snapshot.report["gpus"][card.index]):
            yield finding._replace(gpus=(card.index,))
