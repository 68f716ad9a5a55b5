"""Finds the nodes that are slower than their like, beyond the noise."""

import statistics
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from hwcfg._base.lookup import number_at, value_at
from hwcfg._measure.gpu_copies import DIRECTIONS

_LEAST_SHORTFALL = 0.25
_DEVIATIONS = 4
_DOUBTS = ("busy", "throttled", "memory_capped")
LABELS = {
    "bandwidth_dram": "RAM, one core",
    "bandwidth_dram_all_cores": "RAM, all cores",
    **{f"gpu_{key}": f"GPU {name}" for key, name in DIRECTIONS.items()},
}


class Rate(NamedTuple):
    probe: str
    peers: Hashable  # equal for the nodes that should reach the same figure
    value: float
    spread: float


class Straggler(NamedTuple):
    name: str
    probe: str
    value: float
    usual: float


def rate_of(probe: str, peers: Hashable, result: object) -> Rate | None:
    """None unless the measurement can be trusted."""
    value, flags = number_at(result, "value"), value_at(result, "flags")
    if not value or (isinstance(flags, list) and any(doubt in flags for doubt in _DOUBTS)):
        return None
    return Rate(probe, peers, value, number_at(result, "spread") or 0)


def rates_of(report: dict[str, Any], traits: dict[str, Any]) -> list[Rate]:
    """The figures that can be trusted. The slowest GPU stands for its node."""
    probes = report["probes"] if isinstance(report.get("probes"), dict) else {}
    older = {"value": value_at(report, "bandwidth_ladder", "dram_class", "gbps")}
    cpu, together = traits["cpu-model"], "bandwidth_dram_all_cores"
    rates = [
        rate_of("bandwidth_dram", cpu, probes.get("bandwidth_dram", older)),
        rate_of(together, (cpu, traits["usable-cpus"]), probes.get(together)),
    ]
    for direction in DIRECTIONS:
        results = (result for key, result in probes.items() if key.endswith(direction))
        each = (rate_of(f"gpu_{direction}", traits["gpu-model"], result) for result in results)
        rates.append(min(filter(None, each), key=lambda rate: rate.value, default=None))
    return [rate for rate in rates if rate]


def find(nodes: Iterable[tuple[str, list[Rate]]]) -> list[Straggler]:
    """The slowest first."""
    fields: dict[Hashable, list[tuple[str, Rate]]] = {}
    for name, rates in nodes:
        for rate in rates:
            fields.setdefault((rate.probe, rate.peers), []).append((name, rate))
    found = [slow for field in fields.values() for slow in _behind(field)]
    return sorted(found, key=lambda slow: slow.value / slow.usual)


def _behind(field: list[tuple[str, Rate]]) -> Iterator[Straggler]:
    # Of two nodes, the faster sets the pace and there is no scatter to speak of.
    usual = statistics.median_high(rate.value for _, rate in field)
    scatter = statistics.median_low(abs(rate.value / usual - 1) for _, rate in field)
    usual_spread = statistics.median(rate.spread for _, rate in field)
    for name, rate in field:
        noise = rate.spread + usual_spread + _DEVIATIONS * scatter
        if rate.value < usual * (1 - max(_LEAST_SHORTFALL, noise)):
            yield Straggler(name, rate.probe, rate.value, usual)
