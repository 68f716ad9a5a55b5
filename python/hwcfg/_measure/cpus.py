"""Chooses the CPUs that probe threads are pinned to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import TypeVar

from hwcfg._machine.host import CpuLocation

UNPINNED = -1
_T = TypeVar("_T")


def _evenly_spaced(items: Sequence[_T], count: int) -> list[_T]:
    if count >= len(items):
        return list(items)
    return [items[i * len(items) // count] for i in range(count)]


class CpuPicker:
    """Picks CPUs from the process's affinity mask.

    It prefers performance cores, then efficiency cores, and uses their SMT siblings last.
    """

    def __init__(self, locations: Iterable[CpuLocation]) -> None:
        threads_seen_on_core: Counter[int] = Counter()
        # A tier's key is the CPU's position among its core's threads, then whether that core is an
        # efficiency core. Sorting the keys gives the order of preference.
        tiers: dict[tuple[int, bool], list[int]] = {}
        for location in sorted(locations, key=lambda at: (at.package or 0, at.node or 0, at.cpu)):
            core = location.cpu if location.core is None else location.core
            tier = threads_seen_on_core[core], location.efficiency
            tiers.setdefault(tier, []).append(location.cpu)
            threads_seen_on_core[core] += 1
        self._tiers = [tiers[tier] for tier in sorted(tiers)] or [[UNPINNED]]
        self._one_cpu_per_core = tiers.get((0, False), []) + tiers.get((0, True), [])
        self.performance_cores = len(tiers.get((0, False), ()))

    def adjacent_pair(self) -> list[int]:
        """Returns the first two preferred CPUs, or one CPU twice if there is no other."""
        return list(islice(cycle(cpu for tier in self._tiers for cpu in tier), 2))

    def spread_out(self, threads: int) -> list[int]:
        """Returns a CPU for each thread, spaced to reach the most caches and memory channels."""
        chosen: list[int] = []
        for tier in self._tiers:
            chosen += _evenly_spaced(tier, threads - len(chosen))
        return list(islice(cycle(chosen), threads))

    def sample_cores(self, count: int) -> list[int]:
        """Returns up to `count` cores from all over the machine.

        They are picked as adjacent pairs, so that the sample has both near and distant cores.
        """
        cores = self._one_cpu_per_core
        if len(cores) < 2:
            cores = self.adjacent_pair()
        if len(cores) <= count:
            return sorted(set(cores))
        starts = _evenly_spaced(range(len(cores) - 1), count // 2)
        return sorted({cores[start + offset] for start in starts for offset in (0, 1)})
