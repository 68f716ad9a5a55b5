"""The health of AMD's cards, from the amdgpu driver's files."""

from typing import TYPE_CHECKING

from hwcfg import _core
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.vendors.health import cards_under, refreshed, with_facts

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import Entry


def read(entries: "list[Entry]", visible: "list[Entry]", root: object) -> list[CardHealth]:
    cards = []
    for entry, card in cards_under(entries, visible):
        facts = {} if entry["number"] is None else _core.amd_health(root, entry["number"])
        # Only a card that is part of an xGMI hive counts its links.
        cards.append(with_facts(card, facts)._replace(links_built_in=True))
        if facts is None:
            break
    return cards


def read_again(cards: list[CardHealth]) -> list[CardHealth]:
    return [
        refreshed(card, {} if card.number is None else _core.amd_health(None, card.number))
        for card in cards
    ]
