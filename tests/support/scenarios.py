"""Builds records of runs whose behaviour changes over time, to test each finding's rule."""

from collections.abc import Callable

from hwcfg._watch.explanation import explain
from hwcfg._watch.record import Disk, End, Exit, Record
from hwcfg._watch.roles import WORKER_NAME
from hwcfg._watch.sample import ProcessUsage
from support.records import GIB, MIB, job_processes, record_of, sample

TOTALS = {name for name in ProcessUsage._fields if name.endswith(("_ms", "_bytes", "faults"))}
# What each kind of process does in a second of sound training, and what it holds.
TRAINING = {
    "pt_elastic": {"cpu_ms": 3, "written_bytes": 500, "own_kib": 200 << 10},
    "python": {"cpu_ms": 950, "written_bytes": 80, "faults": 500, "own_kib": 1 << 20},
    WORKER_NAME: {"cpu_ms": 250, "written_bytes": 400, "faults": 500, "own_kib": 100 << 10},
}
IDLE = {"cpu_ms": 0, "written_bytes": 0, "faults": 0}


def run(
    seconds: int,
    behaviour: Callable = lambda time, process: {},
    system: Callable = lambda time: {},
    *,
    ranks: int = 0,
    workers: int = 0,
    limit: int | None = None,
    extra=(),
    deaths=(),
    status: int | str = 0,
    **header_fields,
) -> Record:
    """Builds a record with a sample for each second.

    Args:
        behaviour: Gives the fields of a ProcessUsage that differ from TRAINING at that time. For a
            running total it gives the rise in that second.
        system: Gives the fields of System that differ, and optionally "disks" and "gpus".
        limit: The memory limit of the job's cgroup.
        extra: More processes, or replacements for those with the same id.
        deaths: The Exit of each process that ends early.
        status: The job's wait status, or "running" or "broken-off".
    """
    processes = [*{p.id: p for p in (*job_processes(ranks, workers), *extra)}.values()]
    disks = (Disk(0, "/dev/shm"), Disk(1, "/data", True), Disk(2, "/"))
    record = record_of(*disks, *processes, *deaths, **header_fields)
    totals = {process.id: dict.fromkeys(TOTALS, 0) for process in processes}
    for time in range(seconds + 1):
        rows = []
        for process in processes:
            end = record.exits.get(process.id)
            if time < process.time or (end and time >= end.time):
                continue
            now = TRAINING.get(process.name, {"cpu_ms": 0, "own_kib": 0}) | behaviour(time, process)
            now.setdefault("main_thread_ms", min(now["cpu_ms"] + now.get("wait_ms", 0), 1000))
            now.setdefault("anonymous_kib", now["own_kib"])
            for name in TOTALS:
                totals[process.id][name] += now.get(name, 0) if time else 0
            rows.append(ProcessUsage(process.id, **now | totals[process.id]))
        job_bytes = sum(row.own_kib for row in rows) << 10
        fields = {
            name: sum(each[name] for each in totals.values())
            for name in ("cpu_ms", "wait_ms", "read_bytes", "written_bytes")
        }
        fields |= {"cpus": 16, "job_bytes": job_bytes, "group_oom_kills": 0, "host_oom_kills": 0}
        fields |= {"host_bytes": job_bytes + 512 * MIB, "host_limit": 512 * GIB}
        fields |= {"group_bytes": job_bytes, "group_limit": limit} if limit else {}
        record.add(sample(time, rows, **fields | system(time)))
    record.is_growing = status == "running"
    if isinstance(status, int):
        record.add(Exit(0, seconds, status))
        record.add(End(seconds, status))
    return record


def found(*records: Record) -> list[str]:
    return [finding.id for _, finding in explain(records).findings]


def only_finding(*records: Record):
    ((_, finding),) = explain(records).findings
    return finding
