"""Tells the process whose end broke the job from those that ended because of it."""

from hwcfg._watch.record import Exit, Record, Signal
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import ProcessUsage, Sample
from hwcfg._watch.status import SIGABRT, SIGKILL, SIGPIPE, SIGTERM, exit_code_of, signal_of

MAX_HELPERS_EXAMINED = 8
# A killed process can take this long to end, while its peers notice and fail first.
_DYING_SECONDS = 5
# Launchers and schedulers send SIGKILL at most this long after asking a job to end.
GRACE_SECONDS = 330
# torchrun gives the other ranks 30 s to end after one has failed.
_LAUNCHER_GRACE_SECONDS = 45


def last_usage(record: Record, end: Exit) -> ProcessUsage | None:
    """Returns the process's last reading, if a sample that is still kept has one."""
    return record.sample_at(end.time - 0.001).processes.get(end.id)


def major_processes(sample: Sample, roles: Roles) -> set[int]:
    """Returns those that have a real share of the job's memory or work, as no mere helper does."""
    usages = [usage for usage in sample.processes.values() if not roles.is_plumbing(usage.id)]
    least_kib = max((usage.anonymous_kib for usage in usages), default=0) / 4
    least_ms = max(1000, max((usage.cpu_ms for usage in usages), default=0) / 4)
    return {u.id for u in usages if u.anonymous_kib >= least_kib or u.cpu_ms >= least_ms}


def working_processes(sample: Sample, roles: Roles) -> set[int]:
    """Returns the processes whose every write is progress, unlike a logger's or a monitor's."""
    essential = {process for process in sample.processes if roles.is_essential(process)}
    candidates = essential | major_processes(sample, roles)
    # torchrun's store writes to its sockets all the time.
    return {p for p in candidates if not roles.is_plumbing(p) and not roles.is_launcher(p)}


def was_major(record: Record, roles: Roles, end: Exit) -> bool:
    return end.id in major_processes(record.sample_at(end.time - 0.001), roles)


def shell_signal(status: int | None) -> int | None:
    """Returns the signal that a shell reports with this status, as 128 plus its number."""
    code = exit_code_of(status) or 0
    return code - 128 if 128 < code < 160 else None


def failures_before(record: Record, roles: Roles, time: float) -> list[Exit]:
    """Returns the unclean ends that can have begun a teardown by `time`, earliest first."""
    ends = [
        end
        for end in record.exits.values()
        if end.status
        and 0 <= time - end.time <= _LAUNCHER_GRACE_SECONDS
        and signal_of(end.status) != SIGPIPE
        # A shell fails because its command did, and not the other way round.
        and not roles.is_plumbing(end.id)
        # A DataLoader ends its workers with SIGTERM.
        and not (roles.is_worker(end.id) and signal_of(end.status) == SIGTERM)
    ]
    # Finding out whether a process was major takes long, so only the latest ones are asked about.
    latest = {end.id for end in ends[-MAX_HELPERS_EXAMINED:] if exit_code_of(end.status)}
    ends = [
        end
        for end in ends
        if roles.is_essential(end.id) or (end.id in latest and was_major(record, roles, end))
    ]
    return sorted(ends, key=lambda end: end.time)


def first_failure(record: Record, roles: Roles) -> Exit | None:
    """Returns the end with which the job's failure began, unless that is its first process's own.

    A rank whose status was missed counts too.
    """
    ends = failures_before(record, roles, record.seconds)
    ends += [
        end
        for end in record.exits.values()
        if end.status is None and record.seconds - end.time <= _LAUNCHER_GRACE_SECONDS
        if roles.is_trainer(end.id) and roles.rank_of(end.id) is not None
    ]
    first = min(ends, key=lambda end: end.time, default=None)
    return first if first and first.id != 0 else None


def hidden_failure(record: Record, roles: Roles) -> Exit | None:
    """Returns a trainer's failure just before its script exited with 0, as after `| tee`."""
    if not record.end or record.end.status != 0 or not roles.is_wrapper(0):
        return None
    last = (
        end
        for end in failures_before(record, roles, record.seconds)[::-1]
        if exit_code_of(end.status)
    )
    end = next((end for end in last if roles.is_trainer(end.id) or roles.is_launcher(end.id)), None)
    return end if end and record.seconds - end.time < 1 and was_major(record, roles, end) else None


def request_before(record: Record, time: float) -> Signal | None:
    """Returns the request to end the job that came shortly before `time`, if there was one."""
    signals = (event for event in record.events if isinstance(event, Signal))
    return next((signal for signal in signals if 0 <= time - signal.time <= GRACE_SECONDS), None)


def _ends_the_group(record: Record, roles: Roles, failure: Exit, end: Exit) -> bool:
    """Whether `end` is a SIGKILL with which a parent answered its child's error.

    mp.spawn kills the child's siblings after a while. Lightning kills them and itself at once.
    """
    failed, victim = record.processes.get(failure.id), record.processes[end.id]
    if not failed or not exit_code_of(failure.status) or signal_of(end.status) != SIGKILL:
        return False
    if failed.parent is None or roles.is_wrapper(failed.parent):
        return False
    parents_end = record.exits.get(failed.parent)
    if parents_end and signal_of(parents_end.status) == SIGKILL:
        is_related = failed.parent in (victim.id, victim.parent)
        return is_related and abs(parents_end.time - end.time) < 1
    return failed.parent == victim.parent and failure.time <= end.time - _DYING_SECONDS


def is_consequence(record: Record, roles: Roles, end: Exit) -> bool:
    """Whether the process died while the job was already being torn down."""
    process = record.processes.get(end.id)
    if process is None:
        return False
    request = request_before(record, end.time)
    if request and end.id != 0 and record.seconds - request.time <= GRACE_SECONDS:
        return True
    # A collective aborts as soon as it loses a peer.
    margin = 0 if signal_of(end.status) == SIGABRT else _DYING_SECONDS
    for failure in failures_before(record, roles, end.time):
        if failure.id == end.id or process.time > failure.time:
            continue
        is_peer = roles.rank_of(failure.id) not in (None, roles.rank_of(end.id)) and end.id != 0
        if (
            (failure.id == process.parent and failure.time < end.time)
            or (is_peer and failure.time <= end.time - margin)
            or _ends_the_group(record, roles, failure, end)
        ):
            return True
    return False
