"""Builds synthetic records of runs, for the tests of `hwcfg run` and `hwcfg explain`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hwcfg._watch.record import Disk, End, Entry, Exit, Gpu, Header, Process, Record
from hwcfg._watch.record_format import entry_line, header_line
from hwcfg._watch.roles import WORKER_NAME
from hwcfg._watch.sample import DiskSpace, GpuUsage, ProcessUsage, Sample, System

MIB, GIB = 1 << 20, 1 << 30
STARTED = 1_790_000_000.0


def header(host: str = "node1", started: float = STARTED, attached: bool = False) -> Header:
    return Header(host=host, started=started, attached=attached, hwcfg="1.0")


def sample(
    time: float,
    processes: Iterable[ProcessUsage] = (),
    disks: Iterable[DiskSpace] = (),
    gpus: Iterable[GpuUsage] = (),
    **system: Any,
) -> Sample:
    """Builds a sample. The other keywords are fields of System."""
    rows = json.dumps(list(processes), separators=(",", ":")).encode()
    return Sample(float(time), System(**system), tuple(disks), tuple(gpus), rows)


def record_of(*entries: Entry, **header_fields: Any) -> Record:
    record = Record(header(**header_fields))
    for entry in entries:
        record.add(entry)
    return record


def job_processes(ranks: int, workers: int) -> list[Process]:
    """Returns torchrun, its ranks and each rank's loader workers. No ranks means a plain script."""
    processes = [Process(0, 0.0, 1000, None, "pt_elastic" if ranks else "python")]
    processes += [Process(1 + r, 0.0, 1001 + r, 0, "python", r, 0) for r in range(ranks)]
    for trainer in processes[1:] or processes[:1]:
        for _ in range(workers):
            number = len(processes)
            fields = {"id": number, "pid": 1000 + number, "parent": trainer.id, "forked": True}
            processes.append(trainer._replace(name=WORKER_NAME, **fields))
    return processes


def sound_run(
    seconds: float = 60,
    *,
    step: float = 1,
    ranks: int = 0,
    workers: int = 0,
    gpus: int = 0,
    limit: int | None = None,
    status: int | None = 0,
    ended: bool = True,
    **header_fields: Any,
) -> Record:
    """Builds the record of a steady job with nothing wrong, on a host with 64 CPUs and 512 GiB.

    Each trainer holds 1 GiB and keeps a CPU busy, and each worker holds 100 MiB and uses a quarter
    of a CPU. Each GPU is 90% busy and draws 400 W.

    Args:
        step: The seconds between samples.
        limit: The memory limit of the job's cgroup.
        status: The job's wait status.
        ended: If false, the record has no end.
    """
    processes = job_processes(ranks, workers)
    loads = {"pt_elastic": (0.0, 200 * MIB), "python": (1.0, GIB), WORKER_NAME: (0.25, 100 * MIB)}
    job_bytes = sum(loads[process.name][1] for process in processes)
    cards = [
        Gpu(index, "NVIDIA H100 80GB HBM3", f"0000:{index + 1:02x}:00.0", 80 * GIB, 0.0)
        for index in range(gpus)
    ]
    record = record_of(Disk(0, "/dev/shm"), *cards, *processes, **header_fields)
    for number in range(int(seconds / step) + 1):
        ms = round(number * step * 1000)
        rows = [_steady_process(process.id, ms, *loads[process.name]) for process in processes]
        readings = [
            GpuUsage(index, ms * 9 // 10, ms, 60 * GIB, 60 * GIB, 400_000, 400 * ms)
            for index in range(gpus)
        ]
        group = {"group_bytes": job_bytes, "group_limit": limit, "group_level": 0} if limit else {}
        record.add(
            sample(
                ms / 1000,
                rows,
                [DiskSpace(0, 64 * GIB, 63 * GIB, 1_000_000)],
                readings,
                cpu_ms=sum(row.cpu_ms for row in rows),
                cpus=64,
                job_bytes=job_bytes,
                host_bytes=job_bytes + 8 * GIB,
                host_limit=512 * GIB,
                group_oom_kills=0,
                host_oom_kills=0,
                read_bytes=sum(row.read_bytes for row in rows),
                **group,
            )
        )
    if ended:
        for process in reversed(processes):
            record.add(Exit(process.id, float(seconds), 0 if process.id else status))
        record.add(End(float(seconds), status))
    return record


def _steady_process(number: int, ms: int, cpus: float, size: int) -> ProcessUsage:
    busy_ms = round(ms * cpus)
    return ProcessUsage(
        number,
        state=ord("R" if cpus == 1 else "S"),
        cpu_ms=busy_ms,
        main_thread_ms=busy_ms,
        anonymous_kib=size >> 10,
        own_kib=size >> 10,
        faults=busy_ms,
        read_bytes=busy_ms * 1000,
        open_files=20,
        open_files_limit=1024,
    )


def to_bytes(record: Record) -> bytes:
    return header_line(record.header) + b"".join(map(entry_line, record.entries()))


def save(record: Record, path: Path) -> str:
    path.write_bytes(to_bytes(record))
    return str(path)
