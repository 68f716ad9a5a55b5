"""The keywords that describe a node, and the GPUs that follow from them or from detection."""

import os
from typing import Literal, NamedTuple

from hwcfg._base.arguments import finite_number, whole_number
from hwcfg._base.errors import DeviceError
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._gpu import cpu_fallback, detection
from hwcfg._gpu.cards import Card, card_named
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import Survey, replay
from hwcfg._machine import facts
from hwcfg._model.checks import one_of
from hwcfg._model.settings import DEVICES, Device

GIB = 1 << 30
_RANGE_GIB = (0.001, 1_000_000)
_LARGEST_COUNT = 1 << 31

Source = Literal[
    "given",  # device= or gpu_count=0, with no GPU to look at
    "named",  # gpu=
    "sized",  # gpu_memory_gib=
    "detected",
    "captured",
    "captured-problem",  # the captured machine could list none of its accelerators
    "no-gpu",
    "cpu-build",  # there are GPUs, and the installed torch was built for none
    "unusable",  # there are GPUs that this process cannot use, which may be as intended
    "mps-ranks",  # torch.distributed has no backend for mps
]


class Hardware(NamedTuple):
    """What the caller said of the hardware. The rest is None."""

    device: Device | None = None
    world_size: int | None = None
    card: Card | None = None
    gpu_count: int | None = None
    gpu_bytes: int | None = None
    ram_bytes: int | None = None
    cpu_count: int | None = None
    root: object = None  # a capture, as _core takes it


class Gpus(NamedTuple):
    device: Device
    source: Source
    usable: tuple[Gpu, ...] = ()  # in the order that ranks take them; one, if they are described
    visible: int = 0
    limits_known: bool = True  # whether each card's limit_bytes could be read
    problems: tuple[str, ...] = ()  # those that a capture recorded


def _count(name: str, value: object, least: int = 1) -> int | None:
    if value is None:
        return None
    number = whole_number(name, value)
    if not least <= number <= _LARGEST_COUNT:
        raise KeywordError(f"{field(name)} must be from {least} to {_LARGEST_COUNT:,}")
    return number


def _bytes_of(name: str, gib: object) -> int | None:
    if gib is None:
        return None
    least, most = _RANGE_GIB
    limits = f"{field(name)} must be finite and from {least:g} to {most:,} GiB"
    try:
        number = finite_number(name, gib)
    except ValueError:
        raise KeywordError(limits) from None
    if not least <= number <= most:
        raise KeywordError(f"{limits}, not {number:g}")
    return round(number * GIB)


def read_hardware(
    *,
    device: object = None,
    world_size: object = None,
    gpu: object = None,
    gpu_count: object = None,
    gpu_memory_gib: object = None,
    ram_gib: object = None,
    cpu_count: object = None,
    sysroot: str | os.PathLike[str] | None = None,
) -> Hardware:
    hardware = Hardware(
        device=None if device is None else one_of("device", device, DEVICES),
        world_size=_count("world_size", world_size),
        card=None if gpu is None else card_named(gpu),
        gpu_count=_count("gpu_count", gpu_count, least=0),
        gpu_bytes=_bytes_of("gpu_memory_gib", gpu_memory_gib),
        ram_bytes=_bytes_of("ram_gib", ram_gib),
        cpu_count=_count("cpu_count", cpu_count),
        root=facts.sources(sysroot, None)[0],
    )
    if hardware.card and hardware.gpu_bytes:
        raise KeywordError("{gpu} contradicts {gpu_memory_gib}: a named card has its own size")
    cards = "{gpu}" if hardware.card else "{gpu_memory_gib}" if hardware.gpu_bytes else None
    if hardware.gpu_count == 0 and (cards or hardware.device in ("cuda", "mps")):
        raise KeywordError("{gpu_count}=0 contradicts " + (cards or "{device}"))
    if cards and hardware.device == "mps":
        raise KeywordError("{device}='mps' plans against RAM: give {ram_gib}, not " + cards)
    if hardware.card and hardware.device == "cpu":
        raise KeywordError("{device}='cpu' contradicts {gpu}")
    return hardware


def find_gpus(hardware: Hardware) -> Gpus:
    if hardware.device == "cpu" or hardware.gpu_count == 0:
        return Gpus("cpu", "given")
    if hardware.card:
        return Gpus("cuda", "named", (hardware.card.as_gpu(),))
    if hardware.gpu_bytes:
        unnamed = Card("GPU", 0, 0, "", ("bf16",), "").as_gpu()
        return Gpus("cuda", "sized", (unnamed._replace(total_bytes=hardware.gpu_bytes),))

    if hardware.device == "mps":
        found = _usable(detection.detect()) if hardware.root is None else None
        return found if found and found.device == "mps" else Gpus("mps", "given")
    found = _detected(hardware) if hardware.root is None else _captured(hardware.root)
    if found.device != "cuda" and hardware.gpu_count:
        raise KeywordError("no GPU is visible, so {gpu_count} needs {gpu} or {gpu_memory_gib} too")
    if found.device != "cuda" and hardware.device == "cuda":
        raise DeviceError("device is 'cuda', but no GPU is visible; give gpu or gpu_memory_gib")
    return found


def _usable(survey: Survey | None) -> Gpus | None:
    if not (survey and survey.vendor and survey.usable):
        return None
    device = one_of("device", survey.device_type, DEVICES)
    return Gpus(device, "detected", survey.usable, len(survey.gpus), survey.vendor.limits_known)


def _detected(hardware: Hardware) -> Gpus:
    survey = detection.detect_for_device(look_for_cards=True)
    if survey is None:
        return Gpus("cpu", "no-gpu")
    if found := _usable(survey):
        return found
    fallback = cpu_fallback.judge(survey)
    # gpu_count describes a node with cards like these. Beside a CPU build of torch, device="cuda"
    # asks for a plan for another installation.
    if survey.gpus and (hardware.gpu_count or (hardware.device == "cuda" and not fallback)):
        return Gpus("cuda", "detected", survey.gpus, len(survey.gpus))
    if fallback is None:
        return Gpus("cpu", "cpu-build" if survey.gpus else "no-gpu")
    if fallback.kind != "maybe-intended" or hardware.device == "cuda":
        raise fallback.error("set device to 'cpu'; to plan for another machine, name its gpu")
    fallback.warn()
    return Gpus("cpu", "unusable")


def _captured(root: object) -> Gpus:
    """A job there would be given the largest cards, and not the processor's graphics."""
    gpus, problems = replay(root), tuple(getattr(root, "gpu_problems", ()))
    if not gpus:
        return Gpus("cpu", "captured-problem" if problems else "no-gpu")
    largest = max(gpus, key=lambda gpu: gpu.total_bytes or 0)
    usable = tuple(gpu for gpu in gpus if alike(gpu, largest))
    return Gpus("cuda", "captured", usable, len(usable), problems=problems)


def alike(gpu: Gpu, other: Gpu) -> bool:
    """Whether a plan for one suits the other. Like cards differ a little, as with ECC on or off."""
    small, large = sorted((gpu.total_bytes or 0, other.total_bytes or 0))
    return gpu.bf16 == other.bf16 and small >= 0.9 * large
