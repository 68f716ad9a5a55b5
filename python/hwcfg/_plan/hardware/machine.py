"""What one rank may count on. It goes by totals and not by what is free, so that ranks agree."""

import itertools
from typing import Literal, NamedTuple

from hwcfg import _core
from hwcfg._base.keyword_error import KeywordError
from hwcfg._cost.headroom import (
    FIXED_HEADROOM,
    GPU_HEADROOM_PERCENT,
    HOST_HEADROOM_PERCENT,
    RAM_HEADROOM_PERCENT,
    budget_of,
)
from hwcfg._gpu.records import Gpu
from hwcfg._machine.host import MemoryLimits
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.share import cpu_share
from hwcfg._model.settings import Device
from hwcfg._plan.hardware.node import Gpus, Hardware, Source, alike, find_gpus
from hwcfg._runtime.launch import gpu_for

# Of a node that is described and not detected.
ASSUMED_NODE_GPUS = 8
ASSUMED_CPUS_PER_GPU = 8

_NO_LAUNCHER = Rank(launcher=None, rank=0, local_rank=0, world_size=1, local_world_size=1)

WorldSource = Literal["given", "launcher", "gpu_count", "capture", "alone"]


class Machine(NamedTuple):
    device: Device
    source: Source
    cards: tuple[Gpu, ...]  # those that this node's ranks use
    own_card: Gpu | None  # this rank's, if it was detected
    spare_cards: tuple[Gpu, ...]  # detected, and used by no rank
    visible_gpus: int  # 0 where they are described
    node_gpus: int | None  # how many like those in use a node has, if that is known
    rank: Rank  # as its launcher states it
    world_size: int
    world_source: WorldSource
    local_ranks: int
    cpus: int  # this rank's share
    cpus_assumed: bool
    capacity_bytes: int  # this rank's
    limits_known: bool  # whether the cards' limit_bytes could be read
    captured_problems: tuple[str, ...]
    in_ram: bool
    described: bool  # its memory is not this machine's, but was given or captured
    ram: MemoryLimits  # with nothing in it for a described node whose RAM was not given

    @property
    def bf16(self) -> bool:
        return self.device != "cpu" and all(card.bf16 for card in self.cards)

    @property
    def headroom_percent(self) -> int:
        return RAM_HEADROOM_PERCENT if self.in_ram else GPU_HEADROOM_PERCENT

    @property
    def budget_bytes(self) -> int:
        return budget_of(self.capacity_bytes, self.headroom_percent)

    @property
    def host_budget_bytes(self) -> int | None:
        """The RAM that a node's ranks may take while they load the model or save it."""
        shared = self.ram.shared_bytes
        return shared and shared * (100 - HOST_HEADROOM_PERCENT) // 100

    def capacity_for(self, tensor_bytes: int) -> int:
        """The least capacity whose budget holds so much."""
        return -(-(tensor_bytes + FIXED_HEADROOM) * 100 // (100 - self.headroom_percent))

    def with_world(self, world_size: int) -> "Machine":
        """So many GPUs like these, in nodes like this one."""
        local_ranks = min(world_size, self.node_gpus or ASSUMED_NODE_GPUS)
        return self._replace(world_size=world_size, local_ranks=local_ranks)


def describe_machine(hardware: Hardware, *, heed_launcher: bool = True) -> Machine:
    gpus = find_gpus(hardware)
    live = heed_launcher and hardware.root is None
    rank = this_rank(gpus.visible or hardware.gpu_count or None) if live else _NO_LAUNCHER
    world_size, world_source = _world(hardware, rank, gpus)
    if gpus.device == "mps" and world_size > 1 and not hardware.device:
        gpus = Gpus("cpu", "mps-ranks")
    local_ranks = _local_ranks(hardware, rank, gpus, world_size)

    own_card = gpu_for(rank, gpus.usable) if gpus.source == "detected" else None
    cards = gpus.usable[:local_ranks]
    if own_card and own_card not in cards:
        cards += (own_card,)
    # GPUs that are not in this machine are not beside its CPUs and RAM either.
    described = gpus.source in ("named", "sized") or (hardware.gpu_count or 0) > gpus.visible > 0
    elsewhere = described and hardware.root is None and rank.world_size == 1
    if hardware.ram_bytes or (elsewhere and not any(card.unified_memory for card in cards)):
        ram = MemoryLimits(shared_bytes=hardware.ram_bytes)
    else:
        ram = MemoryLimits(**_core.memory_limits(hardware.root))

    in_ram = gpus.device != "cuda" or any(_shares_ram(card, hardware.root) for card in cards)
    if in_ram:
        capacity = _ram_capacity(ram, local_ranks, cards if gpus.device == "cuda" else ())
    else:
        # launch() deals surplus ranks out over the cards. A rank that sees one may have its own.
        crowded = rank.world_size != 1 and gpus.visible > 1 and world_size == rank.world_size
        capacity = _gpu_capacity(cards) // (-(-local_ranks // len(gpus.usable)) if crowded else 1)
    # This limit binds each process alone, so ranks that share a card do not divide it.
    capacity = min((capacity, *(card.limit_bytes for card in cards if card.limit_bytes)))

    return Machine(
        device=gpus.device,
        source=gpus.source,
        cards=cards,
        own_card=own_card,
        spare_cards=gpus.usable[local_ranks:] if own_card else (),
        visible_gpus=gpus.visible,
        node_gpus=hardware.gpu_count or _node_gpus(gpus, rank, local_ranks),
        rank=rank,
        world_size=world_size,
        world_source=world_source,
        local_ranks=local_ranks,
        cpus=_cpus(hardware, local_ranks, elsewhere=elsewhere),
        cpus_assumed=elsewhere and not hardware.cpu_count,
        capacity_bytes=capacity,
        limits_known=gpus.limits_known,
        captured_problems=gpus.problems,
        in_ram=in_ram,
        described=described or hardware.root is not None or bool(in_ram and hardware.ram_bytes),
        ram=ram,
    )


def _world(hardware: Hardware, rank: Rank, gpus: Gpus) -> tuple[int, WorldSource]:
    if hardware.world_size:
        return hardware.world_size, "given"
    if rank.world_size is None:
        raise KeywordError(
            "the launcher ({launcher}) does not say how many ranks it started, and the global "
            "batch depends on that; give {world_size}, or set WORLD_SIZE",
            launcher=rank.launcher,
        )
    # gpu_count describes one node, and a job may have many.
    if rank.world_size > 1:
        return rank.world_size, "launcher"
    if hardware.gpu_count:
        return hardware.gpu_count, "gpu_count"
    if gpus.source == "captured":
        return len(gpus.usable), "capture"
    return 1, "launcher" if rank.launcher else "alone"


def _local_ranks(hardware: Hardware, rank: Rank, gpus: Gpus, world_size: int) -> int:
    """Where nothing says, the most that there could be."""
    stated = rank.local_world_size if rank.world_size != 1 else None
    if stated and world_size == rank.world_size:
        return stated
    most = (len(gpus.usable) if gpus.visible else ASSUMED_NODE_GPUS) if gpus.device == "cuda" else 0
    return min(hardware.gpu_count or stated or most or world_size, world_size)


def _node_gpus(gpus: Gpus, rank: Rank, local_ranks: int) -> int | None:
    if not gpus.visible:
        return local_ranks if rank.world_size != 1 else None
    leading = itertools.takewhile(lambda gpu: alike(gpu, gpus.usable[0]), gpus.usable)
    return max(len([*leading]), local_ranks)


def _shares_ram(card: Gpu, root: object) -> bool:
    """An integrated GPU that has more than the host has it set aside by the firmware."""
    if not card.unified_memory:
        return False
    host_bytes = _core.memory(root).total_bytes
    return not (card.total_bytes and host_bytes) or card.total_bytes <= host_bytes


def _ram_capacity(ram: MemoryLimits, local_ranks: int, cards: tuple[Gpu, ...]) -> int:
    if not ram.shared_bytes:
        raise KeywordError("this machine's RAM cannot be read; give it as {ram_gib}")
    limits = (ram.own_bytes, *(card.total_bytes for card in cards))
    return min((ram.shared_bytes // local_ranks, *filter(None, limits)))


def _gpu_capacity(cards: tuple[Gpu, ...]) -> int:
    if smallest := min(card.total_bytes or 0 for card in cards):
        return smallest
    raise KeywordError("a GPU's memory cannot be read; give it as {gpu_memory_gib}")


def _cpus(hardware: Hardware, local_ranks: int, *, elsewhere: bool) -> int:
    if hardware.cpu_count:
        return max(hardware.cpu_count // local_ranks, 1)
    if hardware.root is not None:
        return max((_core.cpu(hardware.root, None).usable or 1) // local_ranks, 1)
    return ASSUMED_CPUS_PER_GPU if elsewhere else cpu_share(local_ranks)
