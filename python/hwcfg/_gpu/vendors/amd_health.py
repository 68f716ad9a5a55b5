"""Reads the health of AMD's cards from the amdgpu driver's files in sysfs."""

from typing import TYPE_CHECKING

from hwcfg import _core
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.vendors.health import physical_cards, with_new_readings, with_readings

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import GpuEntry


def read(entries: "list[GpuEntry]", visible: "list[GpuEntry]", root: object) -> list[CardHealth]:
    cards = []
    for entry, card in physical_cards(entries, visible):
        readings = {} if entry["number"] is None else _core.amd_health(root, entry["number"])
        # Only a card in an xGMI hive reports a link count, and a hive is wired into the baseboard.
        cards.append(with_readings(card, readings)._replace(links_built_in=True))
        if readings is None:  # the driver hangs, so the other cards would time out too
            break
    return cards


def read_again(cards: list[CardHealth]) -> list[CardHealth]:
    return [
        with_new_readings(card, {} if card.number is None else _core.amd_health(None, card.number))
        for card in cards
    ]
