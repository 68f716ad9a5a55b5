"""Checks for processes that were killed, other than for memory, and for those that crashed."""

from collections.abc import Iterator

from hwcfg._base.units import binary_size, capitalized, duration
from hwcfg._watch import status
from hwcfg._watch.checks import endings
from hwcfg._watch.checks.growth import fullest_sample, limit_words
from hwcfg._watch.checks.oom import dying_window, oom_victims
from hwcfg._watch.finding import Finding, Severity
from hwcfg._watch.record import Exit, Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.usage import nearest_limit

_FIND_THE_LINE = (
    "Run again with PYTHONFAULTHANDLER=1 to get the Python stack. The fault is in native code: an "
    "extension, a library built for another version of torch, or a driver."
)
# The meaning and the remedy of each signal that a process gets for a fault of its own.
_CRASHES = {
    4: (
        "an illegal instruction",
        "A library was probably built for a newer CPU than this one. Run again with "
        "PYTHONFAULTHANDLER=1 to see which, and install a build for this CPU.",
    ),
    5: ("a trap", _FIND_THE_LINE),
    status.SIGABRT: (
        "an abort",
        "Read the job's last lines on standard error, where an assertion, a C++ exception or "
        "NCCL's watchdog says why it aborted.",
    ),
    status.SIGBUS: (
        "a bus error",
        "A mapped file could not be read or extended. Check that /dev/shm is large enough "
        "(docker run --shm-size), and that no mapped file was cut short or is on a failing disk.",
    ),
    8: ("an arithmetic fault", _FIND_THE_LINE),
    status.SIGSEGV: ("a segmentation fault", _FIND_THE_LINE),
    status.SIGXCPU: ("its limit on CPU time", "Raise the limit (ulimit -t)."),
    status.SIGXFSZ: ("its limit on the size of a file", "Raise the limit (ulimit -f)."),
    31: ("a forbidden system call", "Check the container's seccomp profile."),
}
_KILLED_REMEDY = (
    "Look in the logs of the scheduler (a time limit or preemption), of Kubernetes (an eviction), "
    "and of systemd-oomd, earlyoom or Ray, which kill for memory without the kernel."
)
# Deaths that lie further apart than this are reported separately, as after an elastic restart.
_EPISODE_SECONDS, _MAX_EPISODES = 60, 3


def _is_deadly(number: int | None) -> bool:
    return number == status.SIGKILL or number in _CRASHES


def _deaths(record: Record, roles: Roles) -> list[Exit]:
    """Returns the ends by SIGKILL or a crash, with those that only a shell's status shows."""
    ends = sorted((end for end in record.exits.values() if end.status), key=lambda end: end.time)
    deaths = [end for end in ends if _is_deadly(status.signal_of(end.status))]
    # A job may kill thousands of helpers, and only the latest can have ended it.
    helpers = [end.id for end in deaths if not roles.is_essential(end.id)]
    forgotten = set(helpers[: -endings.MAX_HELPERS_EXAMINED])
    deaths = [end for end in deaths if end.id not in forgotten]
    for end in ends:
        number = endings.shell_signal(end.status)
        if not _is_deadly(number) or not roles.is_wrapper(end.id):
            continue
        if any(abs(end.time - death.time) < _EPISODE_SECONDS for death in deaths):
            continue
        missed = [
            other
            for other in record.exits.values()
            if other.status is None and abs(end.time - other.time) < 1
            if (process := record.processes.get(other.id)) and process.parent == end.id
        ]
        deaths.append((missed[0] if len(missed) == 1 else end)._replace(status=number))
    return sorted(deaths, key=lambda end: end.time)


def _severity(record: Record, roles: Roles, end: Exit) -> Severity | None:
    """Programs kill their own helpers all the time, so not every death is the job's problem."""
    is_crash = status.signal_of(end.status) != status.SIGKILL
    is_needed = end.id == 0 or roles.is_worker(end.id) or roles.is_launcher(end.id)
    is_needed |= roles.is_trainer(end.id) and (
        is_crash or roles.rank_of(end.id) is not None or endings.was_major(record, roles, end)
    )
    ended_well = record.end is not None and record.end.status == 0
    ended_well &= not endings.hidden_failure(record, roles)
    if is_needed:
        return "warning" if ended_well else "error"
    is_major = endings.was_major(record, roles, end)
    if record.failed_after(end.time, _EPISODE_SECONDS):
        return "error" if is_major or endings.last_usage(record, end) is None else "note"
    # A sweep may have killed a trial on purpose, or may be hiding its failure.
    return "note" if is_crash or is_major else None


def _killed_evidence(record: Record, end: Exit) -> str:
    window = dying_window(record, end)
    last = fullest_sample(record, window.first.time, end.time - 0.001)
    system, use = window.last.system, nearest_limit(last.system)
    if system.group_oom_kills is None and system.host_oom_kills is None:
        evidence = "This kernel does not count OOM kills, so it may have been one"
    elif window.rise("host_oom_kills") and not window.rise("group_oom_kills"):
        evidence = "The kernel made an OOM kill at that time, but not in the job's cgroup"
    else:
        evidence = "The kernel counted no OOM kill for it"
    if use:
        size = binary_size(use.used_bytes)
        evidence += f", and the memory in use was {size}, {use.fraction:.0%} of {limit_words(use)}"
    if request := endings.request_before(record, end.time):
        earlier = duration(end.time - request.time)
        evidence += f". The job had been sent {status.signal_name(request.number)} {earlier} before"
    return f"{evidence}."


def _death_finding(record: Record, roles: Roles, end: Exit) -> Finding:
    number = status.signal_of(end.status) or 0
    who = capitalized(roles.label(end.id))
    if end.id in record.exits and endings.shell_signal(record.exits[end.id].status):
        who = f"A command of {roles.label(end.id)}"
    if number == status.SIGKILL:
        name, remedy = "killed", _KILLED_REMEDY
        message = f"{who} was killed by SIGKILL after {duration(end.time)}. "
        message += _killed_evidence(record, end)
    else:
        name, (meaning, remedy) = "crashed", _CRASHES[number]
        message = f"{who} crashed with {status.signal_name(number)}, {meaning}, after "
        message += f"{duration(end.time)}."
    ranks = roles.ranks_of(end.id)
    return Finding(name, "error", message, remedy, end.time, ranks, subject=str(end.id))


def check_deaths(record: Record, roles: Roles) -> Iterator[Finding]:
    deaths = _deaths(record, roles)
    if not deaths:
        return
    # A kill for memory has a finding of its own, and whatever died just after it follows from it.
    cause_times = [victim.time - 1 for victim in oom_victims(record, roles)]
    findings: list[Finding] = []
    notes: list[Finding] = []
    for end in deaths:
        if any(0 <= end.time - time < _EPISODE_SECONDS for time in cause_times):
            continue
        severity = _severity(record, roles, end)
        if severity is None or endings.is_consequence(record, roles, end):
            continue
        finding = _death_finding(record, roles, end)
        if severity == "note":
            notes.append(finding._replace(severity="note", remedy=""))
        else:
            findings.append(finding._replace(severity=severity))
            cause_times.append(end.time)
    # The last one is what ended the job, however many came before.
    yield from findings[: _MAX_EPISODES - 1] + findings[_MAX_EPISODES - 1 :][-1:]
    yield from notes[-1:]
