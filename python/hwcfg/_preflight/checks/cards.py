"""Checks the health that each GPU card reports, by the rules in card_rules.py."""

from collections.abc import Iterator
from typing import Any

from hwcfg._cost.headroom import GPU_HEADROOM_PERCENT, budget_of
from hwcfg._gpu.card_health import CardHealth
from hwcfg._preflight.checks.card_rules import (
    CRITICAL_QUERIES,
    card_faults,
    replays_allowed_per_minute,
)
from hwcfg._preflight.checks.counters import allowed_growth, growth
from hwcfg._preflight.checks.gpus import spare_gpus
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot

# An idle MPS server uses less GPU memory than this.
_IDLE_PROCESS_BYTES = 64 << 20
# A desktop uses less than this. More memory in use with no process listed can be a job in another
# container.
_DESKTOP_BYTES = 1 << 30


def _missing_health_fields(card: CardHealth) -> list[str]:
    """Lists required health fields that the driver left out, unless another finding says why."""
    if card.unresponsive or card.lost or card.failed_query in CRITICAL_QUERIES:
        return []
    is_missing = {
        "memory errors": card.ecc_enabled and card.ecc_uncorrected is None,
        "slowdowns": card.hardware_slowdown is None,
        "use by other processes": card.used_bytes is None and card.processes is None,
    }
    return [name for name, missing in is_missing.items() if missing]


def check_health_is_readable(snapshot: Snapshot) -> Iterator[Finding]:
    """Reports cards whose health is missing or incomplete, so that they do not pass as healthy."""
    cards = {card.index: card for card in snapshot.latest.cards}
    # Reading stops at the first card that hangs, which may be hidden or belong to another rank.
    hung = any(card.unresponsive for card in snapshot.first.cards)
    for index in snapshot.gpus.own if snapshot.gpus.has_health else ():
        if index not in cards:
            finding = found("gpu-driver-unresponsive/card" if hung else "gpu-health-unknown")
            yield finding.on_gpus(index)
        elif missing := _missing_health_fields(cards[index]):
            yield found("gpu-health-partial", facts=missing).on_gpus(index)


def check_faults(snapshot: Snapshot) -> Iterator[Finding]:
    """Reports the faults of this rank's cards, and as warnings those of cards that no rank uses."""
    spare = spare_gpus(snapshot)
    if any(card.unresponsive and card.index is None for card in snapshot.first.cards):
        yield found("gpu-driver-unresponsive/hidden")
    for finding in card_faults(snapshot.latest.cards):
        if finding.gpus[0] in snapshot.gpus.own:
            yield finding
        elif finding.gpus[0] in spare:
            yield finding.as_warning()


def check_error_counters(snapshot: Snapshot) -> Iterator[Finding]:
    """Reports NVLink errors and excessive PCIe replays that occurred during the check."""
    for before, card in zip(snapshot.first.cards, snapshot.latest.cards, strict=True):
        if card.index is None:
            continue
        if (errors := growth(before.link_errors, card.link_errors)) > 0:
            yield found("gpu-link-errors", count=errors).on_gpus(card.index)
        per_minute = replays_allowed_per_minute(card)
        replays = growth(before.pcie_replays, card.pcie_replays)
        if replays > allowed_growth(snapshot, per_minute, period_seconds=60):
            yield found("gpu-pcie-replays", count=replays).on_gpus(card.index)


def _use_by_others(card: CardHealth, gpu: dict[str, Any]) -> Finding | None:
    """Returns a finding if other processes use the card. `gpu` is its entry in the report."""
    if card.used_bytes is None:
        return found("gpu-occupied/processes") if card.processes else None
    total, limit = gpu["total_bytes"], gpu["limit_bytes"]
    if total - card.used_bytes < budget_of(limit or total, GPU_HEADROOM_PERCENT):
        return found("gpu-occupied", used_bytes=card.used_bytes)
    # A memory limit means that the card is meant to be shared, and this process's share is free.
    if limit or card.used_bytes <= (_IDLE_PROCESS_BYTES if card.processes else _DESKTOP_BYTES):
        return None
    return found("gpu-occupied", used_bytes=card.used_bytes).as_warning()


def check_occupied(snapshot: Snapshot) -> Iterator[Finding]:
    """Checks only this rank's cards, because other ranks may be testing CUDA on theirs."""
    for card in snapshot.first.cards:
        if card.index is None or card.index not in snapshot.gpus.own:
            continue
        if finding := _use_by_others(card, snapshot.report["gpus"][card.index]):
            yield finding.on_gpus(card.index)
