"""Validates the keywords with which a caller describes the hardware to plan for."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hwcfg._base.arguments import finite_number, one_of, whole_number
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._base.units import GIB
from hwcfg._gpu.cards import Card, card_named
from hwcfg._machine import facts
from hwcfg._model.kernel_rules import DEVICES, Device

HARDWARE_KEYWORDS = (
    *("gpu", "gpu_count", "gpu_memory_gib", "ram_gib", "cpu_count", "sysroot"),
    *("device", "world_size"),
)
_RANGE_GIB = (0.001, 1_000_000)
_LARGEST_COUNT = 1 << 31
# The "XT" of a Radeon, as in "7900 XTX", does not make its number a count.
_COUNT_AND_CARD = r"(?ai)\s*([-+]?[\d.]{1,20})\s*[x\u00d7*](?!tx?\b)\s*(\w.*)"


class GivenHardware(NamedTuple):
    """What the caller said about the hardware. Whatever was not given is None."""

    device: Device | None = None
    world_size: int | None = None
    card: Card | None = None
    gpu_count: int | None = None
    gpu_bytes: int | None = None
    ram_bytes: int | None = None
    cpu_count: int | None = None
    root: object = None  # a capture, in the form that _core takes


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


def _split_count(gpu: object) -> tuple[int | None, object]:
    """Splits "8xH100" into its count and its card."""
    parts = re.fullmatch(_COUNT_AND_CARD, gpu) if isinstance(gpu, str) else None
    if not parts:
        return None, gpu
    if not (parts[1].isdecimal() and 1 <= int(parts[1]) <= _LARGEST_COUNT):
        raise KeywordError(
            "the count in {gpu} must be a whole number from 1 to {most:,}, not {count}",
            most=_LARGEST_COUNT,
            count=parts[1],
        )
    return int(parts[1]), parts[2]


def _with_count(hardware: GivenHardware, number: int) -> GivenHardware:
    """Takes so many cards as one node, or as several if that is more than a node has."""
    assert hardware.card
    node_gpus = hardware.card.node_gpus
    per_node = number if hardware.gpu_count == number else min(number, node_gpus)
    if hardware.gpu_count not in (None, per_node):
        raise KeywordError(
            "{gpu_count}={count} contradicts the {number} cards in {gpu}; for nodes of another "
            "size, name the card alone and give {world_size}",
            count=hardware.gpu_count,
            number=number,
        )
    if number % per_node:
        raise KeywordError(
            "the {number} cards in {gpu} are not whole nodes of {per_node}; for one node that has "
            "so many, give {gpu_count}={number} too",
            number=number,
            per_node=per_node,
        )
    # A single node may be one of several, which `world_size` or the launcher counts.
    is_one_node = number == per_node
    if is_one_node and (hardware.world_size or number) % number == 0:
        return hardware._replace(gpu_count=number)
    if hardware.world_size not in (None, number):
        raise KeywordError(
            "{world_size}={ranks} contradicts the {number} cards in {gpu}",
            ranks=hardware.world_size,
            number=number,
        )
    return hardware._replace(gpu_count=per_node, world_size=number)


def read_hardware(keywords: Mapping[str, Any]) -> GivenHardware:
    device, (number, gpu) = keywords.get("device"), _split_count(keywords.get("gpu"))
    hardware = GivenHardware(
        device=None if device is None else one_of("device", device, DEVICES),
        world_size=_count("world_size", keywords.get("world_size")),
        card=None if gpu is None else card_named(gpu),
        gpu_count=_count("gpu_count", keywords.get("gpu_count"), least=0),
        gpu_bytes=_bytes_of("gpu_memory_gib", keywords.get("gpu_memory_gib")),
        ram_bytes=_bytes_of("ram_gib", keywords.get("ram_gib")),
        cpu_count=_count("cpu_count", keywords.get("cpu_count")),
        root=facts.sources(keywords.get("sysroot"), None)[0],
    )
    if number:
        hardware = _with_count(hardware, number)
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
