"""Checks whether a quota holds the job back, and whether its threads outnumber its CPUs."""

from collections.abc import Iterator

from hwcfg._base.units import counted, duration, figure
from hwcfg._watch.checks.windows import (
    Window,
    activity_of,
    could_be_lasting,
    is_lasting,
    seconds_in,
    total_rise,
    windows_of,
)
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles

# A job that just fills its quota is throttled in many periods too, but only for moments.
_THROTTLED_PERIODS, _THROTTLED_TIME = 0.5, 0.2
# A trainer beside its loader workers is a little more than the CPUs, and does no harm.
_THREADS_PER_CPU, _EXTRA_THREADS = 1.75, 1.5


def _is_throttled(window: Window) -> bool:
    quota, cpu_ms = window.last.system.quota_millicpus, window.rise("cpu_ms")
    return bool(
        quota
        and cpu_ms >= quota * window.seconds / 10
        and window.rise("throttled_periods") > _THROTTLED_PERIODS * window.rise("periods")
        and window.rise("throttled_ms") >= _THROTTLED_TIME * cpu_ms
    )


def _busy_threads(window: Window) -> float:
    """Returns the average number of threads that were running or ready to run."""
    return (window.rise("cpu_ms") + window.rise("wait_ms")) / 1000 / window.seconds


def _cpus(window: Window) -> float:
    return max(window.last.system.cpus or 0, round(window.rise("cpu_ms") / 1000 / window.seconds))


def _is_oversubscribed(window: Window) -> bool:
    cpus = _cpus(window)
    return bool(cpus) and _busy_threads(window) >= max(
        _THREADS_PER_CPU * cpus, cpus + _EXTRA_THREADS
    )


def _is_crowded_out(window: Window) -> bool:
    cpu_ms = window.rise("cpu_ms")
    is_starved = cpu_ms < 750 * window.seconds * min(_cpus(window), _busy_threads(window))
    return is_starved and window.rise("wait_ms") >= max(cpu_ms / 2, 250 * window.seconds)


def _busiest(record: Record, roles: Roles, windows: list[Window]) -> tuple[str, tuple[int, ...]]:
    """Returns a sentence about the process that wanted the most CPUs, and its rank."""
    threads: dict[int, float] = {}
    for window in windows:
        for process in window.last.processes:
            if activity := activity_of(record, window, process):
                share = (activity.cpu + activity.wait) * window.seconds / seconds_in(windows)
                threads[process] = threads.get(process, 0) + share
    if not threads:
        return "", ()
    process = max(threads, key=threads.__getitem__)
    words = f" The most, {figure(threads[process])}, were in {roles.label(process)}."
    return words, roles.ranks_of(process)


def _throttled(record: Record, roles: Roles, windows: list[Window]) -> Finding:
    middle, seconds = windows[len(windows) // 2], seconds_in(windows)
    quota = (middle.last.system.quota_millicpus or 0) / 1000
    share = total_rise(windows, "throttled_periods") / max(total_rise(windows, "periods"), 1)
    used = total_rise(windows, "cpu_ms") / 1000 / seconds
    ready = used + total_rise(windows, "wait_ms") / 1000 / seconds
    busiest, ranks = _busiest(record, roles, windows)
    return Finding(
        "cpu-throttled",
        "warning",
        f"The cgroup's quota of {quota:g} CPUs stopped the job in {min(share, 1):.0%} of its "
        f"periods for {duration(seconds)}. The job got {figure(used)} CPUs, and had "
        f"{figure(ready)} threads ready to run.{busiest}",
        "Raise the CPU limit (docker run --cpus, or limits.cpu in Kubernetes), or fit the threads "
        "and loader workers to it. hwcfg.bind() sizes the thread pools by the quota.",
        windows[0].first.time,
        ranks,
    )


def _oversubscribed(record: Record, roles: Roles, windows: list[Window]) -> Finding:
    middle, seconds = windows[len(windows) // 2], seconds_in(windows)
    waited = total_rise(windows, "wait_ms")
    ready = total_rise(windows, "cpu_ms") + waited
    busiest, ranks = _busiest(record, roles, windows)
    return Finding(
        "cpu-oversubscribed",
        "warning",
        f"For {duration(seconds)} the job had {figure(ready / 1000 / seconds)} busy threads on "
        f"{counted(int(_cpus(middle)), 'CPU')}, so they waited {waited / ready:.0%} of the "
        f"time.{busiest}",
        "Lower OMP_NUM_THREADS, torch.set_num_threads() or num_workers, or ask for more CPUs. "
        "hwcfg.bind() gives each rank its share.",
        windows[0].first.time,
        ranks,
    )


def check_cpus(record: Record, roles: Roles) -> Iterator[Finding]:
    if not could_be_lasting(record):
        return
    windows = windows_of(record)
    throttled = [window for window in windows if _is_throttled(window)]
    # The scheduler counts throttled time as waiting, so a quota has to be ruled out first.
    others = [window for window in windows if not _is_throttled(window)]
    oversubscribed = [window for window in others if _is_oversubscribed(window)]
    crowded = [window for window in others if _is_crowded_out(window)]
    if is_lasting(record, seconds_in(throttled), record.seconds):
        yield _throttled(record, roles, throttled)
    elif is_lasting(record, seconds_in(oversubscribed), record.seconds):
        yield _oversubscribed(record, roles, oversubscribed)
    elif is_lasting(record, seconds_in(crowded), record.seconds):
        waited = total_rise(crowded, "wait_ms")
        ready = (waited + total_rise(crowded, "cpu_ms")) / 1000 / seconds_in(crowded)
        share = waited / (waited + total_rise(crowded, "cpu_ms"))
        yield Finding(
            "cpu-contended",
            "note",
            f"For {duration(seconds_in(crowded))} the job's threads waited for a CPU {share:.0%} "
            f"of the time, with {figure(ready)} busy threads on "
            f"{counted(int(_cpus(crowded[-1])), 'CPU')}.",
            "Other programs use the same CPUs, or several busy threads are bound to one.",
            crowded[0].first.time,
        )
