"""The devices of one node that inference may use, and the memory of each.

One process makes this plan for itself. So unlike a plan for training, on which many ranks must
agree, it counts only the memory that is free now.
"""

from collections.abc import Iterable
from typing import NamedTuple

from hwcfg import _core
from hwcfg._base.keyword_error import KeywordError
from hwcfg._cost.headroom import FIXED_HEADROOM, HOST_HEADROOM_PERCENT, budget_of
from hwcfg._gpu.records import Gpu
from hwcfg._machine.launcher import this_rank
from hwcfg._model.kernel_rules import cpu_widens_bfloat16_products
from hwcfg._plan.hardware.keywords import GivenHardware
from hwcfg._plan.hardware.machine import Machine, describe_machine

MOST_GPUS = 128


class UsableDevice(NamedTuple):
    """A GPU, or the CPU.

    Attributes:
        name: torch's name for it, such as "cuda:1".
        card: The GPU, if it is one.
        capacity_bytes: The memory that this process may use.
        bandwidth: Its memory's rated bytes a second, if it is a known card.
        is_occupied: Whether its capacity is less than usual, because some is in use now.
        budget_bytes: How much of its capacity transformers' tensors may take.
    """

    name: str
    card: Gpu | None
    capacity_bytes: int
    bandwidth: float | None
    is_occupied: bool
    budget_bytes: int

    @property
    def total_bytes(self) -> int:
        return (self.card and self.card.total_bytes) or self.capacity_bytes


class Devices(NamedTuple):
    """A node as inference sees it.

    Attributes:
        machine: The node.
        usable: The devices that can run layers.
        is_count_given: Whether the caller said how many GPUs to use.
        offload_bytes: The RAM for layers that the GPUs have no room for, or None if it is unknown.
        widens_bfloat16: Whether they are a CPU that makes each bfloat16 product in float32 first.
        has_unused_gpus: Whether `usable` leaves out some that the plan could have used.
    """

    machine: Machine
    usable: tuple[UsableDevice, ...]
    is_count_given: bool
    offload_bytes: int | None
    widens_bfloat16: bool = False
    has_unused_gpus: bool = False

    @property
    def cards(self) -> list[Gpu]:
        return [device.card for device in self.usable if device.card]

    @property
    def has_bf16(self) -> bool:
        """Whether no GPU among them lacks native bfloat16."""
        return all(card.bf16 for card in self.cards)

    def has_capability(self, least: tuple[int, int]) -> bool:
        """Whether they are all CUDA's with it. A card known only by its size is assumed to be."""
        capabilities = (card.compute_capability or least for card in self.cards)
        return self.machine.device == "cuda" and all(own >= least for own in capabilities)

    def only(self, chosen: Iterable[UsableDevice]) -> "Devices":
        usable = tuple(chosen)
        return self._replace(usable=usable, has_unused_gpus=len(usable) < len(self.usable))

    def renumbered(self) -> "Devices":
        """Returns the GPUs as a process that sees no others names them."""
        usable = (device._replace(name=f"cuda:{n}") for n, device in enumerate(self.usable))
        return self._replace(usable=tuple(usable))

    def with_gpu_count(self, count: int) -> "Devices":
        """Returns a node that has so many GPUs like the first."""
        return self._replace(usable=self.usable[:1] * count, is_count_given=True).renumbered()


def host_budget(ram_bytes: int) -> int:
    return budget_of(ram_bytes, HOST_HEADROOM_PERCENT)


def find_devices(hardware: GivenHardware) -> Devices:
    count = hardware.gpu_count
    if hardware.world_size:
        raise KeywordError(
            "inference is planned for one node, and a node of that card has {usual} GPUs; for one "
            "that has more, give {gpu_count}={number} too",
            usual=count,
            number=hardware.world_size,
        )
    if (count or 0) > MOST_GPUS:
        raise KeywordError("{gpu_count} may be at most {most} for inference", most=MOST_GPUS)
    if hardware.root is None and this_rank().world_size is None:
        hardware = hardware._replace(world_size=1)  # Inference has no use for the number of ranks.
    machine = describe_machine(hardware)
    free_ram = None
    if not machine.described and not hardware.ram_bytes:
        free_ram = _core.memory(None).usable_available_bytes
    # Each process that a launcher started runs a model of its own.
    sharers = machine.local_ranks if machine.rank.world_size != 1 else 1

    cards = _cards(machine, count)

    if machine.in_ram:
        # The machine's capacity is already one part for each rank that it would train with.
        parts = sharers * len(cards)
        capacity = machine.capacity_bytes * min(machine.local_ranks, parts) // parts
        free = free_ram and free_ram // parts
        usable = [_in_ram(machine, name, card, capacity, free) for name, card in cards]
        features = _core.cpu(hardware.root, None).features if machine.device == "cpu" else None
        widens = cpu_widens_bfloat16_products(features or ())
        return Devices(machine, tuple(usable), bool(count), None, widens)
    usable = [_gpu(machine, name, card) for name, card in cards if card]
    ram = min(filter(None, (machine.ram.shared_bytes, free_ram)), default=0) // sharers
    ram = min(ram, machine.ram.own_bytes or ram)
    return Devices(machine, tuple(usable), bool(count), host_budget(ram) if ram else None)


def _cards(machine: Machine, count: int | None) -> list[tuple[str, Gpu | None]]:
    gpus = machine.gpus
    if machine.device != "cuda":
        return [(machine.device, gpus.usable[0] if gpus.usable else None)]
    if gpus.source in ("named", "sized") or (count or 0) > len(gpus.usable):
        if not machine.described:
            raise KeywordError(
                "{gpu_count}={count}, but torch can drive only {usable} of this machine's GPUs",
                count=count,
                usable=len(gpus.usable),
            )
        return [(f"cuda:{index}", gpus.usable[0]) for index in range(count or 1)]
    if gpus.source == "captured":
        return [(f"cuda:{index}", card) for index, card in enumerate(gpus.usable[:count])]
    cards = gpus.usable[:count] if machine.rank.world_size == 1 else _own_cards(machine, count or 1)
    return [(f"cuda:{card.index}", card) for card in cards]


def _own_cards(machine: Machine, count: int) -> tuple[Gpu, ...]:
    """Returns the GPUs of one of several ranks. No two get the same ones unless they must share."""
    usable = machine.gpus.usable
    if count == 1 and machine.own_card:
        return (machine.own_card,)
    if count * machine.local_ranks > len(usable):
        raise KeywordError(
            "{gpu_count}={count} for each of this node's {ranks} ranks needs more than the "
            "{usable} GPUs that they see",
            count=count,
            ranks=machine.local_ranks,
            usable=len(usable),
        )
    position = usable.index(machine.own_card) if machine.own_card else 0
    return usable[position * count : (position + 1) * count]


def _gpu(machine: Machine, name: str, card: Gpu) -> UsableDevice:
    if not card.total_bytes:
        raise KeywordError(
            "the memory of {name} cannot be read, so give {gpu} or {gpu_memory_gib}", name=name
        )
    capacity = min(card.total_bytes // machine.ranks_per_card, card.limit_bytes or card.total_bytes)
    free = None if machine.described else card.free_bytes
    # The headroom already allows for a CUDA context, which may be this process's own.
    is_occupied = free is not None and free + FIXED_HEADROOM // 2 < capacity
    if is_occupied and free is not None:
        capacity = free
    budget = budget_of(capacity, machine.headroom_percent)
    return UsableDevice(name, card, capacity, card.memory_bandwidth, is_occupied, budget)


def _in_ram(
    machine: Machine, name: str, card: Gpu | None, capacity: int, free: int | None
) -> UsableDevice:
    """The usual headroom is for the system too, so a machine is seldom too busy for it."""
    bandwidth = card.memory_bandwidth if card else None
    budget = budget_of(capacity, machine.headroom_percent)
    if free is not None and host_budget(free) < budget:
        return UsableDevice(name, card, free, bandwidth, True, host_budget(free))
    return UsableDevice(name, card, capacity, bandwidth, False, budget)
