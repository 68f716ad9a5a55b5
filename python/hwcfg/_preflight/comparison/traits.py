"""Defines the traits that should be equal on all nodes of a job, and reads them from a report.

Free memory, clock speeds, CPU numbers and PCI addresses are not traits, because they vary between
identical nodes.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hwcfg._base.stored import number_at, value_at
from hwcfg._base.units import binary_size, decimal_size
from hwcfg._gpu.card_health import is_retail_card
from hwcfg._machine.rdma import physical_ports
from hwcfg._preflight.node.report import NodeReport
from hwcfg._report.sections import ISA_KEYS

# The value of a trait that the node is known to lack, such as a CPU quota. None means unknown.
ABSENT = "none"
_Reader = Callable[[NodeReport], Hashable]


class Trait(NamedTuple):
    """One property that is compared between nodes.

    Attributes:
        label: The name that users see.
        read: Returns its value in a report, or None if the report does not have it.
        format: Formats that value for users.
        approximate: It is a size, and sizes within a few percent count as equal.
        breaks_jobs: A difference is an error, and not just a warning.
        from_card_health: It is compared only among the nodes that have the usual GPU model.
        highest_is_usual: The nodes are compared with the highest value, not the most common one.
    """

    label: str
    read: _Reader
    format: Callable[[Any], str] = str
    approximate: bool = False
    breaks_jobs: bool = False
    from_card_health: bool = False
    highest_is_usual: bool = False


def _text_at(data: object, *path: str) -> str | None:
    text = value_at(data, *path)
    return text if isinstance(text, str) else None


def _integer_at(data: object, *path: str, unit: float = 1) -> int | None:
    number = number_at(data, *path)
    return round(number * unit) if number else None


def _text_reader(*path: str) -> _Reader:
    return lambda report: _text_at(report.sections, *path)


def _integer_reader(*path: str, unit: float = 1) -> _Reader:
    return lambda report: _integer_at(report.sections, *path, unit=unit)


def _limit_reader(section_name: str, key: str) -> _Reader:
    """In a report, a limit of null means unlimited, and a missing key means unknown."""

    def read(report: NodeReport) -> float | str | None:
        section = report.sections.get(section_name)
        if not isinstance(section, dict) or key not in section:
            return None
        return number_at(section, key) or ABSENT

    return read


def _gpu_count(report: NodeReport) -> int | None:
    gpus = report.sections.get("gpus")
    return len(gpus) if isinstance(gpus, list) else None


def _gpu_values(report: NodeReport, read: Callable[[object], Any]) -> list[Any]:
    """Applies `read` to each entry of the `gpus` section, and drops the unknown values."""
    return list(filter(None, map(read, report.sections["gpus"]))) if _gpu_count(report) else []


def _gpu_models(report: NodeReport) -> str | None:
    names = Counter(_gpu_values(report, lambda gpu: _text_at(gpu, "name") or _text_at(gpu, "arch")))
    mixed = " + ".join(f"{count} x {name}" for name, count in sorted(names.items()))
    return mixed if len(names) > 1 else next(iter(names), None)


def _gpu_memory(report: NodeReport) -> int | None:
    return min(_gpu_values(report, lambda gpu: _integer_at(gpu, "total_bytes")), default=None)


def _gpu_driver(report: NodeReport) -> str | None:
    return min(_gpu_values(report, lambda gpu: _text_at(gpu, "driver_version")), default=None)


def _card_values(report: NodeReport, field: str) -> list[Any]:
    """Lists the known values of one `CardHealth` field."""
    return [value for card in report.cards if (value := getattr(card, field)) is not None]


def _non_retail_card_values(report: NodeReport, field: str) -> list[Any]:
    """Returns no values for retail cards, whose settings differ from one vendor to the next."""
    names = _card_values(report, "name")
    return [] if names and is_retail_card(names[0]) else _card_values(report, field)


def _best_card_trait(label: str, field: str, template: str) -> Trait:
    """Compares each node's best card, because a worse card next to it gets its own finding."""

    def read(report: NodeReport) -> int | None:
        return max(_non_retail_card_values(report, field), default=0) or None

    return Trait(label, read, template.format, from_card_health=True, highest_is_usual=True)


def _gpu_links(report: NodeReport) -> int | None:
    """Returns None if the cards may just lack a bridge, or be linked to another VM's cards."""
    if any(card.partial_mesh for card in report.cards):
        return None
    links = max(_card_values(report, "active_links"), default=None)
    return links if links or any(card.links_built_in for card in report.cards) else None


def _ecc(report: NodeReport) -> bool | None:
    return max(_card_values(report, "ecc_enabled"), default=None)


def _vbios(report: NodeReport) -> str | None:
    versions = Counter(_non_retail_card_values(report, "vbios"))
    return max(sorted(versions), key=versions.__getitem__, default=None)


def _rdma_ports(report: NodeReport) -> str | None:
    if report.ports is None:
        return None
    usable = (port for port in physical_ports(report.ports) if port.usable)
    counts = Counter((port.rate_mbps or 0, port.link_layer or "RDMA") for port in usable)
    fastest_first = sorted(counts.items(), reverse=True)
    parts = (f"{count} x {rate / 1000:g} Gb/s {layer}" for (rate, layer), count in fastest_first)
    return " + ".join(parts) or ABSENT


def _torch(report: NodeReport) -> str | None:
    software = report.sections.get("software")
    return (_text_at(software, "torch") or ABSENT) if software else None


def _main_cpu_features(report: NodeReport) -> frozenset[str] | None:
    flags = {key: value_at(report.sections, "isa", key) for key in ISA_KEYS}
    is_known = any(isinstance(value, bool) for value in flags.values())
    return frozenset(key for key, value in flags.items() if value is True) if is_known else None


def _other_cpu_features(report: NodeReport) -> frozenset[str] | None:
    names = value_at(report.sections, "isa", "features")
    return frozenset(map(str, names)).difference(ISA_KEYS) if isinstance(names, list) else None


def _format_size(value: float | str) -> str:
    return value if isinstance(value, str) else decimal_size(value)


def _memory_trait(label: str, read: _Reader, *, breaks_jobs: bool = False) -> Trait:
    return Trait(label, read, _format_size, approximate=True, breaks_jobs=breaks_jobs)


def _cache_trait(level: str) -> Trait:
    read = _integer_reader("cpu", "cache", "per_level_kb", level, unit=1024)
    return Trait(f"{level.upper()} cache", read, binary_size)


# The keys are the ids in findings and in the JSON. The most serious traits come first.
TRAITS = {
    "gpu-count": Trait("GPU count", _gpu_count, breaks_jobs=True),
    "gpu-model": Trait("GPU model", _gpu_models, breaks_jobs=True),
    "gpu-memory": _memory_trait("GPU memory", _gpu_memory, breaks_jobs=True),
    "gpu-driver": Trait("GPU driver", _gpu_driver, breaks_jobs=True),
    "architecture": Trait("Architecture", _text_reader("platform", "machine"), breaks_jobs=True),
    "gpu-links": Trait(
        "GPU links", _gpu_links, breaks_jobs=True, from_card_health=True, highest_is_usual=True
    ),
    "torch": Trait("torch", _torch, breaks_jobs=True),
    "torch-cuda": Trait("torch's CUDA", _text_reader("software", "torch_cuda"), breaks_jobs=True),
    "torch-rocm": Trait("torch's ROCm", _text_reader("software", "torch_hip"), breaks_jobs=True),
    "nccl": Trait("NCCL", _text_reader("software", "nccl"), breaks_jobs=True),
    "rdma-ports": Trait("RDMA ports", _rdma_ports),
    "gpu-pcie-width": _best_card_trait("PCIe width", "pcie_width", "x{}"),
    "gpu-power-limit": _best_card_trait("Power limit", "power_limit_w", "{} W"),
    "gpu-ecc": Trait("ECC", _ecc, lambda on: "on" if on else "off", from_card_health=True),
    "gpu-vbios": Trait("VBIOS", _vbios, from_card_health=True),
    "cpu-model": Trait("CPU model", _text_reader("platform", "cpu_model")),
    "cpu-features": Trait("CPU features", _main_cpu_features),
    "cpu-other-features": Trait("Other features", _other_cpu_features),
    "cores": Trait("Cores", _integer_reader("cpu", "physical_cores")),
    "threads": Trait("Threads", _integer_reader("cpu", "logical_processors")),
    "numa-nodes": Trait("NUMA nodes", _integer_reader("cpu", "numa_nodes")),
    "l2-cache": _cache_trait("l2"),
    "l3-cache": _cache_trait("l3"),
    "memory": _memory_trait("Memory", _integer_reader("memory", "total_gb", unit=1e9)),
    "usable-cpus": Trait("Usable CPUs", _integer_reader("limits", "usable_cpus")),
    "cpu-quota": Trait("CPU quota", _limit_reader("virtualization", "vcpu_quota")),
    "memory-limit": _memory_trait("Memory limit", _limit_reader("limits", "memory_limit_bytes")),
    "shm": _memory_trait("/dev/shm", _integer_reader("limits", "shm_bytes")),
    "os": Trait("OS", _text_reader("platform", "os")),
    "os-release": Trait("OS release", _text_reader("platform", "os_release")),
    "python": Trait("Python", _text_reader("platform", "python")),
}


def traits_of(report: NodeReport) -> dict[str, Any]:
    return {name: trait.read(report) for name, trait in TRAITS.items()}


# The ranks of a node read the health of different cards, and read the ports at different times.
_SAME_FOR_ALL_RANKS = [
    trait for name, trait in TRAITS.items() if not trait.from_card_health and name != "rdma-ports"
]


def node_fingerprint(report: NodeReport) -> Hashable:
    """Returns a value that is equal for ranks that see the same hardware and software."""
    return tuple(trait.read(report) for trait in _SAME_FOR_ALL_RANKS)
