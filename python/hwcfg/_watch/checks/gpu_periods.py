"""Cuts the time in which a job used its GPUs into periods, and decides when a symptom is steady."""

from collections.abc import Callable, Sequence

from hwcfg._base.printable import escaped
from hwcfg._watch.checks.windows import Window, seconds_in, windows_at
from hwcfg._watch.record import Gpu, Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import GpuUsage, Sample
from hwcfg._watch.usage import gpu_utilization

# Below this use a GPU has no work, and from the second on it is at full work.
IDLE, _BUSY = 0.02, 0.6
# Start-up, compiling or saving a checkpoint can leave a GPU with no work for this long.
LONGEST_PAUSE_SECONDS = 15 * 60
_MAX_PERIODS, _SHORTEST_PERIOD_SECONDS = 48, 5
_COMPILERS = frozenset(("cc1", "cc1plus", "nvcc", "cicc", "ptxas", "hipcc", "ninja"))


class Period(Window):
    """A window, as the GPUs' readings show it."""

    def use(self, gpu: int) -> float | None:
        """Returns the fraction in which a kernel ran, or None unless most of it was measured."""
        before, after = usage_in(self.first, gpu), usage_in(self.last, gpu)
        is_measured = after.measured_ms - before.measured_ms >= 500 * self.seconds
        return gpu_utilization(before, after) if is_measured else None

    def fills_memory(self, gpu: int) -> bool:
        """Whether the GPU's peak memory rose by over 2%, as it does while a model is loaded."""
        before, after = usage_in(self.first, gpu), usage_in(self.last, gpu)
        return (after.peak_memory_bytes or 0) > 1.02 * (before.peak_memory_bytes or 0)


def usage_in(sample: Sample, gpu: int) -> GpuUsage:
    for usage in sample.gpus:
        if usage.gpu == gpu:
            return usage
    return GpuUsage(gpu)


def gpu_label(gpu: Gpu) -> str:
    return f"GPU {gpu.gpu} ({escaped(gpu.pci_bus_id[:24])})" if gpu.pci_bus_id else f"GPU {gpu.gpu}"


def ranks_on(record: Record, roles: Roles, gpu: Gpu) -> tuple[int, ...]:
    """Returns the ranks that work on a GPU. Every rank may have a stray context on the first."""
    ranks = roles.ranks_of(*gpu.processes)
    others = (p for other in record.gpus.values() if other is not gpu for p in other.processes)
    elsewhere = roles.ranks_of(*others)
    return tuple(rank for rank in ranks if rank not in elsewhere) or ranks


def time_in_use(record: Record, gpus: Sequence[Gpu]) -> Period:
    """Returns the time from when the job had begun to use all of `gpus` until it left one."""
    stop = record.samples[-1].time
    for gpu in gpus:
        if gpu.processes and all(process in record.exits for process in gpu.processes):
            stop = min(stop, max(record.exits[process].time for process in gpu.processes))
    start = min(max(gpu.used_since or 0 for gpu in gpus), stop)
    return Period(record.sample_at(start), record.sample_at(stop))


def enough_seconds(record: Record) -> float:
    """The least evidence for a finding about speed. A running job may still be starting."""
    return 60 if record.is_growing else 15


def _periods(record: Record, span: Period) -> list[Period]:
    count = max(min(int(span.seconds / _SHORTEST_PERIOD_SECONDS), _MAX_PERIODS), 1)
    times = (span.first.time + span.seconds * i / count for i in range(count))
    return [*map(Period._make, windows_at(record, (*times, span.last.time)))]


def _after_start_up(record: Record, periods: list[Period], gpu: int) -> list[Period]:
    """Leaves out the periods in which the job was loading or compiling its model."""
    limit = periods[0].first.time + LONGEST_PAUSE_SECONDS if periods else 0
    compiles = [p.time for p in record.processes.values() if p.name in _COMPILERS]

    def is_starting(period: Period) -> bool:
        start, stop = period.first.time, period.last.time
        return start < limit and (
            period.fills_memory(gpu) or any(start <= time <= stop for time in compiles)
        )

    return [period for period in periods if not is_starting(period)]


def steady_periods(
    record: Record, span: Period, gpu: int, shows: Callable[[Period], bool]
) -> list[Period]:
    """Returns the periods that show a symptom of `gpu`, or none if a sound job could explain them.

    They must make up half of `span`, which an evaluation or a checkpoint does not.
    """
    everything = _periods(record, span)
    periods = [period for period in _after_start_up(record, everything, gpu) if shows(period)]
    # A symptom that ended early in the run, and never came back, belonged to the start-up.
    if periods and periods[-1].last.time - span.first.time < LONGEST_PAUSE_SECONDS:
        since = Period(periods[-1].last, span.last)
        before = Period(span.first, periods[0].first)
        has_ended = since.seconds >= 2 * _SHORTEST_PERIOD_SECONDS and (since.use(gpu) or 0) >= _BUSY
        if has_ended and (before.use(gpu) or 0) < _BUSY:
            return []
    # A GPU with no work at all is a symptom only once no pause could explain it.
    working = [period for period in periods if (period.use(gpu) or 0) >= IDLE]
    if seconds_in(periods) - seconds_in(working) < LONGEST_PAUSE_SECONDS:
        periods = working
    return periods if seconds_in(periods) >= max(enough_seconds(record), span.seconds / 2) else []


def mean_use(periods: Sequence[Period], gpu: int) -> float:
    return sum((period.use(gpu) or 0) * period.seconds for period in periods) / seconds_in(periods)
