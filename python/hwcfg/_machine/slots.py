"""A batch job's hosts in the scheduler's order, and how many slots the job has on each."""

import os

from hwcfg._machine.rank import is_number, text_of

Slots = dict[str, int]
# A job of 5,000 nodes with a line for each of 200 slots stays below this.
_MOST_CHARACTERS = 64 << 20


def _added_up(rows: list[list[str]]) -> Slots:
    """Each row is a host, and its slots if they are not 1. A garbled list counts as none."""
    slots: Slots = {}
    for host, count, *_ in ([*row, "1"] for row in rows if row):
        if not is_number(count):
            return {}
        slots[host] = slots.get(host, 0) + int(count)
    return slots


def in_file(variable: str) -> Slots:
    """From the file that a variable names. Often only the job's first host has it."""
    path = text_of(variable)
    if not os.path.isfile(path):
        return {}
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return _added_up([line.split() for line in file.read(_MOST_CHARACTERS).splitlines()])
    except OSError:
        return {}


def of_lsf() -> Slots:
    """LSB_MCPU_HOSTS looks like "batch1 1 a01n01 42 a01n02 42"."""
    words = text_of("LSB_MCPU_HOSTS").split()
    pairs = [words[at : at + 2] for at in range(0, len(words), 2)]
    return _added_up(pairs) or in_file("LSB_DJOB_RANKFILE")


def _host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else text_of("COMPUTERNAME")


def this_host(hosts: list[str]) -> str | None:
    """This host as the list spells it. Either side may give the name with its domain."""
    own = _host_name().lower()
    for host in hosts:
        name = host.lower()
        if own == name or own.startswith(f"{name}.") or name.startswith(f"{own}."):
            return host
    return None


def here(slots: Slots) -> int:
    """This host's slots. Under a name that is not listed, as in a container, the least of any."""
    host = this_host([*slots])
    return slots[host] if host else min(slots.values(), default=0)
