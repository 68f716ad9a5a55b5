"""What a run used in all: its peak memory, its CPUs, and each GPU's memory, time and energy."""

from typing import NamedTuple

from hwcfg._watch.record import Record
from hwcfg._watch.sample import GpuUsage, System


class MemoryUse(NamedTuple):
    """The memory in use under one limit, without the page cache.

    Attributes:
        scope: "cgroup" or "host". The use includes whatever else runs there.
    """

    scope: str
    used_bytes: int
    limit_bytes: int

    @property
    def free_bytes(self) -> int:
        return max(self.limit_bytes - self.used_bytes, 0)

    @property
    def fraction(self) -> float:
        return self.used_bytes / self.limit_bytes


class GpuTotals(NamedTuple):
    """One GPU over the whole run. `utilization` is the fraction of the time that a kernel ran."""

    gpu: int
    name: str | None
    used_by_job: bool
    peak_memory_bytes: int | None
    total_bytes: int | None
    utilization: float | None
    energy_joules: float | None


class Usage(NamedTuple):
    """The totals of one run. The field names are the keys of the JSON.

    Attributes:
        peak_memory_bytes, memory_limit_bytes, memory_scope: The highest use under the limit that
            the job came nearest to, as in MemoryUse.
        peak_job_bytes: The most that the job's own processes held.
        mean_cpus, cpu_share: The CPUs that the job kept busy on average, and those that it may use.
    """

    peak_memory_bytes: int | None
    memory_limit_bytes: int | None
    memory_scope: str | None
    peak_job_bytes: int | None
    mean_cpus: float | None
    cpu_share: float | None
    gpus: list[GpuTotals]


def memory_use(system: System, scope: str) -> MemoryUse | None:
    """Returns the use in the "cgroup" or on the "host", or None if that has no known limit."""
    used, limit = (
        (system.group_bytes, system.group_limit)
        if scope == "cgroup"
        else (system.host_bytes, system.host_limit)
    )
    return MemoryUse(scope, used, limit) if used is not None and limit else None


def nearest_limit(system: System) -> MemoryUse | None:
    """Returns the use under the limit that has the least room left."""
    group, host = memory_use(system, "cgroup"), memory_use(system, "host")
    if group and host:
        return group if group.free_bytes <= host.free_bytes else host
    return group or host


def gpu_utilization(before: GpuUsage, after: GpuUsage) -> float | None:
    """Returns the fraction of the time between two readings in which a kernel ran, if known."""
    measured = after.measured_ms - before.measured_ms
    return min(max(after.busy_ms - before.busy_ms, 0) / measured, 1.0) if measured > 0 else None


def _gpu_totals(record: Record) -> list[GpuTotals]:
    latest = {reading.gpu: reading for sample in record.samples for reading in sample.gpus}
    totals = []
    for index, gpu in sorted(record.gpus.items()):
        last = latest.get(index, GpuUsage(index))
        totals.append(
            GpuTotals(
                gpu=index,
                name=gpu.name,
                used_by_job=gpu.used_since is not None,
                peak_memory_bytes=last.peak_memory_bytes,
                total_bytes=gpu.total_bytes,
                utilization=gpu_utilization(GpuUsage(index), last),
                energy_joules=None if last.energy_mj is None else last.energy_mj / 1000,
            )
        )
    return totals


def usage_of(record: Record) -> Usage:
    systems = [sample.system for sample in record.samples]
    uses = filter(None, map(nearest_limit, systems))
    peak = min(uses, key=lambda use: use.limit_bytes - use.used_bytes, default=None)
    seconds = record.samples[-1].time if systems else 0
    return Usage(
        peak_memory_bytes=peak.used_bytes if peak else None,
        memory_limit_bytes=peak.limit_bytes if peak else None,
        memory_scope=peak.scope if peak else None,
        peak_job_bytes=max((system.job_bytes for system in systems), default=0) or None,
        mean_cpus=systems[-1].cpu_ms / 1000 / seconds if seconds else None,
        cpu_share=record.sample_at(seconds / 2).system.cpu_share if systems else None,
        gpus=_gpu_totals(record),
    )
