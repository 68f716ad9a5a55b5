"""Reads a batch job's hosts, in the scheduler's order, with the number of slots on each."""

import os

from hwcfg._machine.rank import env_text, is_number

Slots = dict[str, int]
# A job of 5,000 nodes with a line for each of 200 slots stays below this.
_MAX_CHARACTERS = 64 << 20


def _sum_by_host(rows: list[list[str]]) -> Slots:
    """Each row is a host and a slot count, which defaults to 1. A malformed count gives {}."""
    slots: Slots = {}
    for host, count, *_ in ([*row, "1"] for row in rows if row):
        if not is_number(count):
            return {}
        slots[host] = slots.get(host, 0) + int(count)
    return slots


def from_file(variable: str) -> Slots:
    """Reads the host file that a variable names. Often it exists only on the job's first host."""
    path = env_text(variable)
    if not os.path.isfile(path):
        return {}
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return _sum_by_host([line.split() for line in file.read(_MAX_CHARACTERS).splitlines()])
    except OSError:
        return {}


def from_lsf() -> Slots:
    """LSB_MCPU_HOSTS looks like "batch1 1 a01n01 42 a01n02 42"."""
    words = env_text("LSB_MCPU_HOSTS").split()
    pairs = [words[at : at + 2] for at in range(0, len(words), 2)]
    return _sum_by_host(pairs) or from_file("LSB_DJOB_RANKFILE")


def _host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else env_text("COMPUTERNAME")


def this_host(hosts: list[str]) -> str | None:
    """Returns this host's entry in `hosts`. Either name may include the domain."""
    own = _host_name().lower()
    for host in hosts:
        name = host.lower()
        if own == name or own.startswith(f"{name}.") or name.startswith(f"{own}."):
            return host
    return None


def on_this_host(slots: Slots) -> int:
    """Returns this host's slots, or the smallest count if it is unlisted, as in a container."""
    host = this_host([*slots])
    return slots[host] if host else min(slots.values(), default=0)
