"""The environment variables that tune copies and reads, and their defaults."""

import os
import sys
from typing import NamedTuple

from hwcfg._machine import facts, launcher
from hwcfg._machine.share import cpu_share

# One core copies about 5 to 10 GB/s, and PCIe 5 carries about 55.
_MAX_DEFAULT_COPY_THREADS = 12
# A thread that waits for the disk needs no CPU, and a disk needs many requests to stay busy.
_READ_THREADS = 32


class CopySettings(NamedTuple):
    threads: int
    chunk_bytes: int
    depth: int
    pool_keep_bytes: int  # -1 selects the default, a fraction of the GPU's memory

    @property
    def ring_bytes(self) -> int:
        """The bytes of pinned host memory in one GPU's ring of staging buffers."""
        return self.threads * self.depth * self.chunk_bytes


def _int_from_env(name: str, default: int, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high):
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def _cpus_for_this_rank() -> int:
    try:
        return cpu_share()
    except ValueError:  # launch() reports malformed launcher variables, and copies ignore them
        return facts.cpu().usable or 1


def for_copies() -> CopySettings:
    keep_mib = _int_from_env("HWCFG_POOL_KEEP_MIB", -1, 0, 1 << 24)
    return CopySettings(
        threads=_int_from_env(
            "HWCFG_COPY_THREADS", min(_cpus_for_this_rank(), _MAX_DEFAULT_COPY_THREADS), 1, 64
        ),
        chunk_bytes=_int_from_env("HWCFG_COPY_CHUNK_KIB", 4096, 4, 256 << 10) << 10,
        depth=_int_from_env("HWCFG_COPY_DEPTH", 2, 1, 16),
        pool_keep_bytes=max(keep_mib << 20, -1),
    )


def read_threads() -> int:
    return _int_from_env("HWCFG_READ_THREADS", _READ_THREADS, 1, 64)


def _is_child_of_multiprocessing() -> bool:
    """torch.multiprocessing.spawn starts ranks without setting any variable."""
    processes = sys.modules.get("multiprocessing")
    return bool(processes and processes.parent_process())


def is_first_rank() -> bool:
    """Returns whether this process is known to be rank 0, or to be alone."""
    try:
        rank = launcher.this_rank()
    except ValueError:
        return False
    return not _is_child_of_multiprocessing() if rank.launcher is None else not rank.rank


def _may_share_node() -> bool:
    """Returns whether other ranks may be running on this node and reading the same files."""
    try:
        rank = launcher.this_rank()
    except ValueError:
        return True
    if rank.launcher is not None:
        return rank.local_world_size != 1
    return _is_child_of_multiprocessing()


def direct_io(preferred_when_alone: bool) -> bool:
    """Returns whether to read with direct I/O, which bypasses the page cache.

    HWCFG_DIRECT_IO decides if it is set. Otherwise ranks that share a node always use the page
    cache, so that the node reads the disk only once.
    """
    default = preferred_when_alone and not _may_share_node()
    return bool(_int_from_env("HWCFG_DIRECT_IO", default, 0, 1))
