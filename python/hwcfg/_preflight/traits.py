"""What like nodes have in common, read from a report of any age.

Free memory, clocks, CPU numbers and bus addresses are left out: they vary between like nodes.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hwcfg._base.lookup import number_at, value_at
from hwcfg._base.units import binary_size, decimal_size
from hwcfg._report.sections import ISA_KEYS

Report = dict[str, Any]
NONE = "none"


class Trait(NamedTuple):
    label: str
    read: Callable[[Report], Hashable]  # None where the report does not say
    show: Callable[[Any], str] = str
    approximate: bool = False
    breaks_jobs: bool = False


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
