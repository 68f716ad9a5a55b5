"""How many of a checkpoint's files may be open at once under `ulimit -n`."""

import os
import sys

if sys.platform != "win32":
    import resource

_DESCRIPTORS_PER_FILE = 2  # one for direct I/O and one for reads through the page cache
_RESERVED_DESCRIPTORS = 4  # for other work, such as reading the memory limit during a load


def _limit_and_unused() -> tuple[int, int]:
    """Returns the limit on file descriptors, and how many more this process can open."""
    if sys.platform == "win32":
        return sys.maxsize, sys.maxsize
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize, sys.maxsize
    try:
        return limit, limit - len(os.listdir("/dev/fd"))
    except OSError:  # no descriptor is left for the listing, or /proc is not mounted
        return limit, 0


def max_files_kept_open() -> int:
    """Returns how many checkpoint files may stay open.

    Half of the limit is left for the user's program, and for files that are reopened for each read.
    """
    limit, unused = _limit_and_unused()
    return max(unused - limit // 2, 0) // _DESCRIPTORS_PER_FILE


def max_reopening_threads() -> int:
    """Returns how many threads can each reopen a file for one read at the same time."""
    return max((_limit_and_unused()[1] - _RESERVED_DESCRIPTORS) // _DESCRIPTORS_PER_FILE, 1)
