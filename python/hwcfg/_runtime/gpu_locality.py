"""Which NUMA node each local rank belongs on, by its GPU."""

import os

from hwcfg import _core
from hwcfg._core import Record
from hwcfg._gpu.records import Gpu
from hwcfg._machine import share
from hwcfg._machine.rank import Rank, count_variable
from hwcfg._runtime.launch import assigned_gpu, gpu_for


class Claims(Record):
    """Who divides the NUMA nodes. Ranks that see different GPUs still agree on each node's count.

    Attributes:
        gpu: This rank's GPU.
        nodes: A NUMA node for each set of cores that is to be made; None where it is unknown.
        own: Which of those sets is this rank's.
        cautious: Whether sets are kept for ranks whose GPUs this one cannot see.
    """

    gpu: Gpu
    nodes: tuple[int | None, ...]
    own: int
    cautious: bool = False


def claims(
    rank: Rank,
    ranks: int,
    usable: tuple[Gpu, ...],
    listed: tuple[tuple[str | None, int | None], ...],
    root: object,
) -> Claims:
    """`listed` has the address and node of all that the driver lists, hidden GPUs too."""
    own = (rank.local_rank or 0) % ranks
    assigned = assigned_gpu(usable)
    gpu = assigned or gpu_for(rank, usable)
    if ranks == 1:
        return Claims(gpu=gpu, nodes=(gpu.numa_node,), own=0)
    if not (assigned or len(usable) == 1 or _slurm_gives_each_task_gpus(rank)):
        peers = (gpu_for(rank._replace(local_rank=n), usable) for n in range(ranks))
        return Claims(gpu=gpu, nodes=tuple(peer.numa_node for peer in peers), own=own)

    # Each rank may have a mask of its own. The PCI bus still shows every card.
    on_bus = tuple(_core.pci_same_kind(root, gpu.pci_bus_id))
    bus_nodes = (place["numa_node"] for place in _core.pci_places(root, on_bus, False))
    cards = dict(zip(on_bus, bus_nodes, strict=True))
    cards |= {address: node for address, node in listed if address}
    near = sorted(address for address, node in cards.items() if node == gpu.numa_node)
    # Several ranks can have MIG slices or partitions of one card.
    whole = len(listed) <= len(cards) and not gpu.mig and gpu.pci_bus_id in near
    if whole and len(near) < ranks and _has_a_card_each(rank, ranks, len(cards)):
        own = near.index(str(gpu.pci_bus_id))
        return Claims(gpu=gpu, nodes=(gpu.numa_node,) * len(near), own=own)
    # Sets that are numbered by rank cannot collide, wherever the other ranks' GPUs are.
    cautious = len(near) < len(cards)
    return Claims(gpu=gpu, nodes=(gpu.numa_node,) * ranks, own=own, cautious=cautious)


def _slurm_gives_each_task_gpus(rank: Rank) -> bool:
    return bool(os.environ.get("SLURM_GPUS_PER_TASK")) and share.scheduler_of(rank) == "slurm"


def _has_a_card_each(rank: Rank, ranks: int, cards: int) -> bool:
    """Whether no two ranks share a card, which a one-GPU mask alone does not show."""
    scheduler = share.scheduler_of(rank)
    if scheduler is None or ranks > cards:
        return False
    if _slurm_gives_each_task_gpus(rank):
        return True
    granted = count_variable("SLURM_GPUS_ON_NODE")
    return granted >= ranks if granted else ranks == cards
