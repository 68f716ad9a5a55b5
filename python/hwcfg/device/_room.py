"""The host's memory before and during a read, so that a load is refused and never killed."""

import sys
from typing import NamedTuple

from hwcfg import _core, _tensor
from hwcfg._base.units import decimal_size
from hwcfg._machine import facts

# Kept free for the readers' stacks, the lag of the kernel's counters and other ranks' last chunks.
_RESERVE_BYTES = 32 << 20
_BYTES_PER_PAGE_TABLE_BYTE = 512
# The reads under way, with their page cache, may take one of this many parts of the spare memory.
_SPARE_PARTS = 8
# No node's processes fill memory faster than this, so a look at the room holds for a known time.
_FASTEST_BYTES_PER_SECOND = 200e9
_SHORTEST_PAUSE_SECONDS = 0.001


def available() -> int | None:
    """Linux kills a process that outgrows what is available. The others page, up to a point."""
    memory = facts.memory()
    if sys.platform == "linux" and memory.usable_available_bytes is not None:
        return memory.usable_available_bytes
    return memory.usable_bytes


class Demand(NamedTuple):
    """Memory that is about to be filled, and the path that an error names for it."""

    path: str
    size: int

    def _needed(self, done: int) -> int:
        left = self.size - done
        return left + left // _BYTES_PER_PAGE_TABLE_BYTE + min(self.size, _RESERVE_BYTES)

    def _refusal(self, room: int, when: str) -> MemoryError:
        return MemoryError(
            f"{self.path}: the weights need {decimal_size(self._needed(0))} of host memory, and "
            f"{when} room for {decimal_size(room)}. Raise the memory limit, or hold fewer "
            "weights at once: skip some with a function as target, or stream them with open_weights"
        )

    def check(self) -> int:
        """How many threads the spare memory can serve. Raises MemoryError if there is none."""
        room = available() if self.size else None
        if room is None:
            return sys.maxsize
        if room < self._needed(0):
            raise self._refusal(room, "this process has")
        return max((room - self._needed(0)) // _SPARE_PARTS // _tensor.LARGEST_HOST_CHUNK, 1)

    def pace(self, progress: _tensor.Progress) -> float:
        """Lets the readers go a little further, and gives the seconds until it is due again.

        Other processes may be loading too, and each sees only what the others have filled so far.
        So all advance in steps that shrink with the spare memory, and none can overrun the limit
        between two looks. Raises MemoryError once the rest no longer fits.
        """
        done = progress.bytes_done()
        # Limits on address space do not count here, as the buffers are already mapped.
        room = _core.resident_available(None) if sys.platform == "linux" else None
        if room is None or done >= self.size:
            progress.set_limit(0)
            return float("inf")
        spare = room - self._needed(done)
        if spare < 0:
            when = "other ranks or programs took memory during the load, which left"
            raise self._refusal(room + done, when)
        progress.set_limit(done + max(spare // _SPARE_PARTS, _tensor.READ_STEP))
        return max(spare / _FASTEST_BYTES_PER_SECOND, _SHORTEST_PAUSE_SECONDS)
