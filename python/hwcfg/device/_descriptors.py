"""How many of a checkpoint's files may be open at once under `ulimit -n`."""

import os
import sys

if sys.platform != "win32":
    import resource

_PER_FILE = 2  # one for direct reads and one for the page cache
_FOR_OTHER_WORK = 4  # such as reading the memory limit during a load


def _limit_and_unused() -> tuple[int, int]:
    if sys.platform == "win32":
        return sys.maxsize, sys.maxsize
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize, sys.maxsize
    try:
        return limit, limit - len(os.listdir("/dev/fd"))
    except OSError:  # none is left to list them with, or /proc is not mounted
        return limit, 0


def files_to_keep_open() -> int:
    """Half of the limit is left for the program, and for files that are opened for each read."""
    limit, unused = _limit_and_unused()
    return max(unused - limit // 2, 0) // _PER_FILE


def files_to_open_briefly() -> int:
    """How many threads may each open a file for one read."""
    return max((_limit_and_unused()[1] - _FOR_OTHER_WORK) // _PER_FILE, 1)
