"""Measures how memory grew before some moment, and says what it was that grew."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from hwcfg._base.units import binary_size, counted, duration
from hwcfg._watch.checks.windows import Window
from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import Sample, System
from hwcfg._watch.usage import MemoryUse, memory_use, nearest_limit

_PARTS, _SAMPLES_PER_PART = 6, 5
_LEAST_GROWTH = 8 << 20
_LOOK_BACK_SECONDS = 3600
_TIGHT = 0.8
# Gives the bytes whose growth is of interest.
Measure = Callable[[System], int | None]


class Growth(NamedTuple):
    """A steady rise of the memory in use during `window`, up to `use`."""

    window: Window
    use: MemoryUse
    bytes_per_second: float

    @property
    def seconds_left(self) -> float:
        return self.use.free_bytes / self.bytes_per_second


def limit_words(use: MemoryUse) -> str:
    size = binary_size(use.limit_bytes)
    return f"the cgroup's limit of {size}" if use.scope == "cgroup" else f"the host's {size}"


def steady_growth(
    record: Record, use: MemoryUse, measure: Measure, last: Sample, seconds: float
) -> Growth | None:
    """Returns the growth in the `seconds` up to `last`, if it went on through all of that time.

    Memory rises and falls with each step and each epoch, so the lowest use in each part of the time
    is compared with that in the part before.
    """
    lowest, step = list[int](), seconds / _PARTS
    for part in range(_PARTS):
        start = last.time - seconds + part * step
        samples = record.samples_between(start, start + step)
        some = samples[:: len(samples) // _SAMPLES_PER_PART + 1]
        sizes = [size for sample in some if (size := measure(sample.system)) is not None]
        if not sizes:
            return None
        lowest.append(min(sizes))
    rises = [after - before for before, after in itertools.pairwise(lowest)]
    typical = sorted(rises)[len(rises) // 2]
    if sum(rises) < _LEAST_GROWTH or typical <= 0 or min(rises) < 0.4 * typical:
        return None
    return Growth(Window(record.sample_at(last.time - seconds), last), use, typical / step)


def fullest_sample(record: Record, start: float, stop: float) -> Sample:
    """Returns the sample with the most memory in use, which is from before a job began to end."""

    def fullness(sample: Sample) -> float:
        use = nearest_limit(sample.system)
        # The host's use also moves with other programs, so it counts only when it is high.
        is_tight = use and (use.scope == "cgroup" or use.fraction >= _TIGHT)
        return use.used_bytes if use and is_tight else sample.system.job_bytes

    samples = record.samples_between(start, stop) or [record.sample_at(stop)]
    return max(reversed(samples), key=fullness)


def what_grew(record: Record, roles: Roles, scope: str, last: Sample) -> str:
    """Returns a sentence that names whatever grew most, or else whatever held most."""
    first = record.sample_at(max(last.time - _LOOK_BACK_SECONDS, last.time / 2))
    before, after = memory_use(first.system, scope), memory_use(last.system, scope)
    if not before or not after:
        return ""
    subject, start, stop = "the memory in use", before.used_bytes, after.used_bytes
    if (
        scope == "host"
        and after.fraction < _TIGHT
        and last.system.job_bytes > first.system.job_bytes
    ):
        subject, start, stop = "the job's memory", first.system.job_bytes, last.system.job_bytes
    if stop - start >= max(stop // 20, _LEAST_GROWTH):
        name, size = _largest_part(roles, first, last, stop - start)
        return (
            f"In {duration(last.time - first.time)} {subject} grew from {binary_size(start)} to "
            f"{binary_size(stop)}, and {binary_size(size)} of the growth was in {name}."
        )
    name, size = _largest_part(roles, None, last, after.used_bytes)
    return f"Of the {binary_size(after.used_bytes)} in use, {binary_size(size)} was in {name}."


def _largest_part(roles: Roles, first: Sample | None, last: Sample, total: int) -> tuple[str, int]:
    """Splits the growth since `first`, or all the memory, among those who could hold it."""
    earlier = first.processes if first else {}
    parts: dict[str, int] = {}
    workers = trainers = worker_bytes = trainer_bytes = copied = 0
    for process, usage in last.processes.items():
        size = (usage.own_kib - (earlier[process].own_kib if process in earlier else 0)) << 10
        parts[roles.label(process)] = size
        if roles.is_worker(process):
            workers, worker_bytes = workers + 1, worker_bytes + size
            copied += usage.copied_kib << 10
        elif roles.is_trainer(process) and not roles.is_wrapper(process):
            trainers, trainer_bytes = trainers + 1, trainer_bytes + size
    # Processes of one kind are named together, unless one of them accounts for most of it.
    largest = max(parts.values(), default=0)
    if workers > 1 and worker_bytes > 1.5 * largest:
        is_copied = copied > worker_bytes / 2
        how = ", which copied their parent's pages" if is_copied else ""
        parts[f"the {counted(workers, 'loader worker')}{how}"] = worker_bytes
    if trainers > 1 and trainer_bytes > 1.5 * largest:
        parts[f"the {trainers} training processes together"] = trainer_bytes
    shared = (last.system.shared_bytes or 0) - ((first.system.shared_bytes or 0) if first else 0)
    own = last.system.job_bytes - (first.system.job_bytes if first else 0)
    parts["shared memory (/dev/shm or another tmpfs)"] = shared
    parts["other programs or the kernel"] = total - shared - own
    name = max(parts, key=parts.__getitem__)
    return name, max(min(parts[name], total), 0)
