"""Expands Slurm's compressed host lists, such as "gpu[098-099,104],rack[1-2]n[1-4]"."""

import itertools
import re
from collections.abc import Iterator

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
# Entries are separated by commas or spaces, and one entry may contain several bracketed ranges.
_ENTRY = re.compile(rf"[,\s]*((?:[^][,\s]|\[{_RANGE}(?:,{_RANGE})*\])+)(?:[,\s]|$)")
_MAX_HOSTS = 1 << 17  # more than any cluster has


def _expand(entry: str) -> Iterator[str]:
    """Yields an entry's hosts. Numbers are zero-padded to the width of their range's start."""
    before, _, rest = entry.partition("[")
    if not rest:
        yield entry
        return
    ranges, _, after = rest.partition("]")
    for item in ranges.split(","):
        low, _, high = item.partition("-")
        for number in range(int(low), int(high or low) + 1):
            yield from (f"{before}{number:0{len(low)}}{end}" for end in _expand(after))


def each_host(hosts: str) -> Iterator[str]:
    """Yields the hosts that `scontrol show hostnames` prints, stopping at a malformed entry."""
    at = 0
    while entry := _ENTRY.match(hosts, at):
        yield from itertools.islice(_expand(entry[1]), _MAX_HOSTS)
        at = entry.end()


def first_host(hosts: str) -> str | None:
    """Returns None if the list is empty or its first entry is malformed."""
    return next(each_host(hosts), None)
