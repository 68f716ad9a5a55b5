"""Finds the slowest link that a job's ranks exchange weights and gradients over."""

import functools
from typing import Literal, NamedTuple

from hwcfg._gpu.cards import Card
from hwcfg._gpu.survey import vendor_named
from hwcfg._plan.hardware.machine import Machine


class Link(NamedTuple):
    """`bandwidth` is the most bytes a second that a rank can send, if that is known."""

    kind: Literal["none", "nvlink", "pcie", "network", "other"]
    bandwidth: float | None = None
    assumption: str | None = None


def slowest_link(machine: Machine, card: Card) -> Link:
    ranks = machine.world_size
    if ranks == 1:
        return Link("none")
    # Unless a node's size is known, the ranks are spread over nodes of the card's usual size.
    spans_nodes = ranks > min(machine.local_ranks, machine.node_gpus or card.node_gpus)
    in_one_rack = card.node_gpus < card.nvlink_gpus and ranks <= card.nvlink_gpus
    if spans_nodes and not in_one_rack:
        return Link("network")
    if machine.cards[0].vendor != "nvidia":
        return Link("other")

    state = _nvlink_state(machine, card)
    if state == "down":
        return Link("pcie", card.pcie_bandwidth)
    if not card.nvlink_bandwidth:
        # The speed of a bridge between two PCIe cards is not in the table.
        if state == "up" or card.name.endswith(" NVL"):
            return Link("other")
        return Link("pcie", card.pcie_bandwidth, "no NVLink bridge joins the GPUs")
    if state in ("partial", "hidden") or (state == "unknown" and ranks > card.nvlink_gpus):
        return Link("other")
    rack = "all the nodes are in one rack, whose GPUs NVLink joins"
    healthy = "all of the GPUs' NVLink links are up, which hwcfg check verifies"
    assumption = rack if spans_nodes else None if machine.described else healthy
    return Link("nvlink", card.nvlink_bandwidth, assumption)


def _nvlink_state(
    machine: Machine, card: Card
) -> Literal["up", "partial", "down", "hidden", "unknown"]:
    """Whether NVLink joins each of the cards in use to another, and with all of its links.

    It is "hidden" if this rank sees one card, which has no link to any card that the driver shows.
    Either its links are down, or a container hides the other cards, which can also stop NCCL from
    using them.
    """
    if any(gpu.mig for gpu in machine.cards):
        return "down"
    addresses = frozenset(gpu.pci_bus_id for gpu in machine.cards)
    if None in addresses or (len(addresses) == 1 and machine.described):
        return "unknown"
    root = machine.gpus.root
    peers = _live_peers() if root is None else vendor_named("nvidia").peers(root)
    if peers is None:
        return "unknown"
    sees_one = len(addresses) == 1
    links_by_card: dict[str, list[int]] = {}
    for first, second, links in peers:
        if first in addresses and (sees_one or second in addresses):
            links_by_card.setdefault(first, []).append(links or card.board.nvlink_links)
    if links_by_card.keys() != addresses:
        return "hidden" if sees_one else "down"
    # Through a switch, all of a card's links reach each peer. Otherwise its peers share them.
    full = card.board.nvlink_links
    is_whole = all(max(links) >= full or sum(links) == full for links in links_by_card.values())
    return "up" if is_whole else "partial"


@functools.cache
def _live_peers() -> list[tuple[str, str, int | None]] | None:
    """This asks the driver about every link of every card, so a process does it only once."""
    return vendor_named("nvidia").peers(None)
