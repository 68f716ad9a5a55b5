"""Turns the C sampler's readings into entries, and keeps them in memory and in a file."""

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hwcfg import _core
from hwcfg._base.version import VERSION
from hwcfg._watch import thinning
from hwcfg._watch.record import (
    SHARED_MEMORY_DISK,
    Disk,
    End,
    Entry,
    Exit,
    FailedSharedMemory,
    Header,
    Process,
    Record,
    Remark,
)
from hwcfg._watch.record_file import RecordFile
from hwcfg._watch.roles import SHELLS
from hwcfg._watch.sample import DiskSpace, GpuUsage, Sample, System

if TYPE_CHECKING:
    from hwcfg._watch.gpu_monitor import GpuMonitor


def _process(*values: Any) -> Process:
    """The sampler's last value is the name of the executable, which the record does not keep."""
    return Process._make((*values[:-1], values[-1] in SHELLS))


_ENTRY_TYPES: dict[str, Any] = {"process": _process, "exit": Exit, "disk": Disk}
_MAX_ENDED_PROCESSES = 2000
_LAST_HEALTH_SECONDS = 0.7
_MAX_SHARED_MEMORY_FAILURES = 16


class Recorder:
    """Builds the record of one job.

    Attributes:
        record: The record so far, which is complete even if the file is not.
        file: The record's file.
        pids: The `id` of each living process, by PID. It is replaced, never changed.
    """

    def __init__(
        self, sampler: "_core.Sampler", out: str | None, warn: Callable[[str], None], attached: bool
    ) -> None:
        self._sampler = sampler
        header = Header(os.uname().nodename, time.time() - sampler.now(), attached, VERSION)
        self.record = Record(header)
        self.record.is_growing = True
        self.file = RecordFile(out, header, warn)
        self.pids: dict[int, int] = {}
        self._thinned_at = 0.0
        self._remarks: set[str] = set()
        self._failed_pids: set[int] = set()
        self._statuses: dict[int, int] = {}
        self._gpus: GpuMonitor | None = None
        if _core.read_file(None, f"proc/self/task/{os.getpid()}/children") is None:
            self.remark("This kernel does not list children, so only the first process is watched.")

    def watch_gpus(self) -> None:
        if _core.gpu_vendors():
            from hwcfg._watch.gpu_monitor import GpuMonitor

            attached = self.record.header.attached
            self._gpus = GpuMonitor(self._sampler.now, lambda: self.pids, attached=attached)

    def add(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.record.add(entry)
        self.file.append(entries)

    def remark(self, text: str) -> None:
        """Records, once, something that cannot be watched."""
        if text not in self._remarks:
            self._remarks.add(text)
            self.add([Remark(self._sampler.now(), text)])

    def note_status(self, pid: int, status: int) -> None:
        """Takes the status of a process from whoever reaped it, in case the sampler misses it."""
        if pid in self.pids:
            self._statuses[self.pids[pid]] = status
            return
        latest = next((p for p in reversed(self.record.processes.values()) if p.pid == pid), None)
        if latest and (end := self.record.exits.get(latest.id)) and end.status is None:
            self.add([end._replace(status=status)])

    def _entry(self, kind: str, values: tuple[Any, ...]) -> Entry:
        entry: Entry = _ENTRY_TYPES[kind](*values)
        if isinstance(entry, Exit):
            return entry._replace(status=self._statuses.pop(entry.id, entry.status))
        return entry

    def take_sample(self) -> list[Entry]:
        """Takes and records a sample. Returns the other entries that came with it."""
        now, system, disks, processes_json, events = self._sampler.sample()
        gpus: tuple[GpuUsage, ...] = ()
        entries: list[Entry] = []
        if self._gpus:
            gpus, entries = self._gpus.poll()
        sample = Sample(
            now, System._make(system), tuple(map(DiskSpace._make, disks)), gpus, processes_json
        )
        entries += [self._entry(kind, values) for kind, values in events if kind in _ENTRY_TYPES]
        is_later = not self.record.samples or now > self.record.samples[-1].time
        self.add([*entries, sample] if is_later else entries)
        if events:
            processes, exits = self.record.processes.values(), self.record.exits
            self.pids = {
                process.pid: process.id for process in processes if process.id not in exits
            }
            entries += self._handle_other_events(events, now)
        if (
            now - self._thinned_at >= thinning.FULL_SECONDS * (1 if self._thinned_at else 2)
            or len(self.record.exits) > _MAX_ENDED_PROCESSES
        ):
            self._thinned_at = now
            thinning.thin(self.record)
            self.file.rewrite(self.record)
        return entries

    def _handle_other_events(
        self, events: list[tuple[str, tuple[Any, ...]]], now: float
    ) -> list[Entry]:
        entries: list[Entry] = []
        for kind, values in events:
            if kind == "overflow":
                self.remark(f"The job has over {values[0]:,} processes. The rest are not watched.")
            elif kind == "no-pidfd":
                self.remark(
                    "hwcfg may miss how a process ends, because the kernel is older than 5.3, "
                    "forbids pidfds, or allows too few open files (ulimit -n)."
                )
            elif kind == "unallocated" and (failure := self._failed_allocation(now, *values)):
                entries.append(failure)
        self.add(entries)
        return entries

    def _failed_allocation(
        self, now: float, pid: int, size: int, modified: int
    ) -> FailedSharedMemory | None:
        """A file also has no pages for a moment while torch allocates it, which is no failure."""
        is_old = modified < self.record.header.started - 1
        failed = self._failed_pids
        if is_old or pid in failed or len(failed) >= _MAX_SHARED_MEMORY_FAILURES:
            return None
        free = next(
            (d.free_bytes for d in self.record.samples[-1].disks if d.disk == SHARED_MEMORY_DISK),
            size,
        )
        has_ended = _core.read_link(None, f"proc/{pid}/exe") is None
        if not has_ended and size <= free:
            return None
        failed.add(pid)
        process = next((p.id for p in self.record.processes.values() if p.pid == pid), None)
        return FailedSharedMemory(process, now, size)

    def close(self, end: End) -> bool:
        """Ends the record, and returns whether its file is complete."""
        if self._gpus and end.status != 0 and not end.detached:
            # A GPU's fault that ended the job came too late for the regular readings.
            self.add(self._gpus.finish(_LAST_HEALTH_SECONDS)[1])
        elif self._gpus:
            self._gpus.stop()
        self.add([end])
        self.record.is_growing = False
        if self.file.is_behind:
            self.file.rewrite(self.record)
        is_complete = not self.file.is_behind
        self.file.close()
        return is_complete
