"""The record of a run: its samples, and the entries that say what happened between them.

Every `time` is in seconds since the watch began. record_format.py turns entries into lines.
"""

import bisect
from typing import Any, NamedTuple

from hwcfg._watch.sample import Sample

# The `id` of the Disk that is /dev/shm.
SHARED_MEMORY_DISK = 0


class Header(NamedTuple):
    """The first entry.

    Attributes:
        host: The machine's name.
        started: When the watch began, in seconds since 1970.
        attached: The job was already running (`--pid`), so the record misses its start.
        hwcfg: The version that wrote the record.
    """

    host: str
    started: float
    attached: bool
    hwcfg: str


class Process(NamedTuple):
    """A process of the job. A later entry with the same `id` replaces this one, as after exec().

    Attributes:
        id: Its number in this record. The job's first process is 0.
        time: When it was first seen.
        pid: Its PID.
        parent: The `id` of the process that started it, if that is part of the job.
        name: The kernel's name for it (comm), such as "python" or "pt_data_worker".
        rank: The rank in its environment, which its children inherit.
        rank_source: The position in `roles.RANK_VARIABLES` of the variable that gave the rank.
        forked: It is a fork that has not run another program.
        is_shell: It is a shell, even if it is named after the script that it runs.
    """

    id: int
    time: float
    pid: int
    parent: int | None
    name: str
    rank: int | None = None
    rank_source: int | None = None
    forked: bool = False
    is_shell: bool = False


class Exit(NamedTuple):
    """The end of process `id`. `status` is as waitpid() gives it, or None if it was missed."""

    id: int
    time: float
    status: int | None


class Disk(NamedTuple):
    """A file system that is watched. `is_written` is true once the job was seen to write it."""

    id: int
    mount_point: str
    is_written: bool = False


class FailedSharedMemory(NamedTuple):
    """torch left a file of `size` bytes in /dev/shm without its pages, in process `id` if known."""

    id: int | None
    time: float
    size: int


class Signal(NamedTuple):
    """A request to end the job, such as Ctrl-C, that came from outside it."""

    time: float
    number: int


class Gap(NamedTuple):
    """The watcher did not run from `time` to `until`, as when a scheduler suspends the job."""

    time: float
    until: float


class Stack(NamedTuple):
    """The Python stack of a process's main thread, innermost frame first, or why it is missing."""

    id: int
    time: float
    frames: list[str]
    error: str | None = None


class Gpu(NamedTuple):
    """A GPU that the job can see. A later entry with the same `gpu` replaces this one.

    Attributes:
        gpu: Its `Gpu.index`. One that the job uses although a mask hides it gets the next number.
        name, pci_bus_id, total_bytes: The same as the fields of `hwcfg.Gpu`.
        used_since: When the job was first seen to use it, or None.
        processes: The `id` of each process of the job that the driver last listed on it. It is
            empty if `used_since` rests only on a rise in the GPU's memory.
        granted: A scheduler gave it to the job.
    """

    gpu: int
    name: str | None
    pci_bus_id: str | None
    total_bytes: int | None
    used_since: float | None = None
    processes: list[int] = []  # noqa: RUF012
    granted: bool = False


class GpuHealth(NamedTuple):
    """A card's health at the start, and whenever it changed. `card` has CardHealth's fields."""

    time: float
    card: dict[str, Any]


class Alert(NamedTuple):
    """The watcher printed a finding while the job ran."""

    time: float
    finding_id: str
    message: str


class Remark(NamedTuple):
    """Something that the watcher could not see, in a sentence for the user."""

    time: float
    text: str


class End(NamedTuple):
    """The last entry.

    Attributes:
        status: The job's status as waitpid() gives it, or None if it is unknown.
        detached: The user stopped watching a job that was still running.
    """

    time: float
    status: int | None
    detached: bool = False


Entry = (
    Sample
    | Process
    | Exit
    | Disk
    | FailedSharedMemory
    | Signal
    | Gap
    | Stack
    | Gpu
    | GpuHealth
    | Alert
    | Remark
    | End
)


class Record:
    """All that is known about one run on one machine.

    Attributes:
        samples: The samples in order of time. Old ones lie further apart than recent ones.
        processes, exits, disks, gpus: Those entries by their `id`, or for a GPU by its index.
        events: The other entries in order of time.
        end: The last entry, or None if the job is still running or the record breaks off.
        is_growing: A watcher is still writing the record. This is not stored in the file.
    """

    def __init__(self, header: Header) -> None:
        self.header = header
        self.samples: list[Sample] = []
        self.processes: dict[int, Process] = {}
        self.exits: dict[int, Exit] = {}
        self.disks: dict[int, Disk] = {}
        self.gpus: dict[int, Gpu] = {}
        self.events: list[
            FailedSharedMemory | Signal | Gap | Stack | GpuHealth | Alert | Remark
        ] = []
        self.end: End | None = None
        self.is_growing = False

    def add(self, entry: Entry) -> None:
        match entry:
            case Sample():
                self.samples.append(entry)
            case Process():
                self.processes[entry.id] = entry
            case Exit():
                self.exits[entry.id] = entry
            case Disk():
                self.disks[entry.id] = entry
            case Gpu():
                self.gpus[entry.gpu] = entry
            case End():
                self.end = entry
            case _:
                self.events.append(entry)

    def entries(self) -> list[Entry]:
        """Returns the entries that rebuild this record, in order of time where they have one."""
        timed = [*self.processes.values(), *self.exits.values(), *self.events, *self.samples]
        timed.sort(key=lambda entry: entry.time)
        last = [self.end] if self.end else []
        return [*self.disks.values(), *self.gpus.values(), *timed, *last]

    @property
    def seconds(self) -> float:
        """The time that the record covers."""
        if self.end:
            return self.end.time
        return self.samples[-1].time if self.samples else 0.0

    @property
    def breaks_off(self) -> bool:
        """Whether the watcher stopped before the job's end was recorded."""
        return not self.end and not self.is_growing

    @property
    def has_failed(self) -> bool:
        """Whether the job is known to have ended with a status other than 0."""
        return bool(self.end and self.end.status)

    def failed_after(self, time: float, within: float) -> bool:
        """Whether the job failed, at most `within` seconds after `time`."""
        return self.has_failed and self.seconds - time <= within

    def samples_between(self, start: float, stop: float) -> list[Sample]:
        """Returns the samples from time `start` to time `stop`, both included."""
        first = bisect.bisect_left(self.samples, start, key=_time_of)
        return self.samples[first : bisect.bisect_right(self.samples, stop, key=_time_of)]

    def sample_at(self, time: float) -> Sample:
        """Returns the last sample up to `time`, or the first one. There must be a sample."""
        return self.samples[max(bisect.bisect_right(self.samples, time, key=_time_of) - 1, 0)]

    def sample_after(self, time: float) -> Sample:
        """Returns the first sample from `time` on, or the last one. There must be a sample."""
        index = bisect.bisect_left(self.samples, time, key=_time_of)
        return self.samples[min(index, len(self.samples) - 1)]


def _time_of(sample: Sample) -> float:
    return sample.time
