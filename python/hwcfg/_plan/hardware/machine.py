"""The memory and the CPUs that one rank can count on.

These are totals and not what is free right now, so that all of a job's ranks reach the same plan.
"""

import itertools
from typing import NamedTuple

from hwcfg import _core
from hwcfg._base.keyword_error import KeywordError
from hwcfg._base.units import counted, format_gib
from hwcfg._cost.headroom import (
    GPU_HEADROOM_PERCENT,
    HOST_HEADROOM_PERCENT,
    RAM_HEADROOM_PERCENT,
    budget_of,
    capacity_for,
)
from hwcfg._cost.library_versions import CPU_SDPA_TAKES_GROUPED_KEYS, InstalledVersions
from hwcfg._gpu.cards import card_of
from hwcfg._gpu.records import Gpu
from hwcfg._machine.host import MemoryLimits
from hwcfg._machine.launcher import this_rank
from hwcfg._machine.rank import ALONE, Rank
from hwcfg._machine.share import cpu_share
from hwcfg._model.kernel_rules import Device
from hwcfg._plan.choice import AS_GIVEN, Choice, as_given
from hwcfg._plan.hardware.available_gpus import (
    AvailableGpus,
    are_interchangeable,
    find_gpus,
    without_gpus,
)
from hwcfg._plan.hardware.keywords import GivenHardware
from hwcfg._runtime.launch import gpu_for

_GUESSED_TOTAL = "a low guess from its advertised size, since its real total is not known"
# These are assumed for a node that is described and not detected.
ASSUMED_NODE_GPUS = 8
ASSUMED_CPUS_PER_GPU = 8


class Machine(NamedTuple):
    """A node as one of its ranks sees it.

    Attributes:
        gpus: The device, and all the GPUs that are available.
        cards: The GPUs that this node's ranks use.
        own_card: This rank's GPU, if it was detected.
        spare_cards: The detected GPUs that no rank uses.
        node_gpus: How many GPUs of the model in use a node has, if that is known.
        rank: This process, as its launcher describes it.
        world_size: The ranks on all nodes.
        local_ranks: The ranks on this node.
        ranks_per_card: The most ranks that share one GPU.
        cpus: The number of CPUs for this rank, with the reason.
        capacity_bytes: The memory for this rank.
        in_ram: Whether that memory is the host's RAM.
        described: Whether that memory was given or captured, and is not this machine's.
        ram: The host's RAM. Nothing in it is set for a described node whose RAM was not given.
        versions: The installed releases of the libraries that will run the plan.
        choices: The device and the world size, with their reasons.
    """

    gpus: AvailableGpus
    cards: tuple[Gpu, ...]
    own_card: Gpu | None
    spare_cards: tuple[Gpu, ...]
    node_gpus: int | None
    rank: Rank
    world_size: int
    local_ranks: int
    ranks_per_card: int
    cpus: Choice
    capacity_bytes: int
    in_ram: bool
    described: bool
    ram: MemoryLimits
    versions: InstalledVersions
    choices: dict[str, Choice]

    @property
    def device(self) -> Device:
        return self.gpus.device

    @property
    def bf16(self) -> bool:
        return self.device != "cpu" and all(card.bf16 for card in self.cards)

    @property
    def old_cpu_sdpa(self) -> bool:
        return self.device == "cpu" and self.versions["torch"] < CPU_SDPA_TAKES_GROUPED_KEYS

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
        return capacity_for(tensor_bytes, self.headroom_percent)

    def with_world_size(self, world_size: int) -> "Machine":
        """Returns a cluster with this many of the same GPUs, in nodes of the same size."""
        local_ranks = min(world_size, self.node_gpus or ASSUMED_NODE_GPUS)
        return self._replace(world_size=world_size, local_ranks=local_ranks)


def describe_machine(hardware: GivenHardware, *, use_launcher: bool = True) -> Machine:
    gpus = find_gpus(hardware)
    is_live = use_launcher and hardware.root is None
    rank = this_rank(gpus.visible or hardware.gpu_count or None) if is_live else ALONE
    world = _choose_world_size(hardware, rank, gpus)
    world_size: int = world.value
    if gpus.device == "mps" and world_size > 1 and not hardware.device:
        gpus = without_gpus("torch.distributed has no backend for mps")
    local_ranks = _local_ranks(hardware, rank, gpus, world_size)

    own_card = gpu_for(rank, gpus.usable) if gpus.source == "detected" else None
    cards = gpus.usable[:local_ranks]
    if own_card and own_card not in cards:
        cards += (own_card,)
    spare_cards = gpus.usable[local_ranks:] if own_card else ()
    # If the GPUs are not in this machine, then neither are the CPUs and the RAM beside them.
    described = gpus.source in ("named", "sized") or (hardware.gpu_count or 0) > gpus.visible > 0
    is_other_machine = described and hardware.root is None and rank.world_size == 1
    if hardware.ram_bytes or (is_other_machine and not any(card.unified_memory for card in cards)):
        ram = MemoryLimits(shared_bytes=hardware.ram_bytes)
    else:
        ram = MemoryLimits(**_core.memory_limits(hardware.root))

    # launch() spreads surplus ranks over the cards, so they share them. A rank that sees only one
    # card may well have been given that card for itself.
    may_share = rank.world_size != 1 and world_size == rank.world_size and gpus.visible > 1
    ranks_per_card = -(-local_ranks // len(gpus.usable)) if may_share else 1
    in_ram = gpus.device != "cuda" or any(_shares_ram(card, hardware.root) for card in cards)
    if in_ram:
        capacity = _ram_capacity(ram, local_ranks, cards if gpus.device == "cuda" else ())
    else:
        capacity = _gpu_capacity(cards) // ranks_per_card
    # This limit applies to each process separately, so ranks that share a card do not divide it.
    capacity = min((capacity, *(card.limit_bytes for card in cards if card.limit_bytes)))

    device = Choice(gpus.device, gpus.reason or _describe_cards(gpus, cards, len(spare_cards)))
    return Machine(
        gpus=gpus,
        cards=cards,
        own_card=own_card,
        spare_cards=spare_cards,
        node_gpus=hardware.gpu_count or _node_gpus(gpus, rank, local_ranks),
        rank=rank,
        world_size=world_size,
        local_ranks=local_ranks,
        ranks_per_card=ranks_per_card,
        cpus=_cpus(hardware, local_ranks, is_other_machine=is_other_machine),
        capacity_bytes=capacity,
        in_ram=in_ram,
        described=described or hardware.root is not None or bool(in_ram and hardware.ram_bytes),
        ram=ram,
        versions=InstalledVersions(),
        choices={"device": device, "world_size": world},
    )


def _describe_cards(gpus: AvailableGpus, cards: tuple[Gpu, ...], spare_count: int) -> str:
    smallest = min(cards, key=lambda card: card.total_bytes or 0)
    name = smallest.name or smallest.arch or "GPU"
    if gpus.source in ("named", "sized"):
        known = card_of(smallest)
        source = _GUESSED_TOTAL if known and known.total_is_guessed else AS_GIVEN
        return f"{name} with {format_gib(smallest.total_bytes or 0)}, {source}"
    if not all(are_interchangeable(card, smallest) for card in cards):
        name += f" is the smallest of the {len(cards)} GPUs in use"
    if gpus.source == "captured":
        return f"{name}, in the capture"
    if gpus.visible > len(cards) + spare_count:
        return f"{name}; torch cannot drive every visible GPU, see hwcfg.gpu_problems()"
    return name


def _choose_world_size(hardware: GivenHardware, rank: Rank, gpus: AvailableGpus) -> Choice:
    if hardware.world_size:
        return as_given(hardware.world_size)
    if rank.world_size is None:
        raise KeywordError(
            "the launcher ({launcher}) does not say how many ranks it started, and the global "
            "batch depends on that; give {world_size}, or set WORLD_SIZE",
            launcher=rank.launcher,
        )
    # gpu_count describes only one node, so a launcher's several ranks come before it.
    if rank.world_size > 1:
        local_ranks = _local_ranks(hardware, rank, gpus, rank.world_size)
        verb = "has" if rank.local_world_size else "is assumed to have"
        reason = f"from {rank.launcher}; this node {verb} {local_ranks} of them"
        if rank.world_size > local_ranks:
            reason += ", and the other nodes must have as many"
        return Choice(rank.world_size, reason)
    if hardware.gpu_count:
        return Choice(hardware.gpu_count, "one rank for each GPU given")
    if gpus.source == "captured":
        return Choice(len(gpus.usable), "one rank for each GPU in the capture")
    if rank.launcher:
        return Choice(1, f"from {rank.launcher}")
    reason = "there is no launcher"
    if (same_model := _same_model_count(gpus)) > 1:
        reason += f"; to use all {same_model} GPUs, run torchrun --nproc-per-node {same_model}"
    if gpus.visible > 1:
        reason += "; to use one GPU, hide the others from Trainer"
    return Choice(1, reason)


def _local_ranks(hardware: GivenHardware, rank: Rank, gpus: AvailableGpus, world_size: int) -> int:
    """If nothing says how many ranks the node has, this assumes as many as it could have."""
    stated = rank.local_world_size if rank.world_size != 1 else None
    if stated and world_size == rank.world_size:
        return stated
    most = (len(gpus.usable) if gpus.visible else ASSUMED_NODE_GPUS) if gpus.device == "cuda" else 0
    return min(hardware.gpu_count or stated or most or world_size, world_size)


def _same_model_count(gpus: AvailableGpus) -> int:
    """Counts the GPUs that ranks would take before they reach one of another model."""
    usable = gpus.usable
    return len([*itertools.takewhile(lambda gpu: are_interchangeable(gpu, usable[0]), usable)])


def _node_gpus(gpus: AvailableGpus, rank: Rank, local_ranks: int) -> int | None:
    if not gpus.visible:
        return local_ranks if rank.world_size != 1 else None
    return max(_same_model_count(gpus), local_ranks)


def _shares_ram(card: Gpu, root: object) -> bool:
    """If an integrated GPU has more memory than the host, the firmware has set that aside."""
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
    raise KeywordError(
        "a GPU's memory cannot be read, so describe the GPUs: give {gpu} or {gpu_memory_gib}, and "
        "{gpu_count} if there are several"
    )


def _cpus(hardware: GivenHardware, local_ranks: int, *, is_other_machine: bool) -> Choice:
    if hardware.cpu_count:
        cpus = max(hardware.cpu_count // local_ranks, 1)
    elif hardware.root is not None:
        cpus = max((_core.cpu(hardware.root, None).usable or 1) // local_ranks, 1)
    elif is_other_machine:
        reason = f"{ASSUMED_CPUS_PER_GPU} CPUs per GPU are assumed, since cpu_count is not given"
        return Choice(ASSUMED_CPUS_PER_GPU, reason)
    else:
        cpus = cpu_share(local_ranks)
    who = f"each of the {local_ranks} local ranks" if local_ranks > 1 else "this process"
    return Choice(cpus, f"{who} may use {counted(cpus, 'CPU')}")
