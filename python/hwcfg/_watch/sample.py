"""One reading of a job and of its machine. csrc/decode/sample.h lists the same fields in C.

A field that ends in `_ms`, and every count of events or of bytes moved, is a running total since
the watch began. So any two samples give the exact average between them, however many samples were
dropped in between. A value that could not be read is None.
"""

import functools
import json
from typing import NamedTuple


class System(NamedTuple):
    """The whole job, its cgroup and its host.

    Attributes:
        cpu_ms: The CPU time of the job's processes, including those that have ended.
        wait_ms: The time that the job's threads were ready to run but had no CPU.
        cpus: The number of CPUs on which some thread of the job may run.
        quota_millicpus: The tightest CPU quota of the job's cgroups, in thousandths of a CPU.
        periods, throttled_periods, throttled_ms: The quota's periods, those in which the quota ran
            out, and the time for which it then stopped the cgroup, summed over CPUs.
        job_bytes: The anonymous memory of the job's processes. A page that a fork still shares
            with its parent counts once.
        mapped_bytes: The resident pages of the files and shared memory that they have mapped.
        group_bytes, group_limit, group_level: The use without page cache and the limit of the
            cgroup that has the least room left, and how many levels above the job's own it is.
        host_bytes, host_limit: The host's memory that is not available, and all of its memory.
        shared_bytes: The tmpfs and shared memory in that cgroup, or else on the host.
        group_oom_kills, host_oom_kills: The processes that the kernel killed for lack of memory in
            the job's cgroup, and anywhere on the host.
        limit_hits: How often a cgroup of the job ran out of memory (v2) or reached its limit (v1).
        hit_limit, hit_level: The limit and the level of the cgroup that did so last.
        cpu_pressure_ms, memory_pressure_ms, io_pressure_ms: The time in which some task waited for
            each resource, in the job's cgroup under v2, and otherwise on the host.
        read_bytes, written_bytes: What the job's processes read and wrote through system calls.
        open_files_percent: The highest share of its limit on open files that any process uses.
    """

    cpu_ms: int = 0
    wait_ms: int = 0
    cpus: int | None = None
    quota_millicpus: int | None = None
    periods: int = 0
    throttled_periods: int = 0
    throttled_ms: int = 0
    job_bytes: int = 0
    mapped_bytes: int = 0
    group_bytes: int | None = None
    group_limit: int | None = None
    group_level: int | None = None
    host_bytes: int | None = None
    host_limit: int | None = None
    shared_bytes: int | None = None
    group_oom_kills: int | None = None
    host_oom_kills: int | None = None
    limit_hits: int = 0
    hit_limit: int | None = None
    hit_level: int | None = None
    cpu_pressure_ms: int | None = None
    memory_pressure_ms: int | None = None
    io_pressure_ms: int | None = None
    read_bytes: int = 0
    written_bytes: int = 0
    open_files_percent: int = 0

    @property
    def cpu_share(self) -> float | None:
        """The number of CPUs that the job may keep busy: its CPUs, or its quota if that is less."""
        quota = self.quota_millicpus and self.quota_millicpus / 1000
        return min(filter(None, (self.cpus, quota)), default=None)


class DiskSpace(NamedTuple):
    """The space on one file system. `disk` is the `id` of its `Disk` entry in the record."""

    disk: int
    total_bytes: int
    free_bytes: int
    free_inodes: int | None


class GpuUsage(NamedTuple):
    """One GPU, and whatever runs on it.

    Attributes:
        gpu: The GPU's `Gpu.index`.
        busy_ms, measured_ms: The time in which a kernel was running, and the time for which that
            is known. The GPU's use is the ratio of their increases.
        memory_bytes, peak_memory_bytes: The memory in use now, and the most seen so far.
        power_mw, energy_mj: The power in milliwatts now, and the energy in millijoules.
        slowed_ms, overheated_ms: The time in which the hardware throttled its clocks, and in which
            only the driver did so because of heat. The power cap and idle clocks do not count.
        slowdowns: How often either of those began.
    """

    gpu: int
    busy_ms: int = 0
    measured_ms: int = 0
    memory_bytes: int | None = None
    peak_memory_bytes: int | None = None
    power_mw: int | None = None
    energy_mj: int | None = None
    slowed_ms: int = 0
    overheated_ms: int = 0
    slowdowns: int = 0


class ProcessUsage(NamedTuple):
    """One process.

    Attributes:
        id: The `id` of its `Process` entry in the record. Unlike a PID, it is never used again.
        state: The code of the kernel's letter for its state, such as `ord("R")`.
        cpu_ms, wait_ms: The time that its threads ran, and were ready to run but had no CPU.
        main_thread_ms: The sum of those two for its main thread alone.
        disk_wait_ms: The time that its main thread was seen to wait for the disk.
        other_wait_ms: The time that a rank or a loader worker was seen to sleep or to wait for a
            socket.
        anonymous_kib: Its resident anonymous memory, including pages shared with its parent.
        own_kib: The part of that memory which it does not share with its parent.
        copied_kib: The pages that a fork has turned from shared into private ones.
        faults: Its page faults.
        read_bytes, written_bytes: What it read and wrote through system calls.
        open_files, open_files_limit: Its open file descriptors, and its limit on them.
    """

    id: int
    state: int = ord("S")
    cpu_ms: int = 0
    wait_ms: int = 0
    main_thread_ms: int = 0
    disk_wait_ms: int = 0
    other_wait_ms: int = 0
    anonymous_kib: int = 0
    own_kib: int = 0
    copied_kib: int = 0
    faults: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    open_files: int = 0
    open_files_limit: int = 0

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped the process."""
        return self.state in b"Tt"


class Sample(NamedTuple):
    """Everything that was read at one time.

    Attributes:
        time: The seconds since the watch began.
        processes_json: The rows of `processes` as JSON text, which takes a tenth of the memory.
    """

    time: float
    system: System
    disks: tuple[DiskSpace, ...] = ()
    gpus: tuple[GpuUsage, ...] = ()
    processes_json: bytes = b"[]"

    @property
    def processes(self) -> dict[int, ProcessUsage]:
        """The processes that were alive, by `id`. The result is shared, so do not change it."""
        return _parse_processes(self.processes_json)


@functools.lru_cache(maxsize=16)
def _parse_processes(text: bytes) -> dict[int, ProcessUsage]:
    return {row[0]: ProcessUsage._make(row) for row in json.loads(text)}
