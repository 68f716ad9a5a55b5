"""Finds the nodes that are slower than others with the same hardware, by more than the noise."""

import statistics
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from hwcfg._base.stored import number_at, value_at
from hwcfg._measure.gpu_copies import DIRECTIONS
from hwcfg._preflight.node.report import NodeReport

_MIN_SHORTFALL = 0.25
_DEVIATIONS = 4
_UNRELIABLE_FLAGS = ("busy", "throttled", "memory_capped")
LABELS = {
    "bandwidth_dram": "RAM, one core",
    "bandwidth_dram_all_cores": "RAM, all cores",
    **{f"gpu_{key}": f"GPU {name}" for key, name in DIRECTIONS.items()},
}


class Rate(NamedTuple):
    """One measurement. Rates with equal `probe` and `hardware` should have the same value."""

    probe: str
    hardware: Hashable
    value: float
    spread: float


class Straggler(NamedTuple):
    name: str
    probe: str
    value: float
    usual: float


def reliable_rate(probe: str, hardware: Hashable, result: object) -> Rate | None:
    """Returns None if the measurement is missing, or was disturbed by a limit or by other work."""
    value, flags = number_at(result, "value"), value_at(result, "flags")
    if not value or (isinstance(flags, list) and any(flag in flags for flag in _UNRELIABLE_FLAGS)):
        return None
    return Rate(probe, hardware, value, number_at(result, "spread") or 0)


def reliable_rates(report: NodeReport, traits: dict[str, Any]) -> list[Rate]:
    """Returns a node's reliable RAM and GPU copy rates. Its slowest GPU represents the node."""
    probes = report.probes
    cpu, all_cores = traits["cpu-model"], "bandwidth_dram_all_cores"
    rates = [
        reliable_rate("bandwidth_dram", cpu, probes.get("bandwidth_dram")),
        reliable_rate(all_cores, (cpu, traits["usable-cpus"]), probes.get(all_cores)),
    ]
    for direction in DIRECTIONS:
        results = (result for key, result in probes.items() if key.endswith(direction))
        per_gpu = (
            reliable_rate(f"gpu_{direction}", traits["gpu-model"], result) for result in results
        )
        rates.append(min(filter(None, per_gpu), key=lambda rate: rate.value, default=None))
    return [rate for rate in rates if rate]


def find_stragglers(nodes: Iterable[tuple[str, list[Rate]]]) -> list[Straggler]:
    """Takes each node's name and rates, and returns the stragglers, the slowest first."""
    peer_groups: dict[Hashable, list[tuple[str, Rate]]] = {}
    for name, rates in nodes:
        for rate in rates:
            peer_groups.setdefault((rate.probe, rate.hardware), []).append((name, rate))
    stragglers = [slow for peers in peer_groups.values() for slow in _stragglers_among(peers)]
    return sorted(stragglers, key=lambda slow: slow.value / slow.usual)


def _stragglers_among(peers: list[tuple[str, Rate]]) -> Iterator[Straggler]:
    # With two nodes, these medians make the faster one the reference and the scatter zero.
    usual = statistics.median_high(rate.value for _, rate in peers)
    scatter = statistics.median_low(abs(rate.value / usual - 1) for _, rate in peers)
    usual_spread = statistics.median(rate.spread for _, rate in peers)
    for name, rate in peers:
        noise = rate.spread + usual_spread + _DEVIATIONS * scatter
        if rate.value < usual * (1 - max(_MIN_SHORTFALL, noise)):
            yield Straggler(name, rate.probe, rate.value, usual)
