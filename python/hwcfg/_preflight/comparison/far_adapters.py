"""Finds the cards whose nearest RDMA adapter is farther away than on like nodes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from hwcfg._base.lookup import value_at
from hwcfg._gpu.topology import DISTANCES

Report = dict[str, Any]


class FarAdapter(NamedTuple):
    """One card of one node, and nvidia-smi's classes for its distance and the usual one."""

    node: str
    address: str
    distance: str
    usual: str


def _entries(report: Report, *path: str) -> list[Any]:
    entries = value_at(report, *path)
    return entries if isinstance(entries, list) else []


def _cards(report: Report) -> Iterator[tuple[Hashable, str, str]]:
    """Each card's slot, address and distance, where the report knows them.

    A slot is the Nth card on the bus of one kind of machine. Bus addresses vary between like nodes,
    and a mask changes the GPUs' numbers.
    """
    machine = value_at(report, "platform", "cpu_model"), value_at(report, "topology", "cards")
    places = _entries(report, "topology", "gpus")
    for gpu, place in zip(_entries(report, "gpus"), places, strict=False):
        card, distance = value_at(place, "card"), value_at(place, "adapter_distance")
        if card is not None and distance in DISTANCES:
            slot = repr((*machine, value_at(gpu, "name"), card))
            yield slot, str(value_at(place, "pci_bus_id")), distance


def far_adapters(nodes: Mapping[str, Iterable[Report]]) -> Iterator[FarAdapter]:
    """Takes each node's reports by its name; under masks, each rank's shows other cards."""
    seen = {
        (name, slot): (address, distance)
        for name, reports in nodes.items()
        for report in reports
        for slot, address, distance in _cards(report)
    }
    votes: dict[Hashable, Counter[str]] = {}
    for (_, slot), (_, distance) in seen.items():
        votes.setdefault(slot, Counter())[distance] += 1
    for (name, slot), (address, distance) in seen.items():
        usual = max(DISTANCES, key=votes[slot].__getitem__)  # in a tie, the nearer
        if DISTANCES.index(distance) > DISTANCES.index(usual):
            yield FarAdapter(name, address, distance, usual)
