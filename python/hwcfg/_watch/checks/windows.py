"""Cuts a run into windows, and gives the rates of the running totals in each."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hwcfg._watch.record import Gpu, Record
from hwcfg._watch.sample import ProcessUsage, Sample
from hwcfg._watch.usage import gpu_utilization

_WINDOWS, _SHORTEST_WINDOW = 12, 2.5
# What was only glimpsed in each window must have been seen in this many.
LEAST_WINDOWS = 4
# While the job runs it may still be starting up, so a slowness has to last longer to count.
_SECONDS_WHILE_RUNNING, _SECONDS_AFTERWARDS = 60, 10
# A slowness that lasts this long counts even if it is not half of the run.
LONG_SECONDS = 1800


class Window(NamedTuple):
    """The time between two samples."""

    first: Sample
    last: Sample

    @property
    def seconds(self) -> float:
        return self.last.time - self.first.time

    def rise(self, field: str) -> int:
        """Returns how much a running total of `System` rose, or 0 if that is unknown."""
        before, after = getattr(self.first.system, field), getattr(self.last.system, field)
        return 0 if before is None or after is None else max(after - before, 0)

    def gpu_utilization(self, gpus: Iterable[int]) -> float | None:
        """Returns the use of the busiest of those GPUs, if that of any is known."""
        before, wanted = {reading.gpu: reading for reading in self.first.gpus}, set(gpus)
        uses = [
            gpu_utilization(before[reading.gpu], reading)
            for reading in self.last.gpus
            if reading.gpu in wanted and reading.gpu in before
        ]
        return max((use for use in uses if use is not None), default=None)


class Activity(NamedTuple):
    """What a process did per second of a window. The first five fields are times in seconds."""

    cpu: float
    wait: float
    main_thread: float
    disk_wait: float
    other_wait: float
    faults: float
    read_bytes: float
    written_bytes: float


def activity_of(record: Record, window: Window, process: int) -> Activity | None:
    """Returns None unless the process lived at the window's end, and for some time before."""
    after, before = window.last.processes.get(process), window.first.processes.get(process)
    entry, seconds = record.processes.get(process), window.seconds
    if not before and entry:
        before, seconds = ProcessUsage(process), window.last.time - entry.time
    if not after or not before or seconds < min(window.seconds, 1) or seconds <= 0:
        return None
    ms = 1000 * seconds
    return Activity(
        (after.cpu_ms - before.cpu_ms) / ms,
        (after.wait_ms - before.wait_ms) / ms,
        (after.main_thread_ms - before.main_thread_ms) / ms,
        (after.disk_wait_ms - before.disk_wait_ms) / ms,
        (after.other_wait_ms - before.other_wait_ms) / ms,
        (after.faults - before.faults) / seconds,
        (after.read_bytes - before.read_bytes) / seconds,
        (after.written_bytes - before.written_bytes) / seconds,
    )


def windows_of(record: Record) -> list[Window]:
    """Returns a dozen windows that cover the run. In a long run the last two are shorter."""
    stop = record.samples[-1].time
    count = max(min(_WINDOWS, int(stop / _SHORTEST_WINDOW)), 1)
    times = [stop * index / count for index in range(count)]
    times += [stop - age for age in (LONG_SECONDS, LONG_SECONDS / 2, 0) if age < stop / count]
    return windows_at(record, times)


def windows_at(record: Record, times: Iterable[float]) -> list[Window]:
    """Returns the windows between the samples at those times, without any that would be empty."""
    samples = {sample.time: sample for sample in map(record.sample_at, times)}
    return [Window(*pair) for pair in itertools.pairwise(samples.values())]


def mean(values: Iterable[float]) -> float:
    """The module statistics would add a tenth to the watcher's memory."""
    listed = list(values)
    return sum(listed) / len(listed)


def seconds_in(windows: Iterable[Window]) -> float:
    return sum(window.seconds for window in windows)


def total_rise(windows: Sequence[Window], field: str) -> int:
    return sum(window.rise(field) for window in windows)


def is_lasting(record: Record, seconds: float, of_seconds: float) -> bool:
    """Whether a slowness is the rule, and not a phase such as start-up or an evaluation."""
    least = _SECONDS_WHILE_RUNNING if record.is_growing else _SECONDS_AFTERWARDS
    return seconds >= max(least, min(of_seconds / 2, LONG_SECONDS))


def could_be_lasting(record: Record) -> bool:
    return is_lasting(record, record.seconds, 0)


def used_gpus(record: Record) -> list[Gpu]:
    return [gpu for _, gpu in sorted(record.gpus.items()) if gpu.used_since is not None]


def gpus_in_use(record: Record) -> list[int]:
    return [gpu.gpu for gpu in used_gpus(record)]
