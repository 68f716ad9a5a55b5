"""Slurm's short form for a list of hosts, as in "gpu[098-099,104],rack[1-2]n[1-4]"."""

import itertools
import re
from collections.abc import Iterator

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
# Hosts are parted by commas or spaces, and a host's name may hold several lists of ranges.
_ENTRY = re.compile(rf"[,\s]*((?:[^][,\s]|\[{_RANGE}(?:,{_RANGE})*\])+)(?:[,\s]|$)")
_MOST_HOSTS = 1 << 17  # more than any cluster has


def _expanded(entry: str) -> Iterator[str]:
    """A range's first number is written with all its leading zeros."""
    before, _, rest = entry.partition("[")
    if not rest:
        yield entry
        return
    ranges, _, after = rest.partition("]")
    for item in ranges.split(","):
        low, _, high = item.partition("-")
        for number in range(int(low), int(high or low) + 1):
            yield from (f"{before}{number:0{len(low)}}{end}" for end in _expanded(after))


def each_host(hosts: str) -> Iterator[str]:
    """The hosts that `scontrol show hostnames` prints, up to the first entry that is garbled."""
    at = 0
    while entry := _ENTRY.match(hosts, at):
        yield from itertools.islice(_expanded(entry[1]), _MOST_HOSTS)
        at = entry.end()


def first_host(hosts: str) -> str | None:
    """None if the list does not begin with a host."""
    return next(each_host(hosts), None)
