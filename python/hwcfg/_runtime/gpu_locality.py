"""Works out which NUMA node each local rank belongs on, from the location of its GPU."""

import os

from hwcfg import _core
from hwcfg._core import Record
from hwcfg._gpu.records import Gpu
from hwcfg._machine import share
from hwcfg._machine.rank import Rank, env_count
from hwcfg._runtime.launch import assigned_gpu, gpu_for


class NumaClaims(Record):
    """Into how many sets of cores each NUMA node is split, and which set is this rank's.

    Ranks that see different GPUs still agree on the number of sets in a node that they share.

    Attributes:
        gpu: This rank's GPU.
        nodes: The NUMA node of each set; None if it is unknown.
        own: The index of this rank's set in `nodes`.
        reserves_for_unseen_gpus: Whether sets are reserved for ranks whose GPUs are hidden here.
    """

    gpu: Gpu
    nodes: tuple[int | None, ...]
    own: int
    reserves_for_unseen_gpus: bool = False


def numa_claims(
    rank: Rank,
    ranks: int,
    usable: tuple[Gpu, ...],
    listed: tuple[tuple[str | None, int | None], ...],
    root: object,
) -> NumaClaims:
    """`listed` has the PCI address and NUMA node of every GPU of the driver, even hidden ones."""
    own = (rank.local_rank or 0) % ranks
    assigned = assigned_gpu(usable)
    gpu = assigned or gpu_for(rank, usable)
    if ranks == 1:
        return NumaClaims(gpu=gpu, nodes=(gpu.numa_node,), own=0)
    if not (assigned or len(usable) == 1 or _slurm_gives_each_task_gpus(rank)):
        peers = (gpu_for(rank._replace(local_rank=n), usable) for n in range(ranks))
        return NumaClaims(gpu=gpu, nodes=tuple(peer.numa_node for peer in peers), own=own)

    # Each rank may have its own CUDA_VISIBLE_DEVICES, but the PCI bus still shows every card.
    on_bus = tuple(_core.pci_same_kind(root, gpu.pci_bus_id))
    bus_nodes = (place["numa_node"] for place in _core.pci_places(root, on_bus, False))
    cards = dict(zip(on_bus, bus_nodes, strict=True))
    cards |= {address: node for address, node in listed if address}
    near = sorted(address for address, node in cards.items() if node == gpu.numa_node)
    # Several ranks can have MIG slices or partitions of one card.
    is_whole_card = len(listed) <= len(cards) and not gpu.mig and gpu.pci_bus_id in near
    if is_whole_card and len(near) < ranks and _has_a_card_each(rank, ranks, len(cards)):
        own = near.index(str(gpu.pci_bus_id))
        return NumaClaims(gpu=gpu, nodes=(gpu.numa_node,) * len(near), own=own)
    # The groups of cores are indexed by local rank, so no two ranks share cores, whichever NUMA
    # nodes the other ranks' GPUs are on.
    reserves_for_unseen_gpus = len(near) < len(cards)
    return NumaClaims(
        gpu=gpu,
        nodes=(gpu.numa_node,) * ranks,
        own=own,
        reserves_for_unseen_gpus=reserves_for_unseen_gpus,
    )


def _slurm_gives_each_task_gpus(rank: Rank) -> bool:
    return bool(os.environ.get("SLURM_GPUS_PER_TASK")) and share.scheduler_of(rank) == "slurm"


def _has_a_card_each(rank: Rank, ranks: int, cards: int) -> bool:
    """Whether every rank has its own card. Seeing only one GPU does not prove that."""
    scheduler = share.scheduler_of(rank)
    if scheduler is None or ranks > cards:
        return False
    if _slurm_gives_each_task_gpus(rank):
        return True
    granted = env_count("SLURM_GPUS_ON_NODE")
    return granted >= ranks if granted else ranks == cards
