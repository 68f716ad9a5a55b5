"""Finds the processes that the kernel killed for lack of memory, and the limit that caused it."""

from collections.abc import Iterator

from hwcfg._base.units import binary_size, counted, duration
from hwcfg._watch.checks.endings import last_usage, was_major
from hwcfg._watch.checks.growth import fullest_sample, limit_words, what_grew
from hwcfg._watch.checks.windows import Window
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Exit, Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import Sample, System
from hwcfg._watch.status import SIGKILL, signal_of
from hwcfg._watch.usage import memory_use

MEMORY_REMEDY = (
    "If the growth never stops, look for something that is kept from each step, such as a loss "
    "stored without .item(). Otherwise ask for more memory, or use fewer loader workers or a "
    "smaller batch."
)
# A victim ends some time after the kernel counts it, because freeing its memory takes a while.
_DYING_SECONDS, _DYING_SECONDS_PER_GIB = 3, 1
_FAILURE_SECONDS = 5
_BEFORE_THE_JOB = Sample(0.0, System(group_oom_kills=0, host_oom_kills=0))


def window_before(record: Record, time: float, seconds: float) -> Window:
    """Returns a window that spans those seconds, even if they begin before the first sample."""
    is_early = time - seconds < record.samples[0].time
    first = _BEFORE_THE_JOB if is_early else record.sample_at(time - seconds)
    return Window(first, record.sample_after(time))


def dying_window(record: Record, end: Exit) -> Window:
    usage = last_usage(record, end)
    gib = usage.anonymous_kib / 2**20 if usage else 0
    return window_before(record, end.time, _DYING_SECONDS + _DYING_SECONDS_PER_GIB * gib)


def oom_kills_in(window: Window) -> int:
    """The host's count takes in every other job's kills, so it is only the fallback."""
    has_own_count = window.last.system.group_oom_kills is not None
    return window.rise("group_oom_kills" if has_own_count else "host_oom_kills")


def _has_any_kill(record: Record) -> bool:
    system = record.samples[-1].system
    return bool(system.group_oom_kills or system.host_oom_kills)


def oom_victims(record: Record, roles: Roles) -> list[Exit]:
    """Returns the ends of the processes that the kernel killed, in order of time."""
    if not _has_any_kill(record):
        return []
    victims: list[Exit] = []
    # A launcher can reap a process before its status is read. Such a process counts only for a kill
    # that no other explains, and only if it was large.
    killed = [end for end in record.exits.values() if signal_of(end.status) == SIGKILL]
    unknown = [end for end in record.exits.values() if end.status is None]
    for end in (*sorted(killed, key=_time_of), *sorted(unknown, key=_time_of)):
        window = dying_window(record, end)
        explained = sum(window.first.time <= other.time <= window.last.time for other in victims)
        if oom_kills_in(window) > explained and (
            end.status or _is_likely_victim(record, roles, end)
        ):
            victims.append(end)
    return sorted(victims, key=_time_of)


def _time_of(end: Exit) -> float:
    return end.time


def _is_likely_victim(record: Record, roles: Roles, end: Exit) -> bool:
    usage, system = last_usage(record, end), record.sample_at(end.time - 0.001).system
    limit = system.group_limit or system.host_limit
    is_large = bool(usage and limit and usage.anonymous_kib << 10 >= limit / 4)
    return is_large or (record.failed_after(end.time, 60) and was_major(record, roles, end))


def _whose_limit(window: Window, last: Sample) -> tuple[str, str]:
    """Returns the scope whose memory ran out, and words that follow "The kernel killed X"."""
    system = window.last.system
    group, host = memory_use(last.system, "cgroup"), memory_use(last.system, "host")
    is_host_full = host is not None and host.fraction >= 0.85
    # Under cgroup v1 the page cache hits the limit all the time, so a hit alone is weak evidence.
    is_only_cache = is_host_full and group is not None and group.fraction < 0.5
    if window.rise("limit_hits") and system.hit_limit and not is_only_cache:
        owner = "a parent cgroup, which other jobs may share" if system.hit_level else "its cgroup"
        return "cgroup", f"at the memory limit of {binary_size(system.hit_limit)} on {owner}"
    if host and is_host_full:
        return "host", f"because {limit_words(host)} of memory ran out"
    if group and group.fraction >= 0.85:
        return "cgroup", f"for lack of memory, close to {limit_words(group)}"
    return "host", (
        "for lack of memory. No cgroup that hwcfg can see reached its limit, so the host or a NUMA "
        "node ran out, or the limit is on a hidden parent such as a pod"
    )


def _oom_finding(record: Record, roles: Roles, victim: str, time: float, window: Window) -> Finding:
    last = fullest_sample(record, window.first.time, time - 0.001)
    scope, cause = _whose_limit(window, last)
    message = f"The kernel killed {victim} {cause}. {what_grew(record, roles, scope, last)}".strip()
    if (use := memory_use(last.system, scope)) and use.fraction < 0.85:
        message += (
            f" That was {duration(max(time - last.time, 0))} before the kill, so the rest was "
            "taken all at once."
        )
    return Finding("oom-killed", "error", message, MEMORY_REMEDY, time)


def check_oom_kills(record: Record, roles: Roles) -> Iterator[Finding]:
    if victims := oom_victims(record, roles):
        first = victims[0]
        finding = _oom_finding(
            record, roles, roles.label(first.id), first.time, dying_window(record, first)
        )
        message = finding.message
        if len(victims) > 1:
            message += f" In all it killed {len(victims):,} of the job's processes."
        yield finding._replace(message=message, ranks=roles.ranks_of(first.id))
    elif kills := record.samples[-1].system.group_oom_kills:
        window = window_before(record, record.seconds, _FAILURE_SECONDS)
        if record.has_failed and oom_kills_in(window):
            victim = "a process that hwcfg had not seen, just before the job failed,"
            yield _oom_finding(record, roles, victim, record.seconds, window)
        else:
            yield Finding(
                "oom-kill-nearby",
                "note",
                f"The kernel made {counted(kills, 'OOM kill')} in the job's cgroup, but hwcfg saw "
                "no process of the job die of it.",
                "",
                record.seconds,
            )
