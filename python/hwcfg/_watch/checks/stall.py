"""Checks for a job that has made no progress for minutes."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from hwcfg._base.units import capitalized, duration
from hwcfg._watch.checks import endings
from hwcfg._watch.checks.remote import remote_client
from hwcfg._watch.checks.stack_lines import odd_stack, stack_lines, stacks_between
from hwcfg._watch.checks.windows import Activity, Window, activity_of, gpus_in_use
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Alert, Gap, Record, Signal
from hwcfg._watch.roles import Roles

IDLE_SECONDS = 120
# A rank that spins in a collective looks like one that computes, so that takes longer to tell.
SPINNING_SECONDS = 300
# Watchdogs, heartbeats and loggers stay below these rates in a job that hangs.
_IDLE_CPU, _IDLE_HELPER_CPU, _IDLE_FAULTS = 0.03, 0.1, 10
_IDLE_BYTES, _IDLE_HELPER_BYTES = 4096, 100_000
_IDLE_GPU, _SPINNING_POWER = 0.02, 0.45
_BLOCKED = "is blocked on a lock, a queue or a collective"
_REMEDY = (
    "If one rank is unlike the others, the rest are waiting for it: look for a branch that skips a "
    "collective, or for ranks with different numbers of batches. Otherwise check the network disk, "
    "and whether another node is still working."
)


def _was_suspended(record: Record, window: Window) -> bool:
    middle = record.sample_at(window.first.time + window.seconds / 2)
    for sample in (window.first, middle, window.last):
        first = sample.processes.get(0)
        if not first or first.is_stopped:
            return True
    gaps = (event for event in record.events if isinstance(event, Gap))
    return any(gap.time < window.last.time and gap.until > window.first.time for gap in gaps)


def _is_silent(roles: Roles, process: int, activity: Activity) -> bool:
    """Whether a working process neither moved data nor touched new memory."""
    # Without torchrun the store is a thread of rank 0, whose main thread does not run for it.
    may_serve_store = activity.main_thread == 0 and roles.rank_of(process) == 0
    return (
        activity.written_bytes <= (_IDLE_BYTES if may_serve_store else 0)
        and activity.read_bytes < _IDLE_BYTES
        and activity.faults < _IDLE_FAULTS
        and (activity.cpu < _IDLE_CPU or roles.is_trainer(process))
    )


def _is_quiet_helper(activity: Activity) -> bool:
    is_moving_data = activity.read_bytes + activity.written_bytes >= _IDLE_HELPER_BYTES
    return activity.cpu < _IDLE_HELPER_CPU and not is_moving_data


def _is_silent_job(record: Record, roles: Roles, window: Window) -> bool:
    moved = window.rise("read_bytes") + window.rise("written_bytes")
    if moved >= _IDLE_HELPER_BYTES * window.seconds * len(window.last.processes):
        return False
    working = endings.working_processes(window.last, roles)
    if not working or working != endings.working_processes(window.first, roles):
        return False
    # Processes that start and end between two samples show only in the job's total.
    unseen_cpu = window.rise("cpu_ms") / 1000 / window.seconds
    for process in window.first.processes.keys() & window.last.processes.keys():
        activity = activity_of(record, window, process)
        if not activity or not (
            _is_silent(roles, process, activity)
            if process in working
            else _is_quiet_helper(activity)
        ):
            return False
        unseen_cpu -= activity.cpu
    return unseen_cpu < _IDLE_HELPER_CPU and not _was_suspended(record, window)


def _is_idle(record: Record, roles: Roles, window: Window) -> bool:
    """Whether the job did nothing at all, as when ranks wait for each other over gloo."""
    if not _is_silent_job(record, roles, window):
        return False
    activities = (
        activity_of(record, window, p) for p in endings.working_processes(window.last, roles)
    )
    gpu_use = window.gpu_utilization(gpus_in_use(record)) or 0
    return gpu_use < _IDLE_GPU and all(not each or each.cpu < _IDLE_CPU for each in activities)


def was_working(record: Record, start: float) -> bool:
    """Whether the job showed progress in the second half of a stall's first minutes."""
    if not record.samples or not 0 <= start <= record.seconds - IDLE_SECONDS:
        return False
    window = Window(
        record.sample_at(start + IDLE_SECONDS / 2), record.sample_after(start + IDLE_SECONDS)
    )
    is_busy = window.rise("cpu_ms") > 1000 * _IDLE_HELPER_CPU * window.seconds
    return is_busy and not _is_silent_job(record, Roles(record), window)


def _gpu_watts(window: Window, gpus: list[int]) -> float | None:
    before = {reading.gpu: reading.energy_mj for reading in window.first.gpus}
    watts = [
        (reading.energy_mj - earlier) / 1000 / window.seconds
        for reading in window.last.gpus
        if reading.gpu in gpus and reading.energy_mj is not None and window.seconds > 0
        if (earlier := before.get(reading.gpu)) is not None
    ]
    return max(watts, default=None)


def _was_hard_at_work_before(record: Record, roles: Roles, silence: Window) -> bool:
    """Whether ranks that now only burn CPU used to write output or load batches all the time.

    A computation that has always been silent gives no sign of its progress, and is left alone.
    """
    if len(roles.ranks_of(*silence.last.processes)) < 2 and not record.gpus:
        return False
    stop = silence.first.time
    step = min(stop / 4, SPINNING_SECONDS / 3)
    samples = [record.sample_at(stop - step * index) for index in (3, 2, 1, 0)]
    earlier = [Window(*pair) for pair in itertools.pairwise(samples)]
    if not all(window.rise("written_bytes") for window in earlier):
        return False
    gpus = gpus_in_use(record)
    # A kernel that spins in a collective keeps a GPU fully in use, but draws little power.
    before, now = _gpu_watts(Window(samples[0], samples[2]), gpus), _gpu_watts(silence, gpus)
    use = silence.gpu_utilization(gpus)
    is_gpu_idle = use is not None and use < _IDLE_GPU
    return not gpus or is_gpu_idle or bool(before and now and now <= _SPINNING_POWER * before)


def _stretch(
    record: Record, stop: float, seconds: float, holds: Callable[[Window], bool]
) -> Window | None:
    """Returns the longest window up to `stop` in which something holds, if it has those seconds."""
    last = record.sample_at(stop)
    window = Window(record.sample_at(last.time - seconds), last)
    if window.seconds < seconds or not holds(window):
        return None
    step, is_growing = seconds, True
    while step >= seconds / 8:
        earlier = Window(record.sample_at(window.first.time - step), window.first)
        if earlier.seconds > 0 and holds(earlier):
            window = Window(earlier.first, last)
        else:
            is_growing = False
        step *= 2 if is_growing else 0.5
    return window


def _state_words(record: Record, window: Window, process: int) -> str:
    activity = activity_of(record, window, process)
    if window.last.processes[process].is_stopped:
        return "is stopped by a signal or a debugger"
    if activity and activity.disk_wait > 0.5:
        return "is stuck in the kernel, as on a disk or a driver that does not answer"
    if activity and activity.cpu > 0.5:
        return "keeps a CPU busy"
    is_sleeping = activity and activity.other_wait > 0.5
    return "is in sleep() or reads a socket" if is_sleeping else _BLOCKED


def _odd_one_out(record: Record, roles: Roles, window: Window) -> tuple[str, list[int]]:
    """Returns a sentence about the process that is unlike the others, and that process."""
    alive = [p for p in window.last.processes if not roles.is_plumbing(p)]
    states = {p: _state_words(record, window, p) for p in alive if roles.is_trainer(p)}
    for process in filter(roles.is_worker, alive):
        if (words := _state_words(record, window, process)) != _BLOCKED:
            return f"{capitalized(roles.label(process))} {words}.", [process]
    counts = Counter(states.values())
    usual = max(
        counts,
        key=lambda words: (counts[words], words in (_BLOCKED, "keeps a CPU busy")),
        default="",
    )
    odd = [process for process, words in states.items() if words != usual]
    if odd:
        others = "the other" if counts[usual] == 1 else f"each of {counts[usual]} others"
        return f"{capitalized(roles.label(odd[0]))} {states[odd[0]]}, while {others} {usual}.", odd
    present = roles.ranks_of(*alive)
    for end in record.exits.values():
        is_missing = (
            present and roles.is_trainer(end.id) and roles.rank_of(end.id) not in (None, *present)
        )
        if is_missing and end.time <= window.last.time:
            return f"{capitalized(roles.label(end.id))} had already ended.", [end.id]
    if len(states) == 1:
        return f"{capitalized(roles.label(next(iter(states))))} {usual}.", []
    return (f"Each of the {len(states)} training processes {usual}." if states else ""), []


def _moments(record: Record, roles: Roles) -> list[float]:
    """Returns the times at which a stall may have come to an end, latest first."""
    if record.is_growing:
        return [record.seconds]
    ends = [end.time for end in endings.failures_before(record, roles, record.seconds)]
    ends += [event.time for event in record.events if isinstance(event, Signal)]
    alerts = (event for event in record.events if isinstance(event, Alert))
    ends += [alert.time + 1 for alert in alerts if alert.finding_id == "stalled"]
    # A job takes a while to tear itself down after a timeout.
    ends += [record.seconds - before for before in (0, 2, 10, 30)]
    return sorted({time - 1 for time in ends}, reverse=True)[:40]


def _stall_at(record: Record, roles: Roles, time: float) -> tuple[Window, str] | None:
    if window := _stretch(record, time, IDLE_SECONDS, partial(_is_idle, record, roles)):
        cpus = window.rise("cpu_ms") / 1000 / window.seconds
        return window, (
            f"The job made no progress for {duration(window.seconds)}: it used {cpus:.1%} of a "
            "CPU, and its training processes wrote no output."
        )
    window = _stretch(record, time, SPINNING_SECONDS, partial(_is_silent_job, record, roles))
    if window and _was_hard_at_work_before(record, roles, window):
        return window, (
            f"The job showed no progress for {duration(window.seconds)}: it kept "
            f"{window.rise('cpu_ms') / 1000 / window.seconds:.1f} CPUs busy, but wrote nothing, "
            "loaded no batch and touched no new memory, unlike before."
        )
    return None


def check_stall(record: Record, roles: Roles) -> Iterator[Finding]:
    if record.seconds < IDLE_SECONDS:
        return
    stalls = (_stall_at(record, roles, time) for time in _moments(record, roles))
    window, message = next(filter(None, stalls), (None, ""))
    if not window or remote_client(record, window.last):
        return
    stacks = stacks_between(record, window.first.time, window.last.time + 5)
    odd_words, odd = _odd_one_out(record, roles, window)
    if not odd and (process := odd_stack(stacks)) is not None:
        odd_words = f"{capitalized(roles.label(process))} is at another line than the others."
        odd = [process]
    went_on = record.seconds - window.last.time > endings.GRACE_SECONDS
    has_recovered = went_on or (record.end is not None and record.end.status == 0)
    yield Finding(
        "stalled",
        "warning" if record.is_growing or has_recovered else "error",
        f"{message} {odd_words}".strip(),
        _REMEDY,
        window.first.time,
        roles.ranks_of(*odd),
        stacks=stack_lines(roles, stacks),
    )
