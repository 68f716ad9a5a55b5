"""Checks for shared memory, disk space and file descriptors that are used up, or nearly so."""

from collections.abc import Iterator

from hwcfg._base.printable import escaped
from hwcfg._base.units import binary_size, capitalized, counted, duration
from hwcfg._watch.checks.windows import Window
from hwcfg._watch.finding import Finding, Severity
from hwcfg._watch.record import SHARED_MEMORY_DISK, Disk, FailedSharedMemory, Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import DiskSpace, Sample
from hwcfg._watch.status import SIGBUS, signal_of

_NEARLY_FULL_PERCENT = 90
_FULL_BYTES = 1 << 20
# A job that fails this soon after something was used up has probably failed because of it.
_FAILURE_SECONDS = 60
# A loader has about this many batches in flight at most, so a larger /dev/shm was not the cause.
_BATCHES_IN_FLIGHT = 32
_OVERFLOW_SECONDS = 15
_DISK_REMEDY = (
    "Free some space, keep fewer checkpoints (save_total_limit), or write to a larger disk. Check "
    "that the last checkpoint is complete."
)
_SHM_REMEDY = (
    "Enlarge it: docker run --shm-size=16g or --ipc=host, or in Kubernetes an emptyDir with medium "
    "Memory. Or lower num_workers, prefetch_factor or the batch size."
)


def _readings(record: Record, disk: int) -> list[tuple[Sample, DiskSpace]]:
    return [(s, space) for s in record.samples for space in s.disks if space.disk == disk]


def _tightest(readings: list[tuple[Sample, DiskSpace]]) -> tuple[Sample, DiskSpace]:
    """Returns the latest of the readings that have the least space."""
    return min(reversed(readings), key=lambda pair: (pair[1].free_inodes != 0, pair[1].free_bytes))


def _is_nearly_full(space: DiskSpace) -> bool:
    return 100 * space.free_bytes <= (100 - _NEARLY_FULL_PERCENT) * space.total_bytes


def _failed_allocation(record: Record, roles: Roles, space: DiskSpace) -> Finding | None:
    for failure in record.events:
        if not isinstance(failure, FailedSharedMemory):
            continue
        # A process that is killed while it allocates leaves the same kind of file behind.
        end = record.exits.get(-1 if failure.id is None else failure.id)
        batches = 1 if end and signal_of(end.status) else _BATCHES_IN_FLIGHT
        is_ours = failure.id is not None or record.failed_after(failure.time, _FAILURE_SECONDS)
        if not is_ours or failure.size * batches <= space.free_bytes:
            continue
        who = "A process" if failure.id is None else capitalized(roles.label(failure.id))
        message = (
            f"{who} could not get {binary_size(failure.size)} of shared memory for a tensor. "
            f"/dev/shm holds {binary_size(space.total_bytes)} in all."
        )
        ranks = () if failure.id is None else roles.ranks_of(failure.id)
        return Finding("shm-full", "error", message, _SHM_REMEDY, failure.time, ranks)
    return None


def check_shared_memory(record: Record, roles: Roles) -> Iterator[Finding]:
    readings = _readings(record, SHARED_MEMORY_DISK)
    if not readings:
        return
    # A job can mount a /dev/shm of its own after it has started.
    readings = [pair for pair in readings if pair[1].total_bytes == readings[-1][1].total_bytes]
    sample, space = _tightest(readings)
    if finding := _failed_allocation(record, roles, space):
        yield finding
        return
    if not _is_nearly_full(space):
        return
    bus_errors = [
        end
        for end in record.exits.values()
        if signal_of(end.status) == SIGBUS and abs(end.time - sample.time) < _FAILURE_SECONDS
    ]
    workers = sum(map(roles.is_worker, sample.processes))
    used = space.total_bytes - space.free_bytes
    taken = readings[0][1].free_bytes - space.free_bytes
    own = sample.system.mapped_bytes + sample.system.written_bytes
    # Another program may have filled it, which does not matter to a job that does not use it.
    if not (bus_errors or workers or (used / 10 <= taken <= 2 * own)):
        return
    message = (
        f"/dev/shm was {used / max(space.total_bytes, 1):.0%} full after {duration(sample.time)}, "
        f"with {binary_size(space.free_bytes)} of {binary_size(space.total_bytes)} left."
    )
    if bus_errors:
        message += f" That is why {roles.label(bus_errors[0].id)} got SIGBUS."
    elif workers:
        message += f" The job had {counted(workers, 'loader worker')}, whose batches go there."
    is_fatal = bus_errors or record.failed_after(sample.time, _FAILURE_SECONDS)
    ranks = roles.ranks_of(*(end.id for end in bus_errors[:1]))
    severity: Severity = "error" if is_fatal else "warning"
    yield Finding("shm-full", severity, message, _SHM_REMEDY, sample.time, ranks)


def _main_writer(record: Record, roles: Roles, last: Sample) -> int | None:
    """Returns the process that made most of the job's recent writes, if one did."""
    first = record.sample_at(last.time - 600)
    least = Window(first, last).rise("written_bytes") / 2
    # The writer may have died by the time of the last sample.
    usages = {**record.sample_at(last.time - 0.001).processes, **last.processes}
    for process, usage in usages.items():
        before = first.processes[process].written_bytes if process in first.processes else 0
        if usage.written_bytes - before > least and not roles.is_wrapper(process):
            return process
    return None


def _overflow(record: Record, roles: Roles, disk: Disk) -> Finding | None:
    """Finds a write that filled the disk between two samples, and whose file was then deleted."""
    if not disk.is_written or not record.has_failed:
        return None
    for sample in record.samples_between(record.seconds - _OVERFLOW_SECONDS, record.seconds):
        space = next((space for space in sample.disks if space.disk == disk.id), None)
        written = Window(record.sample_at(sample.time - 1.5), sample).rise("written_bytes")
        if space and written >= _FULL_BYTES and 0.95 <= written / max(space.free_bytes, 1) <= 1.05:
            writer = _main_writer(record, roles, sample)
            who = "the job" if writer is None else roles.label(writer)
            message = (
                f"Just before the job failed, {who} wrote {binary_size(written)}, and the disk at "
                f"{escaped(disk.mount_point[:200])} has room for {binary_size(space.free_bytes)}. "
                "The file probably did not fit, and was deleted."
            )
            ranks = () if writer is None else roles.ranks_of(writer)
            return Finding("disk-full", "error", message, _DISK_REMEDY, sample.time, ranks)
    return None


def _disk_finding(record: Record, roles: Roles, disk: Disk) -> Finding | None:
    readings = _readings(record, disk.id)
    if not readings:
        return None
    sample, space = _tightest(readings)
    is_full = space.free_bytes < _FULL_BYTES or space.free_inodes == 0
    has_failed = record.failed_after(sample.time, _FAILURE_SECONDS)
    written = sample.system.written_bytes
    taken = min(readings[0][1].free_bytes - space.free_bytes, written)
    # A large disk that is 90% full is no danger to a job that writes far less than is left.
    is_near = _is_nearly_full(space) and taken >= space.free_bytes
    if not ((disk.is_written and (is_full or is_near)) or (is_full and has_failed)):
        return _overflow(record, roles, disk)
    left = "no inodes" if space.free_inodes == 0 else binary_size(space.free_bytes)
    message = (
        f"The disk at {escaped(disk.mount_point[:200])} had {left} left of "
        f"{binary_size(space.total_bytes)} after {duration(sample.time)}."
    )
    writer = _main_writer(record, roles, sample)
    if written >= 1024:
        message += f" The job had written {binary_size(written)} in all"
        message += "." if writer is None else f", lately most of it from {roles.label(writer)}."
    return Finding(
        "disk-full",
        "error" if has_failed and (is_full or is_near) else "warning",
        message,
        _DISK_REMEDY,
        sample.time,
        () if writer is None else roles.ranks_of(writer),
        subject=f"{disk.id} {is_full}",
    )


def check_disks(record: Record, roles: Roles) -> Iterator[Finding]:
    for disk in record.disks.values():
        if disk.id != SHARED_MEMORY_DISK and (finding := _disk_finding(record, roles, disk)):
            yield finding


def check_open_files(record: Record, roles: Roles) -> Iterator[Finding]:
    sample = max(reversed(record.samples), key=lambda sample: sample.system.open_files_percent)
    if sample.system.open_files_percent < _NEARLY_FULL_PERCENT:
        return
    limited = [usage for usage in sample.processes.values() if usage.open_files_limit]
    if not limited:
        return
    usage = max(limited, key=lambda usage: usage.open_files / usage.open_files_limit)
    limit = usage.open_files_limit
    count = min(usage.open_files, limit)
    yield Finding(
        "too-many-files",
        "error" if record.failed_after(sample.time, _FAILURE_SECONDS) else "warning",
        f"{capitalized(roles.label(usage.id))} had used {count:,} of its {limit:,} file "
        f"descriptors after {duration(sample.time)}.",
        "Each tensor that is kept from a DataLoader's workers holds a descriptor, so clone() what "
        "you keep. Otherwise look for files that are never closed, or raise the limit (ulimit -n).",
        sample.time,
        roles.ranks_of(usage.id),
    )
