"""Checks for a rank that works while the others wait for it, step after step.

This reads the CPUs' counters, which show it only when waiting ranks sleep, as over gloo. With NCCL
they spin, and gpus.py looks at the cards instead.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwcfg._base.units import capitalized, duration
from hwcfg._watch.checks.stack_lines import stack_lines, stacks_between
from hwcfg._watch.checks.windows import (
    LEAST_WINDOWS,
    LONG_SECONDS,
    Activity,
    Window,
    activity_of,
    could_be_lasting,
    gpus_in_use,
    is_lasting,
    mean,
)
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles

# Short looks tell a rank that is slow in every step from one that evaluates or saves now and then,
# during which the others do not run at all.
_LOOKS, _LOOK_SECONDS = 16, (0.5, 3)
_OCCUPIED, _OTHERS_AT_MOST, _RUNNING = 0.75, 0.6, 0.001
_SHARE_OF_LOOKS = 0.7


class _Rank(NamedTuple):
    """What the trainer of one rank did during one look."""

    node: int
    process: int
    activity: Activity

    @property
    def occupied(self) -> float:
        return min(
            self.activity.main_thread + self.activity.disk_wait + self.activity.other_wait, 1
        )


def _short_window(record: Record, time: float) -> Window | None:
    """Returns the first two samples from `time` on that lie about a second apart."""
    first = record.sample_after(time)
    for _ in range(3):
        window = Window(first, record.sample_after(first.time + _LOOK_SECONDS[0]))
        if _LOOK_SECONDS[0] <= window.seconds <= _LOOK_SECONDS[1]:
            return window
        first = window.last
    return None


def _look(records: Sequence[Record], roles: Sequence[Roles], when: float) -> list[_Rank]:
    """Returns the busiest process of each rank, at `when` seconds since 1970."""
    ranks: dict[tuple[int, int], _Rank] = {}
    for node, record in enumerate(records):
        window = _short_window(record, when - record.header.started)
        for process in window.last.processes if window else ():
            rank = roles[node].rank_of(process) if roles[node].is_trainer(process) else None
            if window and rank is not None and not roles[node].is_wrapper(process):
                activity = activity_of(record, window, process)
                known = ranks.get((node, rank))
                if activity and (not known or activity.main_thread > known.activity.main_thread):
                    ranks[node, rank] = _Rank(node, process, activity)
    return list(ranks.values())


def _straggler_in(look: list[_Rank]) -> tuple[_Rank, float] | None:
    """Returns the one rank that was occupied while the others mostly waited, and their share."""
    slowest, *others = sorted(look, key=lambda rank: -rank.occupied)
    usual = others[len(others) // 2].occupied
    is_alone = others[0].occupied <= 0.8 * slowest.occupied
    if slowest.occupied >= _OCCUPIED and is_alone and usual <= _OTHERS_AT_MOST * slowest.occupied:
        return slowest, usual
    return None


def _cause_words(activities: list[Activity]) -> str:
    shares = {
        "computing": mean(min(a.main_thread, a.cpu) for a in activities),
        "waiting for a CPU": mean(max(a.main_thread - a.cpu, 0) for a in activities),
        "waiting for the disk": mean(a.disk_wait for a in activities),
        "sleeping or waiting for the network": mean(a.other_wait for a in activities),
    }
    return max(shares, key=shares.__getitem__)


def find_straggler(records: Sequence[Record], roles: Sequence[Roles]) -> tuple[int, Finding] | None:
    """Compares the ranks of all the nodes. Returns the straggler's node and the finding."""
    if not all(record.samples and could_be_lasting(record) for record in records):
        return None
    has_ranks = [{p.rank for p in record.processes.values()} - {None} for record in records]
    if sum(map(len, has_ranks)) < 2 or any(map(gpus_in_use, records)):
        return None
    start = max(record.header.started for record in records)
    stop = min(record.header.started + record.seconds for record in records)
    found = _straggler_between(records, roles, start, stop, least_share=0.5)
    if not found and stop - start > 2 * LONG_SECONDS:
        return _straggler_between(records, roles, stop - LONG_SECONDS, stop, least_share=0.75)
    return found


def _straggler_between(
    records: Sequence[Record], roles: Sequence[Roles], start: float, stop: float, least_share: float
) -> tuple[int, Finding] | None:
    step = (stop - start) / _LOOKS
    times = [start + step * index for index in range(_LOOKS)] if step > 0 else []
    looks = {time: look for time in times if len(look := _look(records, roles, time)) > 1}
    in_step = {
        time: _straggler_in(look)
        for time, look in looks.items()
        if all(rank.activity.main_thread >= _RUNNING for rank in look)
    }
    counts = Counter(odd[0][:2] for odd in in_step.values() if odd)
    if not counts:
        return None
    (node, process), count = counts.most_common(1)[0]
    seen = {time: odd for time, odd in in_step.items() if odd and odd[0][:2] == (node, process)}
    # The ranks are all busy while they import, so the count starts with the first sign.
    since_first = [time for time in in_step if time >= min(seen)]
    record = records[node]
    least = max(LEAST_WINDOWS, least_share * len(looks), _SHARE_OF_LOOKS * len(since_first))
    if count < least or not is_lasting(record, count * step, 0):
        return None
    began = min(seen) - record.header.started
    cause = _cause_words([rank.activity for rank, _ in seen.values()])
    occupied = mean(rank.occupied for rank, _ in seen.values())
    return node, Finding(
        "straggler",
        "warning",
        f"{capitalized(roles[node].label(process))} held up the other ranks for about "
        f"{duration(count * step)}. It was occupied {occupied:.0%} of the time, mostly {cause}, "
        f"and the others only {mean(usual for _, usual in seen.values()):.0%}.",
        "Every step takes as long as its slowest rank. Look for longer samples or extra work on "
        "that rank, such as logging in every step, and for other programs on its CPUs.",
        began,
        roles[node].ranks_of(process),
        stacks=stack_lines(roles[node], stacks_between(record, began, record.seconds)),
    )


def check_straggler(record: Record, roles: Roles) -> Iterator[Finding]:
    if found := find_straggler([record], [roles]):
        yield found[1]
