"""Tells the process whose end broke the job from those that ended because of it."""

from hwcfg._watch.record import Exit, Record, Signal
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import ProcessUsage
from hwcfg._watch.status import SIGABRT, SIGTERM, exit_code_of, signal_of

_SIGPIPE = 13
# A killed process can take this long to end, while its peers notice and fail first.
_DYING_SECONDS = 5
# Launchers and schedulers send SIGKILL at most this long after asking a job to end.
GRACE_SECONDS = 330
# torchrun gives the other ranks 30 s to end after one has failed.
_LAUNCHER_GRACE_SECONDS = 45


def last_usage(record: Record, end: Exit) -> ProcessUsage | None:
    """Returns the process's last reading, if a sample that is still kept has one."""
    return record.sample_at(end.time - 0.001).processes.get(end.id)


def is_significant(record: Record, end: Exit) -> bool:
    """Whether the process had a real share of the job's memory or work, as no mere helper does."""
    usage, others = last_usage(record, end), record.sample_at(end.time - 0.001).processes.values()
    return usage is not None and (
        usage.anonymous_kib >= max(other.anonymous_kib for other in others) / 4
        or usage.cpu_ms >= max(1000, max(other.cpu_ms for other in others) / 4)
    )


def shell_signal(status: int | None) -> int | None:
    """Returns the signal that a shell reports with this status, as 128 plus its number."""
    code = exit_code_of(status) or 0
    return code - 128 if 128 < code < 160 else None


def failures(record: Record, roles: Roles) -> list[Exit]:
    """Returns the unclean ends of launchers, trainers and loader workers, earliest first."""
    ends = [
        end
        for end in record.exits.values()
        if end.status
        and signal_of(end.status) != _SIGPIPE
        # A DataLoader ends its workers with SIGTERM.
        and not (roles.is_worker(end.id) and signal_of(end.status) == SIGTERM)
        and roles.is_essential(end.id)
    ]
    return sorted(ends, key=lambda end: end.time)


def first_failure(record: Record, roles: Roles) -> Exit | None:
    """Returns the end with which the job's failure began, unless that is its first process's own.

    A rank whose status was missed counts too.
    """
    ends = [end for end in failures(record, roles) if not roles.is_wrapper(end.id)]
    ends += [
        end
        for end in record.exits.values()
        if end.status is None and roles.is_trainer(end.id) and roles.rank_of(end.id) is not None
    ]
    recent = [end for end in ends if record.seconds - end.time <= _LAUNCHER_GRACE_SECONDS]
    first = min(recent, key=lambda end: end.time, default=None)
    return first if first and first.id != 0 else None


def request_before(record: Record, time: float) -> Signal | None:
    """Returns the request to end the job that came shortly before `time`, if there was one."""
    signals = (event for event in record.events if isinstance(event, Signal))
    return next((signal for signal in signals if 0 <= time - signal.time <= GRACE_SECONDS), None)


def is_consequence(record: Record, roles: Roles, end: Exit, earlier: list[Exit]) -> bool:
    """Whether the process died while the job was already being torn down."""
    process = record.processes.get(end.id)
    if process is None or end.id == 0:
        return False
    if request_before(record, end.time):
        return True
    # A collective aborts as soon as it loses a peer.
    margin = 0 if signal_of(end.status) == SIGABRT else _DYING_SECONDS
    return any(
        failure.id != end.id
        # A shell fails because its command did, and not the other way round.
        and not roles.is_wrapper(failure.id)
        and process.time <= failure.time
        and (
            (failure.id == process.parent and failure.time < end.time)
            or (roles.rank_of(failure.id) is not None and failure.time <= end.time - margin)
        )
        for failure in earlier
    )
