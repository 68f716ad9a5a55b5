"""Slurm's short form for a list of hosts, as in "gpu[098-099,104],rack[1-2]n[1-4]"."""

import re

_RANGE = r"[0-9]+(?:-[0-9]+)?"
# Hosts are parted by commas or spaces, and a host's name may hold several lists of ranges.
_FIRST_ENTRY = re.compile(rf"[,\s]*((?:[^][,\s]|\[{_RANGE}(?:,{_RANGE})*\])+)(?:[,\s]|$)")
_RANGES = re.compile(r"\[([0-9]+)[^]]*\]")


def first_host(hosts: str) -> str | None:
    """The first line of `scontrol show hostnames`, or None if the list does not begin with a host.

    A range's first number is written with all its leading zeros, so nothing needs expanding.
    """
    entry = _FIRST_ENTRY.match(hosts)
    return _RANGES.sub(r"\1", entry[1]) if entry else None
