"""Sizes the probes' buffers from the caches."""

from collections.abc import Iterable
from typing import NamedTuple

from hwcfg._core import Cache, Memory

LEVELS = {"l1d": "l1", "l2": "l2", "l3": "l3", "l4": "l4"}
_KIB, _MIB = 2**10, 2**20
# Assumed, and flagged, where a level is not reported: the sizes of AMD's Zen 4 (2022).
_TYPICAL_BYTES = {"l1": 32 * _KIB, "l2": _MIB, "l3": 32 * _MIB}


class Buffer(NamedTuple):
    size: int
    flags: tuple[str, ...] = ()


def by_level(caches: Iterable[Cache]) -> dict[str, list[Cache]]:
    """The data and unified caches under "l1" to "l4", smallest first."""
    ordered = sorted(caches, key=lambda cache: cache.size_bytes)
    found = {level: [c for c in ordered if c.kind == kind] for kind, level in LEVELS.items()}
    return {level: caches for level, caches in found.items() if caches}


class Buffers:
    """Where cores differ, a buffer fits the least cache of its level and overflows the largest of
    the level before, so that it means the same on any core."""

    def __init__(self, caches: Iterable[Cache], memory: Memory, *, fast: bool) -> None:
        self._levels = by_level(caches)
        self._fast = fast
        shares = ((memory.usable_bytes, 4), (memory.usable_available_bytes, 2))
        self._cap = min((size // part for size, part in shares if size is not None), default=2**30)
        line = max((c.line_bytes or 0 for c in self._levels.get("l1", ())), default=0)
        self.line = line if line in (32, 128, 256) else 64

    def _sizes(self, level: str) -> list[int]:
        return [c.size_bytes for c in self._levels.get(level, ())] or [_TYPICAL_BYTES[level]]

    def _capped(self, size: int, *, assumed: bool) -> Buffer:
        holds = {"assumed_cache": assumed, "memory_capped": size > self._cap}
        whole = max(min(size, self._cap) // _KIB, 4) * _KIB
        return Buffer(whole, tuple(flag for flag, true in holds.items() if true))

    def cache(self, level: str) -> Buffer:
        own = self._sizes(level)[0]
        if level == "l1":
            size = own // 2
        else:
            inner = self._sizes("l1" if level == "l2" else "l2")[-1]
            # Other cores and tenants use the L3 too, so less of it is counted on.
            share = own // (2 if level == "l2" else 4)
            size = min(max(share, 4 * inner), inner + own // 2)
            if self._fast:
                size = max(size // 2, (size + 3 * inner) // 4, min(size * 3 // 4, 3 * inner))
        return self._capped(size, assumed=level not in self._levels)

    def chase(self, level: str) -> Buffer:
        """A pointer chase comes back to a line so seldom that on a shared host other tenants evict
        most of a large L3 buffer in between. It gets one that only just overflows the L2."""
        buffer = self.cache(level)
        return buffer._replace(size=min(buffer.size, 4 * self._sizes("l2")[-1]))

    def ram(self, threads: int = 1) -> Buffer:
        """Well past all the cache that `threads` cores can have between them."""
        reach = sum(
            max(c.size_bytes * min(c.instances or 1, threads) for c in caches)
            for level, caches in self._levels.items()
            if level != "l1"
        )
        if self._fast:
            size = max(3 * reach, min(4 * reach, 256 * _MIB), 64 * _MIB)
        else:
            size = max(4 * reach, min(8 * reach, 512 * _MIB), 128 * _MIB)
        if not reach:
            size *= 2
        return self._capped(size, assumed=not reach)
