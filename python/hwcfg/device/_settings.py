"""The environment variables that tune copies and reads, and their defaults."""

import os
import sys
from typing import NamedTuple

from hwcfg._machine import facts, launcher
from hwcfg._machine.share import cpu_share

# One core copies about 5 to 10 GB/s, and PCIe 5 carries about 55.
_MOST_COPY_THREADS = 12
# A thread that waits for the disk needs no CPU, and a disk needs many requests to stay busy.
_READ_THREADS = 32


class CopySettings(NamedTuple):
    threads: int
    chunk_bytes: int
    depth: int
    pool_keep_bytes: int  # -1 for a share of the GPU's memory

    @property
    def ring_bytes(self) -> int:
        """The pinned host memory of one GPU's ring."""
        return self.threads * self.depth * self.chunk_bytes


def _variable(name: str, default: int, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high):
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def _cpus() -> int:
    try:
        return cpu_share()
    except ValueError:  # a launcher's malformed variables are for launch() to report
        return facts.cpu().usable or 1


def for_copies() -> CopySettings:
    keep_mib = _variable("HWCFG_POOL_KEEP_MIB", -1, 0, 1 << 24)
    return CopySettings(
        threads=_variable("HWCFG_COPY_THREADS", min(_cpus(), _MOST_COPY_THREADS), 1, 64),
        chunk_bytes=_variable("HWCFG_COPY_CHUNK_KIB", 4096, 4, 256 << 10) << 10,
        depth=_variable("HWCFG_COPY_DEPTH", 2, 1, 16),
        pool_keep_bytes=max(keep_mib << 20, -1),
    )


def read_threads() -> int:
    return _variable("HWCFG_READ_THREADS", _READ_THREADS, 1, 64)


def _may_share_node() -> bool:
    """Whether other ranks may run on this node, and so read the same files."""
    try:
        rank = launcher.this_rank()
    except ValueError:
        return True
    if rank.launcher is not None:
        return rank.local_world_size != 1
    # torch.multiprocessing.spawn starts ranks without setting any variable.
    processes = sys.modules.get("multiprocessing")
    return bool(processes and processes.parent_process())


def direct_io(suits_one_rank: bool) -> bool:
    """Several ranks read through the page cache, so that their node reads the disk once."""
    return bool(_variable("HWCFG_DIRECT_IO", suits_one_rank and not _may_share_node(), 0, 1))
