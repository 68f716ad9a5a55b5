"""What like nodes have in common, read from a report of any age.

Free memory, clocks, CPU numbers and bus addresses are left out: they vary between like nodes.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hwcfg._base.lookup import number_at, value_at
from hwcfg._base.stored import whole
from hwcfg._base.units import binary_size, decimal_size
from hwcfg._gpu.card_health import is_retail
from hwcfg._machine.rdma import physical
from hwcfg._report.health import ports_of
from hwcfg._report.sections import ISA_KEYS

Report = dict[str, Any]
NONE = "none"


class Trait(NamedTuple):
    """One thing to compare.

    Attributes:
        label: Its name for a person.
        read: Its value in a report, or None where the report does not say.
        show: That value for a person.
        approximate: It is a size, and sizes within a few percent are the same.
        breaks_jobs: A difference is an error.
        of_cards: It comes from the cards' health, and compares only among nodes of one GPU model.
        most_is_norm: The highest value is the norm, and not the commonest.
    """

    label: str
    read: Callable[[Report], Hashable]
    show: Callable[[Any], str] = str
    approximate: bool = False
    breaks_jobs: bool = False
    of_cards: bool = False
    most_is_norm: bool = False


def _text(*path: str) -> Callable[[Report], str | None]:
    return lambda report: text if isinstance(text := value_at(report, *path), str) else None


def _amount(*path: str, unit: float = 1) -> Callable[[Report], int | None]:
    return lambda report: round(n * unit) if (n := number_at(report, *path)) else None


def _limit(section: str, key: str) -> Callable[[Report], float | str | None]:
    """Null means that there is none, and an absent key that the report does not say."""

    def read(report: Report) -> float | str | None:
        stated = isinstance(report.get(section), dict) and key in report[section]
        return (number_at(report, section, key) or NONE) if stated else None

    return read


def _gpu_count(report: Report) -> int | None:
    return len(report["gpus"]) if isinstance(report.get("gpus"), list) else None


def _of_gpus(report: Report, read: Callable[[Report], Any]) -> list[Any]:
    return list(filter(None, map(read, report["gpus"]))) if _gpu_count(report) else []


def _gpu_models(report: Report) -> str | None:
    names = Counter(_of_gpus(report, lambda gpu: _text("name")(gpu) or _text("arch")(gpu)))
    mixed = " + ".join(f"{count} x {name}" for name, count in sorted(names.items()))
    return mixed if len(names) > 1 else next(iter(names), None)


def _card_facts(report: Report, name: str, kind: type) -> list[Any]:
    cards = value_at(report, "health", "gpus")
    values = (whole(value_at(card, name)) for card in cards) if isinstance(cards, list) else ()
    return [value for value in values if type(value) is kind]


def _uniform_facts(report: Report, name: str, kind: type) -> list[Any]:
    """Facts in which like cards differ only by a fault, which is not so of retail cards."""
    retail = any(map(is_retail, _card_facts(report, "name", str)[:1]))
    return [] if retail else _card_facts(report, name, kind)


def _best_card(label: str, name: str, unit: str) -> Trait:
    """A node goes by its best card, as a worse one beside that is a finding of its own."""

    def read(report: Report) -> int | None:
        return max(
            (value for value in _uniform_facts(report, name, int) if value > 0), default=None
        )

    return Trait(label, read, unit.format, of_cards=True, most_is_norm=True)


def _links(report: Report) -> int | None:
    """None for cards that may simply have no bridge, or be wired to cards of another guest."""
    if any(_card_facts(report, "partial_mesh", bool)):
        return None
    most = max(_card_facts(report, "active_links", int), default=None)
    return most if most or any(_card_facts(report, "links_built_in", bool)) else None


def _ecc(report: Report) -> bool | None:
    return max(_card_facts(report, "ecc_enabled", bool), default=None)


def _vbios(report: Report) -> str | None:
    versions = Counter(_uniform_facts(report, "vbios", str))
    return max(sorted(versions), key=versions.__getitem__, default=None)


def _rdma_ports(report: Report) -> str | None:
    if not isinstance(value_at(report, "health", "rdma_ports"), list):
        return None
    active = (port for port in physical(ports_of(report)) if port.usable)
    kinds = Counter((port.rate_mbps or 0, port.link_layer or "RDMA") for port in active)
    parts = (f"{n} x {rate / 1000:g} Gb/s {layer}" for (rate, layer), n in sorted(kinds.items()))
    return " + ".join(reversed([*parts])) or NONE


def _torch(report: Report) -> str | None:
    return (_text("software", "torch")(report) or NONE) if value_at(report, "software") else None


def _main_features(report: Report) -> frozenset[str] | None:
    stated = {key: value_at(report, "isa", key) for key in ISA_KEYS}
    known = any(isinstance(value, bool) for value in stated.values())
    return frozenset(key for key, value in stated.items() if value is True) if known else None


def _other_features(report: Report) -> frozenset[str] | None:
    names = value_at(report, "isa", "features")
    return frozenset(map(str, names)).difference(ISA_KEYS) if isinstance(names, list) else None


def _size(value: float | str) -> str:
    return value if isinstance(value, str) else decimal_size(value)


def _cache(level: str) -> Trait:
    read = _amount("cpu", "cache", "per_level_kb", level, unit=1024)
    return Trait(f"{level.upper()} cache", read, binary_size)


# By the ids that findings and JSON use, the gravest first.
TRAITS = {
    "gpu-count": Trait("GPU count", _gpu_count, breaks_jobs=True),
    "gpu-model": Trait("GPU model", _gpu_models, breaks_jobs=True),
    "gpu-memory": Trait(
        "GPU memory",
        lambda report: min(_of_gpus(report, _amount("total_bytes")), default=None),
        _size,
        approximate=True,
        breaks_jobs=True,
    ),
    "gpu-driver": Trait(
        "GPU driver",
        lambda report: min(_of_gpus(report, _text("driver_version")), default=None),
        breaks_jobs=True,
    ),
    "architecture": Trait("Architecture", _text("platform", "machine"), breaks_jobs=True),
    "gpu-links": Trait("GPU links", _links, breaks_jobs=True, of_cards=True, most_is_norm=True),
    "torch": Trait("torch", _torch, breaks_jobs=True),
    "torch-cuda": Trait("torch's CUDA", _text("software", "torch_cuda"), breaks_jobs=True),
    "torch-rocm": Trait("torch's ROCm", _text("software", "torch_hip"), breaks_jobs=True),
    "nccl": Trait("NCCL", _text("software", "nccl"), breaks_jobs=True),
    "rdma-ports": Trait("RDMA ports", _rdma_ports),
    "gpu-pcie-width": _best_card("PCIe width", "pcie_width", "x{}"),
    "gpu-power-limit": _best_card("Power limit", "power_limit_w", "{} W"),
    "gpu-ecc": Trait("ECC", _ecc, lambda on: "on" if on else "off", of_cards=True),
    "gpu-vbios": Trait("VBIOS", _vbios, of_cards=True),
    "cpu-model": Trait("CPU model", _text("platform", "cpu_model")),
    "cpu-features": Trait("CPU features", _main_features),
    "cpu-other-features": Trait("Other features", _other_features),
    "cores": Trait("Cores", _amount("cpu", "physical_cores")),
    "threads": Trait("Threads", _amount("cpu", "logical_processors")),
    "numa-nodes": Trait("NUMA nodes", _amount("cpu", "numa_nodes")),
    "l2-cache": _cache("l2"),
    "l3-cache": _cache("l3"),
    "memory": Trait("Memory", _amount("memory", "total_gb", unit=1e9), _size, approximate=True),
    "usable-cpus": Trait("Usable CPUs", _amount("limits", "usable_cpus")),
    "cpu-quota": Trait("CPU quota", _limit("virtualization", "vcpu_quota")),
    "memory-limit": Trait("Memory limit", _limit("limits", "memory_limit_bytes"), _size, True),
    "shm": Trait("/dev/shm", _amount("limits", "shm_bytes"), _size, approximate=True),
    "os": Trait("OS", _text("platform", "os")),
    "os-release": Trait("OS release", _text("platform", "os_release")),
    "python": Trait("Python", _text("platform", "python")),
}


def traits_of(report: Report) -> dict[str, Any]:
    return {name: trait.read(report) for name, trait in TRAITS.items()}


# A node's ranks each read other cards, and read its ports at other moments.
_SAME_FOR_ALL_RANKS = [t.read for n, t in TRAITS.items() if not t.of_cards and n != "rdma-ports"]


def view_of(report: Report) -> Hashable:
    """Equal for the ranks of a node that see the same hardware and software."""
    return tuple(read(report) for read in _SAME_FOR_ALL_RANKS)
