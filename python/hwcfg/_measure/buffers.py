"""Chooses each probe's buffer size from the machine's cache sizes."""

from collections.abc import Iterable
from typing import NamedTuple

from hwcfg._core import Cache, Memory

LEVEL_OF_CACHE_KIND = {"l1d": "l1", "l2": "l2", "l3": "l3", "l4": "l4"}
_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
# The cache sizes of AMD's Zen 4 (2022), assumed for any level that the machine does not report.
_TYPICAL_BYTES = {"l1": 32 * _KIB, "l2": _MIB, "l3": 32 * _MIB}


class Buffer(NamedTuple):
    """A size in bytes, and the flags to put on any measurement that uses the buffer."""

    size: int
    flags: tuple[str, ...] = ()


def caches_by_level(caches: Iterable[Cache]) -> dict[str, list[Cache]]:
    """Groups the data and unified caches by level ("l1" to "l4"), smallest first in each level."""
    levels = {}
    smallest_first = sorted(caches, key=lambda cache: cache.size_bytes)
    for kind, level in LEVEL_OF_CACHE_KIND.items():
        if matching := [cache for cache in smallest_first if cache.kind == kind]:
            levels[level] = matching
    return levels


def _largest_safe_buffer(memory: Memory) -> int:
    """Returns a quarter of the usable memory or half of the free memory, whichever is less."""
    limits = []
    if memory.usable_bytes is not None:
        limits.append(memory.usable_bytes // 4)
    if memory.usable_available_bytes is not None:
        limits.append(memory.usable_available_bytes // 2)
    return min(limits, default=_GIB)


class BufferSizer:
    """Sizes buffers so that each one is read from a single level of the memory hierarchy.

    The cores of a hybrid CPU have different caches. A buffer therefore fits in the smallest cache
    of its level and overflows the largest cache of the level before, so that it measures the same
    level on any core.
    """

    def __init__(self, caches: Iterable[Cache], memory: Memory, *, fast: bool) -> None:
        self._levels = caches_by_level(caches)
        self._fast = fast
        self._max_bytes = _largest_safe_buffer(memory)
        reported = max((cache.line_bytes or 0 for cache in self._levels.get("l1", ())), default=0)
        self.line_bytes = reported if reported in (32, 128, 256) else 64

    def _cache_sizes(self, level: str) -> list[int]:
        sizes = [cache.size_bytes for cache in self._levels.get(level, ())]
        return sizes or [_TYPICAL_BYTES[level]]

    def _within_memory_limit(self, size: int, *, assumed_cache: bool) -> Buffer:
        flags = []
        if assumed_cache:
            flags.append("assumed_cache")
        if size > self._max_bytes:
            flags.append("memory_capped")
        whole_kib = max(min(size, self._max_bytes) // _KIB, 4)
        return Buffer(whole_kib * _KIB, tuple(flags))

    def for_cache(self, level: str) -> Buffer:
        """Returns the buffer for measuring the bandwidth of "l1", "l2" or "l3"."""
        capacity = self._cache_sizes(level)[0]
        if level == "l1":
            size = capacity // 2
        else:
            inner = self._cache_sizes("l1" if level == "l2" else "l2")[-1]
            # Other cores and tenants use the L3 too, so the probe relies on less of it.
            share = capacity // (2 if level == "l2" else 4)
            size = min(max(share, 4 * inner), inner + capacity // 2)
            if self._fast:
                size = max(size // 2, (size + 3 * inner) // 4, min(size * 3 // 4, 3 * inner))
        return self._within_memory_limit(size, assumed_cache=level not in self._levels)

    def for_cache_latency(self, level: str) -> Buffer:
        """Returns the buffer for measuring a cache's latency, at most four times the L2's size.

        A pointer chase revisits each cache line so rarely that, on a shared host, other tenants
        would evict most of a larger L3 buffer between two visits.
        """
        buffer = self.for_cache(level)
        return buffer._replace(size=min(buffer.size, 4 * self._cache_sizes("l2")[-1]))

    def for_ram(self, threads: int = 1) -> Buffer:
        """Returns a buffer several times as large as all the caches that `threads` cores use."""
        cache_bytes = sum(
            max(cache.size_bytes * min(cache.instances or 1, threads) for cache in caches)
            for level, caches in self._levels.items()
            if level != "l1"
        )
        if self._fast:
            size = max(3 * cache_bytes, min(4 * cache_bytes, 256 * _MIB), 64 * _MIB)
        else:
            size = max(4 * cache_bytes, min(8 * cache_bytes, 512 * _MIB), 128 * _MIB)
        if not cache_bytes:
            size *= 2
        return self._within_memory_limit(size, assumed_cache=not cache_bytes)
