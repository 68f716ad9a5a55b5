"""Reads the rank of a task of jsrun, the launcher for the steps of an LSF job."""

from hwcfg._machine import slots
from hwcfg._machine.rank import Rank, read_rank

_VARIABLES = tuple(f"JSM_NAMESPACE_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))


def step_hosts(size: int | None, local_size: int | None) -> list[str]:
    """Returns the step's hosts if it runs `local_size` ranks on every host of the job, else [].

    No variable shows which hosts a smaller step uses. LSF's list may start with a launch node,
    which has one slot and runs no rank.
    """
    counts = slots.from_lsf()
    hosts = [*counts]
    if not (size and local_size and hosts) or size % local_size:
        return []
    if len(hosts) == size // local_size + 1 and counts[hosts[0]] == 1:
        del hosts[0]
    return hosts if len(hosts) == size // local_size else []


def innermost_task(mpi: Rank | None) -> Rank:
    """Chooses between the jsrun task and `mpi`, which MPI's variables describe.

    jsrun sets Open MPI's variables too. If they disagree with its own, an mpirun ran inside it.
    """
    task = read_rank("jsrun", _VARIABLES)
    if mpi and (mpi.rank != task.rank or mpi.world_size not in (None, task.world_size)):
        return mpi
    local_size = task.local_world_size or (mpi.local_world_size if mpi else None)
    hosts = step_hosts(task.world_size, local_size)
    host = slots.this_host(hosts)
    return task._replace(local_world_size=local_size, node=hosts.index(host) if host else None)
