"""The RDMA adapters on the PCI bus, under names that may be published."""

import re

from hwcfg import _core

# The matrix of distances grows with the square of this.
_MOST_ADAPTERS = 256
# udev can name an adapter after its GUID (rocex...), and a network interface after its MAC address.
_IDENTIFIER = re.compile(r"(?<=x)([0-9a-f]{16}|[0-9a-f]{12})$")


def public_name(name: str) -> str:
    """An adapter's or interface's name, with a GUID or MAC address cut to its last three digits.

    Those tell a machine's adapters apart, and no machine from another.
    """
    return _IDENTIFIER.sub(lambda digits: f"-{digits[0][-3:]}", name)


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def adapters(root: object) -> list[tuple[str, str]]:
    """Each adapter's name and PCI address. A card's virtual functions are left out beside it."""
    found = _core.pci_adapters(root)
    addresses = {address for _, address, _ in found}
    cards = [(public_name(name), address) for name, address, card in found if card not in addresses]
    return sorted(cards, key=lambda card: (_in_natural_order(card[0]), card[1]))[:_MOST_ADAPTERS]
