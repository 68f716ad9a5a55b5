"""Finds the faults that have appeared on a card, and records only the readings that show one.

The rules are those of `hwcfg check`. They are imported only once a card's health has changed.
"""

from typing import TYPE_CHECKING, Any

from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.vendors.meter import SLOWDOWN_FIELDS
from hwcfg._watch.record import GpuHealth

if TYPE_CHECKING:
    from hwcfg._preflight.finding import Finding as Fault

# These readings change all the time, or are settings. None of them shows a fault during a run.
_IGNORED_FIELDS = (
    "thermal_margin_c",
    "processes",
    "persistence",
    "compute_mode",
    "ecc_enabled",
    "vbios",
)
# These faults are counts of errors, so their growth matters as well.
_COUNTED = ("gpu-ecc-uncorrected", "gpu-link-errors", "gpu-pcie-replays")


def health_entry(time: float, card: CardHealth) -> GpuHealth:
    return GpuHealth(time, {k: value for k, value in card._asdict().items() if value is not None})


def new_faults(
    first: CardHealth, previous: CardHealth, card: CardHealth, seconds: float
) -> "list[Fault]":
    """Returns the faults of `card` that it did not have at `first`, other than slowdowns.

    `previous` is the reading from `seconds` earlier, which gives the rate of PCIe replays.
    """
    from hwcfg._preflight.checks.card_rules import card_faults, replays_allowed_per_minute
    from hwcfg._preflight.checks.counters import growth
    from hwcfg._preflight.finding import found

    def faults_of(reading: CardHealth) -> "list[Fault]":
        # Where the check compares a card with others of its model, its own start takes their place.
        steady = reading._replace(**dict.fromkeys(SLOWDOWN_FIELDS), ecc_uncorrected=None)
        return [*card_faults([steady, first._replace(index=None)])]

    # A card that was lost before the run would not have been listed.
    old = {(fault.id, fault.variant) for fault in faults_of(first._replace(lost=None))}
    faults = [fault for fault in faults_of(card) if (fault.id, fault.variant) not in old]
    if (errors := growth(first.ecc_uncorrected, card.ecc_uncorrected)) > 0:
        faults.append(found("gpu-ecc-uncorrected", count=errors))
    if (errors := growth(first.link_errors, card.link_errors)) > 0:
        faults.append(found("gpu-link-errors", count=errors))
    replays = growth(previous.pcie_replays, card.pcie_replays)
    if replays > replays_allowed_per_minute(card) * max(seconds / 60, 1):
        faults.append(found("gpu-pcie-replays", count=replays, seconds=seconds))
    return faults


class HealthLog:
    """Chooses which of one card's readings go into the record.

    Those are the first, and each that shows a fault or a slowdown for the first time or a count of
    errors ten times as high. So a card that flaps for a week still adds only a few entries.
    """

    def __init__(self) -> None:
        self._first: CardHealth | None = None
        self._last: tuple[float, CardHealth] | None = None
        self._last_is_recorded = False
        self._recorded: set[object] = set()

    def add(self, time: float, card: CardHealth, slowdowns_seen: int) -> list[GpuHealth]:
        """Returns the entries to record. Their slowdown flags mean "at some time so far"."""
        flags = {name: bool(slowdowns_seen >> i & 1) for i, name in enumerate(SLOWDOWN_FIELDS)}
        changes: dict[str, Any] = {**dict.fromkeys(_IGNORED_FIELDS), **flags}
        card = card._replace(**changes)
        last, self._last = self._last, (time, card)
        last_is_recorded, self._last_is_recorded = self._last_is_recorded, False
        if not (self._first and last):
            self._first, self._last_is_recorded = card, True
            return [health_entry(time, card)]
        if card == last[1] and not card.lost:
            return []

        faults = new_faults(self._first, last[1], card, time - last[0])
        news: set[object] = {name for name, is_set in flags.items() if is_set}
        for fault in faults:
            digits = len(str(fault.details["count"])) if fault.id in _COUNTED else 0
            news.add((fault.id, fault.variant, fault.downgraded, digits))
        if news <= self._recorded:
            return []
        self._recorded |= news
        self._last_is_recorded = True
        # A rate can be worked out from the record only if both of its readings are there.
        needs_last = not last_is_recorded and any(f.id == "gpu-pcie-replays" for f in faults)
        return [*([health_entry(*last)] if needs_last else []), health_entry(time, card)]
