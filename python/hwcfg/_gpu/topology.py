"""How the GPUs and the RDMA adapters are connected: the report's `topology` section."""

from hwcfg import _core
from hwcfg._base.units import cpu_list
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import vendor_named
from hwcfg._machine import pci

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Entry = dict[str, Any]

# The classes of `nvidia-smi topo -m`, nearest first.
DISTANCES = ("PIX", "PXB", "PHB", "NODE", "SYS")


def section(gpus: tuple[Gpu, ...], root: object = None) -> "Entry":
    """For this machine, after a survey has listed `gpus`, or for a resolved sysroot."""
    adapters = pci.adapters(root)
    locations = _core.cpu_layout(root)[2] if gpus or adapters else []
    nodes: dict[int | None, list[int]] = {}
    for cpu, node, *_ in locations:
        nodes.setdefault(node, []).append(cpu)
    addresses = (*(gpu.pci_bus_id for gpu in gpus), *(address for _, address in adapters))
    places = _core.pci_places(root, addresses, len(nodes) == 1)
    cards = _cards(gpus, root)
    links = _links(gpus, root)

    def describe(gpu: Gpu, place: "Entry") -> "Entry":
        near = next(iter(nodes.values())) if len(nodes) == 1 else nodes.get(gpu.numa_node, [])
        peers = [
            other.index for other in gpus if (gpu.pci_bus_id, other.pci_bus_id) in (links or ())
        ]
        return {
            "index": gpu.index,
            "card": cards.index(gpu.pci_bus_id) if gpu.pci_bus_id in cards else None,
            "pci_bus_id": gpu.pci_bus_id,
            "numa_node": gpu.numa_node,
            "bridges": place["bridges"],
            "cpu_list": cpu_list(near) or None,
            "peers": None if links is None else peers,
            **_nearest([name for name, _ in adapters], place["distances"][len(gpus) :]),
        }

    matrix = [place["distances"] for place in places]
    for row, gpu in enumerate(gpus):
        for column, other in enumerate(gpus):
            if link := (links or {}).get((gpu.pci_bus_id, other.pci_bus_id)):
                matrix[row][column] = link
        matrix[row][row] = "X"
    return {
        "cards": len(cards),
        "gpus": [describe(gpu, place) for gpu, place in zip(gpus, places, strict=False)],
        "adapters": [
            {"name": name, "pci_bus_id": address, **{k: place[k] for k in ("numa_node", "bridges")}}
            for (name, address), place in zip(adapters, places[len(gpus) :], strict=True)
        ],
        "matrix": matrix,
    }


def _cards(gpus: tuple[Gpu, ...], root: object) -> list[str]:
    """The addresses of the machine's cards, hidden ones too, in the order of the bus."""
    visible = {gpu.pci_bus_id for gpu in gpus if gpu.pci_bus_id}
    on_bus = _core.pci_same_kind(root, min(visible)) if visible else ()
    return sorted(visible.union(on_bus), key=lambda address: address.zfill(16))


def _links(gpus: tuple[Gpu, ...], root: object) -> dict[tuple[str | None, str | None], str] | None:
    """The matrix's label for each pair of addresses with NVLink or xGMI; None if unknown."""
    if not gpus:
        return None
    vendor = vendor_named(gpus[0].vendor)
    peers = vendor.peers(root)
    if peers is None:
        return None
    # A MIG slice cannot use its card's links.
    sliced = {gpu.pci_bus_id for gpu in gpus if gpu.mig}
    return {
        (a, b): f"{vendor.link_name}{count or ''}" for a, b, count in peers if not {a, b} & sliced
    }


def _nearest(names: list[str], distances: list[str | None]) -> "Entry":
    least = next((distance for distance in DISTANCES if distance in distances), None)
    # An adapter whose distance is unknown may be nearer.
    if None in distances and least != DISTANCES[0]:
        least = None
    nearest = [name for name, distance in zip(names, distances, strict=True) if distance == least]
    return {"nearest_adapters": nearest if least else [], "adapter_distance": least}
