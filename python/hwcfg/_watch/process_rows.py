"""The rows of the tables of processes: each rank with its loader workers, and other large ones."""

from collections import defaultdict
from typing import NamedTuple

from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import ProcessUsage, Sample

_MIN_SPAN_SECONDS = 0.1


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


class _Totals:
    """What one process and its workers have used up to some sample."""

    peak_kib = workers = own_ms = 0
    seconds = worker_ms = worker_seconds = 0.0
    first: tuple[float, int] | None = None

    def note(self, time: float, cpu_ms: int) -> None:
        """Takes the CPU time of the process itself."""
        self.first = self.first or (time, cpu_ms)
        self.seconds, self.own_ms = time - self.first[0], cpu_ms - self.first[1]

    @property
    def cpus(self) -> float | None:
        own = busy_cpus(self.own_ms, self.seconds)
        return None if own is None else own + (busy_cpus(self.worker_ms, self.worker_seconds) or 0)


class ProcessRows:
    """Builds the rows for one record. Build a new one when the record has new processes."""

    def __init__(self, record: Record) -> None:
        self._record, self._roles = record, Roles(record)
        self._owners: dict[int, int] = {}
        self._roles_by_owner: dict[int, tuple[str, bool, int | None]] = {}

    def between(self, before: Sample, after: Sample) -> list[ProcessRow]:
        """Returns the memory at `after`, and the use of CPUs since `before`."""
        earlier, seconds = before.processes, after.time - before.time
        rows = []
        for owner, usages in self._by_owner(after).items():
            cpus = busy_cpus(sum(_cpu_ms_since(earlier, usage) for usage in usages), seconds)
            workers = sum(usage.id != owner for usage in usages)
            rows.append(self._row(owner, workers, sum(usage.own_kib for usage in usages), cpus))
        return rows

    def of_whole_run(self) -> list[ProcessRow]:
        """Returns the peak memory, the most workers at once, and the average use of CPUs.

        A thinned record has forgotten most workers of early epochs. So their use of CPUs is the
        average over the samples whose processes are all known.
        """
        known, totals = self._record.processes, defaultdict[int, _Totals](_Totals)
        earlier: dict[int, ProcessUsage] = {}
        earlier_time = 0.0
        for sample in self._record.samples:
            processes, span = sample.processes, sample.time - earlier_time
            is_complete = processes.keys() <= known.keys()
            for owner, usages in self._by_owner(sample).items():
                if owner not in known:
                    continue
                total, workers = totals[owner], [u for u in usages if u.id != owner]
                total.peak_kib = max(total.peak_kib, sum(usage.own_kib for usage in usages))
                total.workers = max(total.workers, len(workers))
                if owner in processes:
                    total.note(sample.time, processes[owner].cpu_ms)
                if is_complete:
                    total.worker_seconds += span
                    for worker in workers:
                        # A new worker also stands for those that came and went in a long span.
                        age = max(sample.time - known[worker.id].time, 0) + 1
                        total.worker_ms += _cpu_ms_since(earlier, worker) * max(span / age, 1)
            earlier, earlier_time = processes, sample.time
        return [self._row(owner, t.workers, t.peak_kib, t.cpus) for owner, t in totals.items()]

    def _by_owner(self, sample: Sample) -> dict[int, list[ProcessUsage]]:
        members = defaultdict(list)
        for usage in sample.processes.values():
            members[self._owner_of(usage.id)].append(usage)
        return members

    def _owner_of(self, process: int) -> int:
        if process not in self._owners:
            is_worker = self._roles.is_worker(process)
            parents = self._roles.possible_trainers(process) if is_worker else []
            self._owners[process] = parents[0] if parents else process
        return self._owners[process]

    def _row(self, owner: int, workers: int, kib: int, cpus: float | None) -> ProcessRow:
        if owner not in self._roles_by_owner:
            roles = self._roles
            described = roles.label(owner), roles.is_trainer(owner), roles.rank_of(owner)
            self._roles_by_owner[owner] = described
        return ProcessRow(owner, *self._roles_by_owner[owner], workers, kib << 10, cpus)


def busy_cpus(cpu_ms: float, seconds: float) -> float | None:
    """Returns None for a span so short that the kernel's ticks say little about it."""
    return max(cpu_ms, 0) / 1000 / seconds if seconds >= _MIN_SPAN_SECONDS else None


def _cpu_ms_since(earlier: dict[int, ProcessUsage], usage: ProcessUsage) -> int:
    return usage.cpu_ms - (earlier[usage.id].cpu_ms if usage.id in earlier else 0)


def most_important(rows: list[ProcessRow], count: int) -> list[ProcessRow]:
    """Keeps the largest process, then ranks, then the largest others, and lists ranks first."""
    by_size = sorted(rows, key=lambda row: -row.own_bytes)
    kept = (by_size[:1] + sorted(by_size[1:], key=lambda row: not _is_rank(row)))[:count]
    return sorted(kept, key=lambda row: (not _is_rank(row), _is_rank(row) and row.rank))


def _is_rank(row: ProcessRow) -> bool:
    return row.is_trainer and row.rank is not None
