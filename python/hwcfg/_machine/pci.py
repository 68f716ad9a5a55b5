"""Lists the RDMA adapters on the PCI bus, with names that are safe to publish."""

import re

from hwcfg import _core

# The topology's distance matrix grows with the square of this number.
_MAX_ADAPTERS = 256
# udev can name an adapter after its GUID (rocex...), and a network interface after its MAC address.
_IDENTIFIER = re.compile(r"(?<=x)([0-9a-f]{16}|[0-9a-f]{12})$")


def public_name(name: str) -> str:
    """Shortens a GUID or MAC address in an adapter's or interface's name to its last three digits.

    Three digits distinguish the adapters of one machine, but do not identify the machine.
    """
    return _IDENTIFIER.sub(lambda digits: f"-{digits[0][-3:]}", name)


def _natural_sort_key(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def adapters(root: object) -> list[tuple[str, str]]:
    """Returns each adapter's name and PCI address, without the listed cards' virtual functions."""
    found = _core.pci_adapters(root)
    addresses = {address for _, address, _ in found}
    cards = [(public_name(name), address) for name, address, card in found if card not in addresses]
    return sorted(cards, key=lambda card: (_natural_sort_key(card[0]), card[1]))[:_MAX_ADAPTERS]
