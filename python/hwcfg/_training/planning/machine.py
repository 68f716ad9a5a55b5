"""The hardware that one rank may count on: detected, or given. Only totals, so ranks agree."""

from hwcfg import _facts, _gpu
from hwcfg._base import Record
from hwcfg._base.arguments import finite_number
from hwcfg._base.errors import DeviceError
from hwcfg._facts import launcher as _launch
from hwcfg._facts.share import cpu_share
from hwcfg._training.planning.checks import DEVICES, count, one_of

GIB = 1 << 30
# For the CUDA context and libraries' workspaces, or for Python and torch themselves in RAM.
FIXED_HEADROOM = GIB
_GPU_HEADROOM_PERCENT = 10  # the caching allocator's fragmentation
_RAM_HEADROOM_PERCENT = 25  # that, the system and the loaders
_RANGE_GIB = (0.001, 1_000_000)


class Machine(Record):
    device: str
    device_reason: str
    world_size: int
    world_reason: str
    local_ranks: int
    cpus: int  # this rank's share
    capacity_bytes: int  # this rank's
    in_ram: bool
    bf16: bool
    cards_seen: bool
    flash_attention: bool

    @property
    def headroom_percent(self) -> int:
        return _RAM_HEADROOM_PERCENT if self.in_ram else _GPU_HEADROOM_PERCENT

    @property
    def budget_bytes(self) -> int:
        return max(self.capacity_bytes * (100 - self.headroom_percent) // 100 - FIXED_HEADROOM, 0)

    def capacity_for(self, tensor_bytes: int) -> int:
        """The least capacity whose budget holds so much."""
        return -(-(tensor_bytes + FIXED_HEADROOM) * 100 // (100 - self.headroom_percent))


def _bytes_of(name: str, gib: object) -> int | None:
    if gib is None:
        return None
    number = finite_number(name, gib)
    least, most = _RANGE_GIB
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:,} GiB, not {number:g}")
    return round(number * GIB)


def describe_machine(
    *,
    device: str | None,
    world_size: int | None,
    gpu_count: int | None,
    gpu_memory_gib: float | None,
    ram_gib: float | None,
    cpu_count: int | None,
) -> Machine:
    gpu_bytes, ram_bytes = (
        _bytes_of("gpu_memory_gib", gpu_memory_gib),
        _bytes_of("ram_gib", ram_gib),
    )
    gpu_count = None if gpu_count is None else count("gpu_count", gpu_count, minimum=0)
    cpu_count = None if cpu_count is None else count("cpu_count", cpu_count)
    world_size = None if world_size is None else count("world_size", world_size)
    device = None if device is None else one_of("device", device, DEVICES)
    place = _launch.place()

    ranks = world_size or gpu_count or place.world_size
    device, device_reason, cards = _choose_device(device, gpu_count, gpu_bytes, ranks)
    if gpu_count:
        local_ranks = min(gpu_count, ranks)
    elif place.launcher:
        local_ranks = min(place.local_world_size, ranks)
    else:
        local_ranks = min(len(cards), ranks) if device == "cuda" and cards else ranks

    if world_size:
        world_reason = "as given"
    elif gpu_count:
        world_reason = "one for each GPU given"
    elif place.launcher:
        world_reason = f"from {place.launcher}, {local_ranks} of them on this node"
    elif len(cards) > 1:
        world_reason = (
            f"no launcher; to use all {len(cards)} GPUs start with torchrun "
            f"--nproc-per-node {len(cards)}, and to use one hide the rest from Trainer"
        )
    else:
        world_reason = "no launcher"

    in_ram = device != "cuda" or any(card.unified_memory for card in cards)
    sizes = [gpu_bytes] if gpu_bytes else [card.total_bytes or 0 for card in cards]
    if in_ram:
        ram_bytes = ram_bytes or _facts.memory().usable_bytes
        if not ram_bytes:
            raise ValueError("this machine's RAM cannot be read; give it as ram_gib")
        sizes = [ram_bytes // local_ranks, *(filter(None, sizes) if device == "cuda" else ())]
    elif not all(sizes):
        raise ValueError("a GPU's memory cannot be read; give it as gpu_memory_gib")
    elif not gpu_count and place.launcher and len(cards) > 1:
        # launch() deals surplus ranks out over the cards. A rank that sees one may have its own.
        sizes = [min(sizes) // -(-local_ranks // len(cards))]

    return Machine(
        device=device,
        device_reason=device_reason,
        world_size=ranks,
        world_reason=world_reason,
        local_ranks=local_ranks,
        cpus=max(cpu_count // local_ranks, 1) if cpu_count else cpu_share(local_ranks),
        capacity_bytes=min(sizes),
        in_ram=in_ram,
        bf16=device != "cpu" and all(card.bf16 for card in cards),
        cards_seen=bool(cards),
        flash_attention=device == "cuda" and _have_flash_attention(cards),
    )


def _choose_device(
    pinned: str | None, gpu_count: int | None, gpu_bytes: int | None, ranks: int
) -> tuple[str, str, tuple[_gpu.Gpu, ...]]:
    """The device, the reason, and the visible cards unless others were given."""
    if gpu_count == 0 and (gpu_bytes or pinned in ("cuda", "mps")):
        raise ValueError("gpu_count=0 contradicts " + ("gpu_memory_gib" if gpu_bytes else "device"))
    if pinned == "cpu" or gpu_count == 0:
        return "cpu", "as given", ()
    if gpu_bytes:
        if pinned == "mps":
            raise ValueError("device='mps' plans against RAM: give ram_gib, not gpu_memory_gib")
        return "cuda", f"GPUs of {gpu_bytes / GIB:.1f} GiB, as given", ()

    survey = _gpu.Survey()
    kind, cards = _gpu.usable(survey)
    if pinned == "mps":
        return "mps", "as given", cards if kind == "mps" else ()
    if pinned == "cuda" or gpu_count:
        cards = tuple(card for card in survey.gpus if card.vendor != "apple")
        if not cards and gpu_count:
            raise ValueError("no GPU is visible, so gpu_count needs gpu_memory_gib too")
        if not cards:
            raise DeviceError("device is 'cuda', but no GPU is visible; give gpu_memory_gib")
        kind = "cuda"
    if kind == "mps" and ranks > 1:
        return "cpu", "torch.distributed has no backend for mps", ()
    if kind == "cpu":
        cause = "the installed torch cannot drive the GPU" if survey.gpus else "no GPU is visible"
        return "cpu", f"{cause}{'; see hwcfg.gpu_problems()' if survey.gpus else ''}", ()
    smallest = min(cards, key=lambda card: card.total_bytes or 0)
    name = smallest.name or smallest.arch or "GPU"
    alike = len({card.total_bytes for card in cards}) == 1
    return kind, name if alike else f"{name} is the smallest of {len(cards)} visible GPUs", cards


def _have_flash_attention(cards: tuple[_gpu.Gpu, ...]) -> bool:
    if not cards:
        return False
    from hwcfg._gpu import kernels

    designs = {card.arch: card for card in cards}
    return all(kernels.runs("flash_attn2", card) for card in designs.values())
