"""Drops old samples, so that a record has about the same size however long its job runs."""

import math
from collections.abc import Callable

from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import Sample
from hwcfg._watch.status import SIGPIPE, SIGTERM, signal_of
from hwcfg._watch.usage import memory_use

FULL_SECONDS = 300
_RECENT_SECONDS, _RECENT_SPACING = 3600, 32
_OLD_PAIRS = 256
_KEPT_DEATHS, _KEPT_EXITS, _KEPT_EVENTS = 20, 400, 2000


def _spacing(age: float, total_seconds: float) -> int:
    """Returns a power of two, so that a sample that is kept later was also kept before."""
    old_spacing: int = 2 ** math.ceil(math.log2(max(total_seconds / _OLD_PAIRS, 4)))
    return min(old_spacing, _RECENT_SPACING) if age < _RECENT_SECONDS else old_spacing


def _regular_times(record: Record) -> set[float]:
    """Keeps two successive samples in each interval, since some checks need a short look too."""
    now, counts, times = record.samples[-1].time, dict[tuple[int, float], int](), set()
    for sample in record.samples:
        spacing = _spacing(now - sample.time, now)
        interval = (spacing, sample.time // spacing)
        counts[interval] = counts.get(interval, 0) + 1
        if now - sample.time <= FULL_SECONDS or counts[interval] <= 2:
            times.add(sample.time)
    return times


def _peak_times(record: Record) -> set[float]:
    """Keeps the samples in which the job came nearest to each limit."""

    def memory(scope: str) -> Callable[[Sample], float]:
        return lambda sample: use.fraction if (use := memory_use(sample.system, scope)) else 0

    def shortage(disk: int) -> Callable[[Sample], float]:
        return lambda s: next((-d.free_bytes for d in s.disks if d.disk == disk), -math.inf)

    measures = (
        memory("cgroup"),
        memory("host"),
        lambda sample: sample.system.job_bytes,
        lambda sample: sample.system.open_files_percent,
        *map(shortage, record.disks),
    )
    return {max(record.samples, key=measure).time for measure in measures}


def _first_and_last(items: list[int], count: int) -> list[int]:
    return items if len(items) <= count else items[: count // 2] + items[-count // 2 :]


def thin(record: Record) -> None:
    """Keeps the last minutes in full, the peaks, the seconds before deaths, and an even spread."""
    if not record.samples:
        return
    ended = sorted(record.exits, key=lambda process: record.exits[process].time)
    # A DataLoader ends its workers with SIGTERM, and a pipeline its writers with SIGPIPE.
    deaths = [p for p in ended if signal_of(record.exits[p].status) not in (None, SIGPIPE, SIGTERM)]
    roles = Roles(record)
    deaths = _first_and_last([*filter(roles.is_essential, deaths)], _KEPT_DEATHS) + _first_and_last(
        [process for process in deaths if not roles.is_essential(process)], _KEPT_DEATHS // 2
    )
    times = _regular_times(record) | _peak_times(record)
    for time in (record.exits[process].time for process in deaths):
        times.update(sample.time for sample in record.samples_between(time - 6, time + 2))
    record.samples = [sample for sample in record.samples if sample.time in times]

    kept = {*(record.processes.keys() - record.exits.keys()), *deaths, *ended[-_KEPT_EXITS:]}
    for process in sorted(record.processes, reverse=True):
        if process in kept and (parent := record.processes[process].parent) is not None:
            kept.add(parent)
    record.processes = {key: value for key, value in record.processes.items() if key in kept}
    record.exits = {key: value for key, value in record.exits.items() if key in kept}
    events = _first_and_last(list(range(len(record.events))), _KEPT_EVENTS)
    record.events = [record.events[index] for index in events]
