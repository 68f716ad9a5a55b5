"""Checks for memory that is running out, and for forks that copy their parent's memory."""

from collections.abc import Iterator
from operator import attrgetter

from hwcfg._base.units import binary_size, counted, duration
from hwcfg._watch.checks.growth import (
    Growth,
    Measure,
    fullest_sample,
    limit_words,
    steady_growth,
    what_grew,
)
from hwcfg._watch.checks.oom import MEMORY_REMEDY, oom_victims
from hwcfg._watch.checks.windows import Window
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import ProcessUsage, Sample
from hwcfg._watch.usage import MemoryUse, memory_use

_SCOPES = ("cgroup", "host")
_NEARLY_FULL = 0.9
# The lengths of time over which growth is looked for. Growth is trusted to go on for ten times as
# long as it has lasted, and less than a minute of it may be start-up.
_GROWTH_SECONDS = (2 * 86400, 12 * 3600, 3 * 3600, 3600, 900, 300, 120, 60, 30, 12, 6)
_EXTRAPOLATION, _START_UP_SECONDS = 10, 60
# A sound worker copies about 85 MiB of torch's and transformers' own objects.
_COPIED_KIB, _COPIED_KIB_NEAR_LIMIT, _SHARE_OF_LIMIT = 150 << 10, 48 << 10, 0.25


def _measure_for(use: MemoryUse) -> Measure:
    """On a shared host other programs come and go, so the job's own memory is followed there."""
    if use.scope == "cgroup":
        return attrgetter("group_bytes")
    return attrgetter("host_bytes" if use.fraction >= _NEARLY_FULL else "job_bytes")


def _least_fraction(roles: Roles, growth: Growth, seconds: float) -> float:
    """Returns how full memory must be before this growth is told from a start-up's."""
    window = growth.window
    is_training = any(map(roles.is_worker, window.last.processes))
    loaded = window.rise("read_bytes") + window.rise("mapped_bytes")
    is_loading = not is_training and loaded >= growth.bytes_per_second * window.seconds / 4
    if is_loading or seconds < _START_UP_SECONDS / 2:
        return _NEARLY_FULL
    if seconds < _START_UP_SECONDS:
        return 0.8
    return 0 if is_training or seconds >= 2 * _START_UP_SECONDS else 0.5


def _dangerous_growth(record: Record, roles: Roles, use: MemoryUse, last: Sample) -> Growth | None:
    measure = _measure_for(use)
    # A job that has ended well did not run out, so only a long growth is still worth a warning.
    shortest = _START_UP_SECONDS if record.end and record.end.status == 0 else 0
    for seconds in (seconds for seconds in _GROWTH_SECONDS if shortest <= seconds <= last.time):
        horizon = seconds * (_EXTRAPOLATION if seconds >= _START_UP_SECONDS else 1)
        before = measure(record.sample_at(last.time - seconds).system)
        rough_rate = ((measure(last.system) or 0) - (before or 0)) / seconds
        if 2 * rough_rate * horizon < use.free_bytes:
            continue
        growth = steady_growth(record, use, measure, last, seconds)
        if (
            growth
            and growth.seconds_left <= horizon
            and use.fraction >= _least_fraction(roles, growth, seconds)
        ):
            return growth
    return None


def _was_about_to_run_out(record: Record, use: MemoryUse, last: Sample) -> bool:
    """Whether memory was nearly full, or would have been by the time of the next sample."""
    if use.scope == "host" and last.system.job_bytes < use.used_bytes / 4:
        return False
    earlier = record.sample_at(last.time - 0.5)
    before = memory_use(earlier.system, use.scope)
    grown = use.used_bytes - before.used_bytes if before else 0
    is_imminent = grown > 0 and use.free_bytes / grown * (last.time - earlier.time) <= 1.5
    return use.fraction >= _NEARLY_FULL or is_imminent


def _thrashing_share(record: Record, use: MemoryUse, last: Sample) -> float:
    """Returns the share of recent time spent waiting for memory that is nearly all in use."""
    window = Window(record.sample_at(last.time - 20), last)
    before = memory_use(window.first.system, use.scope)
    if window.seconds < 15 or not before or min(before.fraction, use.fraction) < _NEARLY_FULL:
        return 0
    return window.rise("memory_pressure_ms") / 1000 / window.seconds


def _running_out(record: Record, roles: Roles, scope: str) -> Finding | None:
    last = fullest_sample(record, record.seconds - (0 if record.is_growing else 3), record.seconds)
    use = memory_use(last.system, scope)
    if not use:
        return None
    level = f"{binary_size(use.used_bytes)}, {use.fraction:.0%} of {limit_words(use)}"
    finding = Finding("memory-running-out", "warning", "", MEMORY_REMEDY, last.time)
    if record.breaks_off and _was_about_to_run_out(record, use, last):
        finding = finding._replace(severity="error")
        message = (
            f"Where the record breaks off, the memory in use was {level}. The kernel probably "
            "killed the whole job, and hwcfg with it."
        )
    elif growth := _dangerous_growth(record, roles, use, last):
        left = duration(growth.seconds_left)
        outlook = f"would have run out {left} later" if record.end else f"runs out in {left}"
        is_soon = growth.seconds_left < 600 <= growth.window.seconds
        finding = finding._replace(subject="soon" if is_soon else "")
        message = (
            f"At its rate of {binary_size(growth.bytes_per_second * 60)} a minute, memory "
            f"{outlook}. The use was {level}."
        )
    elif (share := _thrashing_share(record, use, last)) >= 0.4:
        finding = finding._replace(subject="thrashing")
        message = (
            f"The memory in use is {level}, and processes spend {min(share, 1):.0%} of the time "
            "waiting for the kernel to free some."
        )
    else:
        return None
    return finding._replace(message=f"{message} {what_grew(record, roles, scope, last)}")


def check_memory_running_out(record: Record, roles: Roles) -> Iterator[Finding]:
    # The finding for a kill already says what grew.
    if any(record.seconds - victim.time < 60 for victim in oom_victims(record, roles)):
        return
    findings = (_running_out(record, roles, scope) for scope in _SCOPES)
    if finding := next(filter(None, findings), None):
        yield finding


def _forks_by_parent(record: Record, sample: Sample) -> dict[int, list[ProcessUsage]]:
    forks: dict[int, list[ProcessUsage]] = {}
    for process, usage in sample.processes.items():
        entry = record.processes.get(process)
        if usage.copied_kib >= _COPIED_KIB_NEAR_LIMIT and entry and entry.parent is not None:
            forks.setdefault(entry.parent, []).append(usage)
    return forks


def _copy_on_write(record: Record, roles: Roles, sample: Sample) -> Finding | None:
    # One fork that is no loader worker, such as one that saves a checkpoint, is meant to copy.
    families = {
        parent: forks
        for parent, forks in _forks_by_parent(record, sample).items()
        if len(forks) > 1 or roles.is_worker(forks[0].id)
    }
    forks = [fork for family in families.values() for fork in family]
    if not forks:
        return None
    most = max(forks, key=lambda fork: fork.copied_kib)
    copied = sum(fork.copied_kib for fork in forks) << 10
    limit = sample.system.group_limit or sample.system.host_limit
    if most.copied_kib < _COPIED_KIB and not (limit and copied >= _SHARE_OF_LIMIT * limit):
        return None
    kind = "forked loader worker" if roles.is_worker(most.id) else "forked worker"
    parents = (
        roles.label(next(iter(families))) if len(families) == 1 else f"{len(families)} parents"
    )
    still_shared = sum(max(fork.anonymous_kib - fork.own_kib, 0) for fork in forks) << 10
    return Finding(
        "copy-on-write",
        "warning",
        f"{counted(len(forks), kind)} of {parents} turned {binary_size(copied)} of shared pages "
        f"into private copies, which RSS does not show. Pid {record.processes[most.id].pid} alone "
        f"copied {binary_size(most.copied_kib << 10)}, and up to {binary_size(still_shared)} more "
        "could follow in all.",
        "Reading a Python object writes its reference count, and so copies its page. Keep the "
        "dataset in NumPy arrays, tensors or Arrow tables instead of lists and dicts, or use fewer "
        "workers.",
        sample.time,
        roles.ranks_of(*families),
    )


def check_copy_on_write(record: Record, roles: Roles) -> Iterator[Finding]:
    if not any(process.forked for process in record.processes.values()):
        return
    # Workers lose their copies when an epoch ends, so the peaks are the samples to look at.
    for samples in (record.samples, record.samples[-60:]):
        peak = max(samples, key=lambda sample: sample.system.job_bytes)
        if finding := _copy_on_write(record, roles, peak):
            yield finding
            return
