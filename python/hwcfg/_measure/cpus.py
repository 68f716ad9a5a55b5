"""Chooses the CPUs that probe threads are pinned to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import TypeVar

from hwcfg._machine.host import CpuLocation

UNPINNED = -1
_T = TypeVar("_T")


def evenly(items: Sequence[_T], count: int) -> list[_T]:
    if count >= len(items):
        return list(items)
    return [items[i * len(items) // count] for i in range(count)]


class Cpus:
    """The affinity in tiers: performance cores, efficiency cores, then their SMT siblings."""

    def __init__(self, places: Iterable[CpuLocation]) -> None:
        siblings: Counter[int] = Counter()
        tiers: dict[tuple[int, bool], list[int]] = {}
        for place in sorted(places, key=lambda p: (p.package or 0, p.node or 0, p.cpu)):
            core = place.cpu if place.core is None else place.core
            tiers.setdefault((siblings[core], place.efficiency), []).append(place.cpu)
            siblings[core] += 1
        self._tiers = [tiers[rank] for rank in sorted(tiers)] or [[UNPINNED]]
        self._cores = tiers.get((0, False), []) + tiers.get((0, True), [])

    def neighbours(self) -> list[int]:
        """Two of the best cores, side by side; one CPU twice if there is no other."""
        return list(islice(cycle(cpu for tier in self._tiers for cpu in tier), 2))

    def spread(self, threads: int) -> list[int]:
        """The best CPUs, far apart, to reach as many caches and memory channels as possible."""
        chosen: list[int] = []
        for tier in self._tiers:
            chosen += evenly(tier, threads - len(chosen))
        return list(islice(cycle(chosen), threads))

    def sample(self, count: int) -> list[int]:
        """Up to `count` cores from all over the machine, in pairs so that near ones show too."""
        cores = self._cores if len(self._cores) > 1 else self.neighbours()
        if len(cores) <= count:
            return sorted(set(cores))
        starts = evenly(range(len(cores) - 1), count // 2)
        return sorted({cores[start + step] for start in starts for step in (0, 1)})
