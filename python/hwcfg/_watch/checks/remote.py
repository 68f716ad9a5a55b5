"""Notices a command that only asks something else to run the real job, out of hwcfg's sight."""

from collections.abc import Iterator

from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Process, Record
from hwcfg._watch.roles import Roles
from hwcfg._watch.sample import Sample

_CLIENTS = frozenset(
    ("srun", "sbatch", "ssh", "pdsh", "docker", "podman", "kubectl", "jsrun", "aprun")
)


def remote_client(record: Record, sample: Sample) -> Process | None:
    """Returns a process of that kind that was running when the sample was taken."""
    processes = (record.processes.get(process) for process in sample.processes)
    return next((process for process in processes if process and process.name in _CLIENTS), None)


def check_remote(record: Record, roles: Roles) -> Iterator[Finding]:
    if client := remote_client(record, record.sample_at(record.seconds / 2)):
        yield Finding(
            "not-watched",
            "note",
            f"What {client.name} starts is not a child of this command, so it was not watched.",
            "Put hwcfg inside, as in: srun hwcfg run -- python train.py",
            client.time,
        )
