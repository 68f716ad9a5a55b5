"""Checks host memory before and during a read, to raise MemoryError before the OOM killer acts."""

import sys
from typing import NamedTuple

from hwcfg import _core, _tensor
from hwcfg._base.units import decimal_size
from hwcfg._machine import facts

# This much is kept free for the reader threads' stacks, for the delay in the kernel's memory
# counters, and for the chunks that other ranks are still reading.
_RESERVE_BYTES = 32 << 20
_BYTES_PER_PAGE_TABLE_BYTE = 512
# The reads in progress, with their page cache, may use this fraction (1/8) of the spare memory.
_SPARE_MEMORY_DIVISOR = 8
# The processes of a node cannot fill memory faster than this. The rate sets how long a reading of
# the available memory can be trusted.
_FASTEST_BYTES_PER_SECOND = 200e9
_SHORTEST_PAUSE_SECONDS = 0.001


def available() -> int | None:
    """Returns the bytes of host memory that a load may fill, or None if that is unknown.

    Linux kills a process that outgrows the available memory, so that is the limit there. Other
    systems swap, so their limit is the total usable memory.
    """
    memory = facts.memory()
    if sys.platform == "linux" and memory.usable_available_bytes is not None:
        return memory.usable_available_bytes
    return memory.usable_bytes


class MemoryDemand(NamedTuple):
    """`size` bytes of host memory that a load is about to fill. Errors mention `path`."""

    path: str
    size: int
    remedy: str = (
        "or load fewer weights at once: pass a function as target to skip some, or stream them "
        "with open_weights"
    )

    def _bytes_needed(self, done: int) -> int:
        left = self.size - done
        return left + left // _BYTES_PER_PAGE_TABLE_BYTE + min(self.size, _RESERVE_BYTES)

    def _memory_error(self, room: int, when: str) -> MemoryError:
        return MemoryError(
            f"{self.path}: the weights need {decimal_size(self._bytes_needed(0))} of host memory, "
            f"and {when} room for {decimal_size(room)}. Raise the memory limit, {self.remedy}"
        )

    def check(self) -> int:
        """Raises MemoryError if the load does not fit. Returns how many threads may read.

        Each reader thread uses some memory of its own, so fewer may run when little is spare.
        """
        room = available() if self.size else None
        if room is None:
            return sys.maxsize
        if room < self._bytes_needed(0):
            raise self._memory_error(room, "this process has")
        return max(
            (room - self._bytes_needed(0)) // _SPARE_MEMORY_DIVISOR // _tensor.LARGEST_HOST_CHUNK, 1
        )

    def throttle(self, progress: _tensor.Progress) -> float:
        """Lets the readers read a little more, and returns the seconds until the next call is due.

        Other processes may be loading too, and each sees only the memory that the others have
        filled so far. So each advances in steps that shrink with the spare memory, and none can
        exceed the limit between two checks. Raises MemoryError once the rest of the load no longer
        fits.
        """
        done = progress.bytes_done()
        # Limits on address space do not count here, as the buffers are already mapped.
        room = _core.resident_available(None) if sys.platform == "linux" else None
        if room is None or done >= self.size:
            progress.set_limit(0)
            return float("inf")
        spare = room - self._bytes_needed(done)
        if spare < 0:
            when = "other ranks or programs took memory during the load, which left"
            raise self._memory_error(room + done, when)
        progress.set_limit(done + max(spare // _SPARE_MEMORY_DIVISOR, _tensor.READ_STEP))
        return max(spare / _FASTEST_BYTES_PER_SECOND, _SHORTEST_PAUSE_SECONDS)
