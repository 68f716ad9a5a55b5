"""Runs the checks while the job runs, and prints each new finding once."""

import _thread
import time
from collections.abc import Callable, Sequence

from hwcfg._base.printable import escaped
from hwcfg._watch.checks.endings import working_processes
from hwcfg._watch.checks.registry import CHECKS, URGENT_CHECKS, Check, findings_of
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Alert, Entry, Process, Record, Remark, Stack
from hwcfg._watch.roles import Roles
from hwcfg._watch.summary import finding_line

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 20, 60
# The shares of a CPU that the regular runs of all the checks and the urgent runs may take.
_CPU_SHARE, _URGENT_CPU_SHARE, _URGENT_BURST = 0.0001, 0.001, 60
_WANT_STACKS = ("stalled", "straggler")
_MAX_STACKS = 16
_STACK_INTERVAL = 600


class Alerts:
    """Decides when to run the checks, and tells the user what they find."""

    def __init__(self, record: Record, say: Callable[[str], None]) -> None:
        self._record, self._say = record, say
        self._is_urgent = self._has_failed = False
        self._said: set[tuple[str, str, str]] = set()
        self._all_due, self._urgent_allowed = float(_SHORTEST_INTERVAL), -float(_URGENT_BURST)
        self._stacks_due: dict[str, float] = {}
        self._entries: list[Entry] = []

    def check(self, now: float, *, has_news: bool, is_closing_in: bool) -> bool:
        """Runs the checks that are due, and returns whether there were any."""
        self._is_urgent |= has_news or is_closing_in
        if now >= self._all_due:
            pause = self._run(CHECKS, now) / _CPU_SHARE
            self._all_due = now + min(max(pause, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        elif self._is_urgent and now >= self._urgent_allowed:
            pause = self._run(URGENT_CHECKS, now) / _URGENT_CPU_SHARE
            # After a quiet time, several runs may follow each other at once.
            self._urgent_allowed = max(self._urgent_allowed, now - _URGENT_BURST) + pause
        else:
            return False
        self._is_urgent = False
        return True

    def _run(self, checks: Sequence[Check], now: float) -> float:
        """Returns the CPU time that the checks took."""
        start = time.thread_time()
        try:
            findings = findings_of(self._record, checks)
        except Exception as error:  # The record must go on, so that a later hwcfg can explain it.
            findings = []
            if not self._has_failed:
                self._has_failed = True
                self._entries.append(Remark(now, f"A check failed during the run: {error!r}"))
        if checks is CHECKS and not any(finding.id == "stalled" for finding in findings):
            # The job has moved on, so another stall would be news again.
            self._said = {key for key in self._said if key[0] != "stalled"}
            self._stacks_due.pop("stalled", None)
        for finding in findings:
            key = (finding.id, finding.subject, finding.severity)
            if finding.severity != "note" and key not in self._said:
                self._said.add(key)
                self._entries.append(Alert(now, finding.id, finding.message))
                self._say(finding_line(finding))
            if finding.stacks and (finding.id, "stacks", "") not in self._said:
                self._said.add((finding.id, "stacks", ""))
                self._say("\n".join(f"hwcfg:   {escaped(line)}" for line in finding.stacks))
            if finding.id in _WANT_STACKS and now >= self._stacks_due.get(finding.id, 0):
                self._stacks_due[finding.id] = now + _STACK_INTERVAL
                _thread.start_new_thread(self._read_stacks, (self._suspects(finding), now))
        return time.thread_time() - start

    def _suspects(self, finding: Finding) -> list[Process]:
        roles, record = Roles(self._record), self._record
        working = working_processes(record.samples[-1], roles)
        trainers = [record.processes[p] for p in sorted(working) if not roles.is_worker(p)]
        trainers.sort(key=lambda process: roles.rank_of(process.id) not in finding.ranks)
        return trainers[:_MAX_STACKS]

    def _read_stacks(self, processes: list[Process], now: float) -> None:
        from hwcfg._watch.stacks import read_stack

        self._entries.extend([read_stack(process, now) for process in processes])

    def take_entries(self) -> list[Entry]:
        """Returns the alerts and the stacks that are new since the last call."""
        entries = [self._entries.pop(0) for _ in range(len(self._entries))]
        if any(isinstance(entry, Stack) for entry in entries):
            self._all_due = 0
        return entries
