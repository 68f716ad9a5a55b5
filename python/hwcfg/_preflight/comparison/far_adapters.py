"""Finds the GPUs whose nearest RDMA adapter is farther away than on nodes of the same type."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from hwcfg._base.stored import value_at
from hwcfg._gpu.topology import DISTANCES

Report = dict[str, Any]


class FarAdapter(NamedTuple):
    """One GPU of one node. The distances are the labels of `nvidia-smi topo -m`, such as "PIX"."""

    node: str
    address: str
    distance: str
    usual: str


def _list_at(report: Report, *path: str) -> list[Any]:
    value = value_at(report, *path)
    return value if isinstance(value, list) else []


def _adapter_distances(report: Report) -> Iterator[tuple[Hashable, str, str]]:
    """Yields each GPU's slot, PCI address and distance to an adapter, where the report has them.

    A slot is the Nth card on the bus of one type of machine. It is used to match GPUs across nodes,
    because PCI addresses vary between identical nodes, and CUDA_VISIBLE_DEVICES renumbers the GPUs.
    """
    machine = value_at(report, "platform", "cpu_model"), value_at(report, "topology", "cards")
    places = _list_at(report, "topology", "gpus")
    for gpu, place in zip(_list_at(report, "gpus"), places, strict=False):
        card, distance = value_at(place, "card"), value_at(place, "adapter_distance")
        if card is not None and distance in DISTANCES:
            slot = repr((*machine, value_at(gpu, "name"), card))
            yield slot, str(value_at(place, "pci_bus_id")), distance


def far_adapters(nodes: Mapping[str, Iterable[Report]]) -> Iterator[FarAdapter]:
    """`nodes` maps a node's name to its ranks' reports, each of which may list different GPUs."""
    seen = {
        (name, slot): (address, distance)
        for name, reports in nodes.items()
        for report in reports
        for slot, address, distance in _adapter_distances(report)
    }
    votes: dict[Hashable, Counter[str]] = {}
    for (_, slot), (_, distance) in seen.items():
        votes.setdefault(slot, Counter())[distance] += 1
    for (name, slot), (address, distance) in seen.items():
        usual = max(DISTANCES, key=votes[slot].__getitem__)  # A tie goes to the nearer distance.
        if DISTANCES.index(distance) > DISTANCES.index(usual):
            yield FarAdapter(name, address, distance, usual)
