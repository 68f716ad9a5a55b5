"""Helpers that nvidia_health.py and amd_health.py share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hwcfg._gpu.card_health import CardHealth

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import GpuEntry


def physical_cards(
    entries: "list[GpuEntry]", visible: "list[GpuEntry]"
) -> "Iterator[tuple[GpuEntry, CardHealth]]":
    """Yields the entry of each physical card, and a CardHealth to add that card's readings to.

    The card of each visible GPU comes first, once for each such GPU. The hidden cards follow.
    """
    cards = [entry for entry in entries if not entry["fault"] and not entry["mig"]]
    yielded = []
    for index, gpu in enumerate(visible):
        # An AMD card's partitions share its address, and only the first has the card's files.
        if card := next((card for card in cards if _is_on_card(gpu, card)), None):
            yielded.append(card)
            total, free = gpu["total_bytes"], gpu["free_bytes"]
            unknown = gpu["unified_memory"] or total is None or free is None
            used = None if unknown else max(total - free, 0)
            yield card, _without_readings(card)._replace(index=index, used_bytes=used)
    for card in cards:
        if not any(_is_on_card(card, other) for other in yielded):
            yielded.append(card)
            yield card, _without_readings(card)


def _is_on_card(gpu: "GpuEntry", card: "GpuEntry") -> bool:
    key = "pci_bus_id" if gpu["pci_bus_id"] else "number"
    return gpu[key] is not None and gpu[key] == card[key]


def _without_readings(card: "GpuEntry") -> CardHealth:
    name = card["name"] or card["arch"]
    return CardHealth(number=card["number"], name=name, pci_bus_id=card["pci_bus_id"])


def with_readings(card: CardHealth, readings: dict[str, Any] | None) -> CardHealth:
    """Adds readings from the C code to `card`. `readings` is None if the driver timed out."""
    if readings is None:
        return card._replace(unresponsive=True)
    known = {name: value for name, value in readings.items() if value is not None}
    known.pop("switch_links", None)
    return card._replace(**known)


def with_new_readings(card: CardHealth, readings: dict[str, Any] | None) -> CardHealth:
    """Updates `card` with a second set of readings.

    The process count keeps its first value, because the caller has used the card since then. Link
    counts that were unknown the first time, as under MIG, stay unknown.
    """
    ignored = ["processes"]
    if card.active_links is None:
        ignored += ["active_links", "linked_peers"]
    return with_readings(card, readings and readings | dict.fromkeys(ignored))
