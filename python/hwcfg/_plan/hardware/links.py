"""Finds the slowest link that a job's ranks exchange weights and gradients over."""

import functools
from typing import Literal, NamedTuple

from hwcfg._gpu.cards import Card
from hwcfg._gpu.survey import vendor_named
from hwcfg._plan.hardware.machine import Machine


class Link(NamedTuple):
    """`bandwidth` is the most bytes a second that a rank can send, if that is known."""

    kind: Literal["none", "nvlink", "nvlink rack", "pcie", "network", "other"]
    bandwidth: float | None = None


def slowest_link(machine: Machine, card: Card) -> Link:
    ranks = machine.world_size
    if ranks == 1:
        return Link("none")
    node_gpus = card.node_gpus if card.nvlink_bandwidth else machine.node_gpus or card.node_gpus
    spans_nodes = ranks > min(machine.local_ranks, node_gpus)
    in_one_rack = card.node_gpus < card.nvlink_gpus and ranks <= card.nvlink_gpus
    if spans_nodes and not in_one_rack:
        return Link("network")
    if machine.cards[0].vendor != "nvidia":
        return Link("other")
    are_linked = _are_linked(machine)
    if card.nvlink_bandwidth and are_linked is not False:
        return Link("nvlink rack" if spans_nodes else "nvlink", card.nvlink_bandwidth)
    # The speed of a bridge between two PCIe cards is not in the table.
    return Link("other") if are_linked else Link("pcie", card.pcie_bandwidth)


def _are_linked(machine: Machine) -> bool | None:
    """Whether NVLink is up on each of the cards in use, or None if they cannot be asked."""
    if any(gpu.mig for gpu in machine.cards):
        return False
    addresses = frozenset(gpu.pci_bus_id for gpu in machine.cards)
    if len(addresses) < 2 or None in addresses:
        return None
    root = machine.gpus.root
    peers = _live_peers() if root is None else vendor_named("nvidia").peers(root)
    if peers is None:
        return None
    return addresses == {first for first, second, _ in peers if {first, second} <= addresses}


@functools.cache
def _live_peers() -> list[tuple[str, str, int | None]] | None:
    """This asks the driver about every link of every card, so a process does it only once."""
    return vendor_named("nvidia").peers(None)
