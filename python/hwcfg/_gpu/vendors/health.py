"""What the vendors' readers of health have in common."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hwcfg._gpu.card_health import CardHealth

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import Entry


def cards_under(
    entries: "list[Entry]", visible: "list[Entry]"
) -> "Iterator[tuple[Entry, CardHealth]]":
    """The whole card under each visible GPU, then the hidden cards, with what the list says."""
    whole = [entry for entry in entries if not entry["fault"] and not entry["mig"]]
    shown = []
    for index, gpu in enumerate(visible):
        # An AMD card's partitions share its address, and only the first has the card's files.
        same = (card for card in whole if _is_on(gpu, card))
        if card := next(same, None):
            shown.append(card)
            sizes = gpu["total_bytes"], gpu["free_bytes"]
            unknown = gpu["unified_memory"] or None in sizes
            used = None if unknown else max(sizes[0] - sizes[1], 0)
            yield card, _identified(card)._replace(index=index, used_bytes=used)
    for card in whole:
        if not any(_is_on(card, other) for other in shown):
            shown.append(card)
            yield card, _identified(card)


def _is_on(gpu: "Entry", card: "Entry") -> bool:
    key = "pci_bus_id" if gpu["pci_bus_id"] else "number"
    return gpu[key] is not None and gpu[key] == card[key]


def _identified(card: "Entry") -> CardHealth:
    name = card["name"] or card["arch"]
    return CardHealth(number=card["number"], name=name, pci_bus_id=card["pci_bus_id"])


def with_facts(card: CardHealth, facts: dict[str, Any] | None) -> CardHealth:
    """`facts` is an answer of the C code, which is None where the driver gave none."""
    if facts is None:
        return card._replace(unresponsive=True)
    known = {name: value for name, value in facts.items() if value is not None}
    known.pop("switch_links", None)
    return card._replace(**known)


def refreshed(card: CardHealth, facts: dict[str, Any] | None) -> CardHealth:
    """Who occupies the card stays as it was, because the caller has used it in between."""
    links = ("active_links", "linked_peers") if card.active_links is None else ()
    return with_facts(card, facts and facts | dict.fromkeys(("processes", *links)))
