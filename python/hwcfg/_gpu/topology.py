"""How the GPUs and the RDMA adapters are connected: the report's `topology` section."""

from hwcfg import _core
from hwcfg._base.units import cpu_list
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import vendor_named
from hwcfg._machine import pci

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    TopologyJson = dict[str, Any]

# The distance labels of `nvidia-smi topo -m`, nearest first.
DISTANCES = ("PIX", "PXB", "PHB", "NODE", "SYS")


def section(gpus: tuple[Gpu, ...], root: object = None) -> "TopologyJson":
    """The topology of `gpus`, on this machine or in the resolved sysroot `root`.

    On this machine a survey must have listed `gpus` first, because that initialises NVML.
    """
    adapters = pci.adapters(root)
    locations = _core.cpu_layout(root)[2] if gpus or adapters else []
    cpus_by_node: dict[int | None, list[int]] = {}
    for cpu, node, *_ in locations:
        cpus_by_node.setdefault(node, []).append(cpu)
    single_node = len(cpus_by_node) == 1
    addresses = (*(gpu.pci_bus_id for gpu in gpus), *(address for _, address in adapters))
    places = _core.pci_places(root, addresses, single_node)
    cards = _card_addresses(gpus, root)
    links = _link_labels(gpus, root)

    def describe(gpu: Gpu, place: "TopologyJson") -> "TopologyJson":
        node = next(iter(cpus_by_node)) if single_node else gpu.numa_node
        peers = [
            other.index for other in gpus if (gpu.pci_bus_id, other.pci_bus_id) in (links or ())
        ]
        return {
            "index": gpu.index,
            "card": cards.index(gpu.pci_bus_id) if gpu.pci_bus_id in cards else None,
            "pci_bus_id": gpu.pci_bus_id,
            "numa_node": gpu.numa_node,
            "bridges": place["bridges"],
            "cpu_list": cpu_list(cpus_by_node.get(node, [])) or None,
            "peers": None if links is None else peers,
            **_nearest_adapters([name for name, _ in adapters], place["distances"][len(gpus) :]),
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


def _card_addresses(gpus: tuple[Gpu, ...], root: object) -> list[str]:
    """The PCI addresses of all the machine's cards, including hidden ones, in bus order."""
    visible = {gpu.pci_bus_id for gpu in gpus if gpu.pci_bus_id}
    on_bus = _core.pci_same_kind(root, min(visible)) if visible else ()
    return sorted(visible.union(on_bus), key=lambda address: address.zfill(16))


def _link_labels(
    gpus: tuple[Gpu, ...], root: object
) -> dict[tuple[str | None, str | None], str] | None:
    """Maps each pair of PCI addresses joined by NVLink or xGMI to a label such as "NV12".

    Returns None if the links are unknown.
    """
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


def _nearest_adapters(names: list[str], distances: list[str | None]) -> "TopologyJson":
    """The RDMA adapters that are closest to a GPU, given each adapter's distance from it."""
    shortest = next((distance for distance in DISTANCES if distance in distances), None)
    # An adapter whose distance is unknown may be nearer.
    if None in distances and shortest != DISTANCES[0]:
        shortest = None
    nearest = [
        name for name, distance in zip(names, distances, strict=True) if distance == shortest
    ]
    return {"nearest_adapters": nearest if shortest else [], "adapter_distance": shortest}
