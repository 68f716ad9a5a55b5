"""The rows of the tables of processes: each rank with its loader workers, and other large ones."""

import json
from collections import defaultdict
from typing import NamedTuple

from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import ProcessUsage, Sample

_CPU_MS, _OWN_KIB = map(ProcessUsage._fields.index, ("cpu_ms", "own_kib"))


class ProcessRow(NamedTuple):
    """One process together with its loader workers.

    Attributes:
        id, label: The process's `id`, and its name as `Roles.label` gives it.
        is_trainer, rank: Its role.
        workers: The number of its loader workers.
        own_bytes: The memory that they hold. A page that a fork still shares counts once.
        cpus: The CPUs that they keep busy, or None if that is unknown.
    """

    id: int
    label: str
    is_trainer: bool
    rank: int | None
    workers: int
    own_bytes: int
    cpus: float | None

    @property
    def title(self) -> str:
        plural = "" if self.workers == 1 else "s"
        return self.label + (f" and {self.workers} worker{plural}" if self.workers else "")


class ProcessRows:
    """Builds the rows for one record. Build a new one when the record has new processes."""

    def __init__(self, record: Record) -> None:
        self._record, self._roles = record, Roles(record)
        self._owners: dict[int, int] = {}
        self._roles_by_owner: dict[int, tuple[str, bool, int | None]] = {}

    def between(self, before: Sample, after: Sample) -> list[ProcessRow]:
        """Returns the memory at `after`, and the use of CPUs since `before`."""
        earlier, seconds = before.processes, after.time - before.time
        members = defaultdict(list)
        for usage in after.processes.values():
            members[self._owner_of(usage.id)].append(usage)
        rows = []
        for owner, usages in members.items():
            cpu_ms = sum(
                u.cpu_ms - (earlier[u.id].cpu_ms if u.id in earlier else 0) for u in usages
            )
            workers = sum(usage.id != owner for usage in usages)
            own_kib = sum(usage.own_kib for usage in usages)
            rows.append(self._row(owner, workers, own_kib, cpu_ms, seconds))
        return rows

    def of_whole_run(self) -> list[ProcessRow]:
        """Returns the peak memory, the most workers at once, and the average use of CPUs."""
        peak_kib, workers = defaultdict[int, int](int), defaultdict[int, int](int)
        cpu_ms: dict[int, int] = {}
        last_seen: dict[int, float] = {}
        for sample in self._record.samples:
            kib_now, workers_now = defaultdict[int, int](int), defaultdict[int, int](int)
            # Building a ProcessUsage for each row of a week's record would double the time.
            for row in json.loads(sample.processes_json):
                process = row[0]
                owner = self._owners.get(process) or self._owner_of(process)
                kib_now[owner] += row[_OWN_KIB]
                workers_now[owner] += owner != process
                cpu_ms[process] = row[_CPU_MS]
            for owner, kib in kib_now.items():
                peak_kib[owner] = max(peak_kib[owner], kib)
                workers[owner] = max(workers[owner], workers_now[owner])
                last_seen[owner] = sample.time
        total_ms = defaultdict[int, int](int)
        for process, ms in cpu_ms.items():
            total_ms[self._owner_of(process)] += ms
        rows = []
        for owner, kib in peak_kib.items():
            entry = self._record.processes.get(owner)
            seconds = last_seen[owner] - (entry.time if entry else 0)
            rows.append(self._row(owner, workers[owner], kib, total_ms[owner], seconds))
        return rows

    def _owner_of(self, process: int) -> int:
        if process not in self._owners:
            trainer = self._roles.trainer_of(process) if self._roles.is_worker(process) else None
            self._owners[process] = process if trainer is None else trainer
        return self._owners[process]

    def _row(self, owner: int, workers: int, kib: int, cpu_ms: int, seconds: float) -> ProcessRow:
        if owner not in self._roles_by_owner:
            roles = self._roles
            described = roles.label(owner), roles.is_trainer(owner), roles.rank_of(owner)
            self._roles_by_owner[owner] = described
        # The kernel counts CPU time in ticks, which say little about a shorter span.
        cpus = max(cpu_ms, 0) / 1000 / seconds if seconds >= 0.1 else None
        return ProcessRow(owner, *self._roles_by_owner[owner], workers, kib << 10, cpus)


def most_important(rows: list[ProcessRow], count: int) -> list[ProcessRow]:
    """Keeps the largest process, then ranks, then the largest others, and lists ranks first."""
    by_size = sorted(rows, key=lambda row: -row.own_bytes)
    kept = (by_size[:1] + sorted(by_size[1:], key=lambda row: not _is_rank(row)))[:count]
    return sorted(kept, key=lambda row: (not _is_rank(row), _is_rank(row) and row.rank))


def _is_rank(row: ProcessRow) -> bool:
    return row.is_trainer and row.rank is not None
