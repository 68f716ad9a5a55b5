"""The tasks of jsrun, which starts the steps of an LSF job."""

from hwcfg._machine import slots
from hwcfg._machine.rank import Rank, read_rank

_NAMES = tuple(f"JSM_NAMESPACE_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))


def step_hosts(size: int | None, local_size: int | None) -> list[str]:
    """The hosts of a step that has as many ranks on each of the job's; else none.

    Nothing says which hosts a smaller step took. The list may start with a launch node, which has
    one slot and no rank.
    """
    counts = slots.of_lsf()
    hosts = [*counts]
    if not (size and local_size and hosts) or size % local_size:
        return []
    if len(hosts) == size // local_size + 1 and counts[hosts[0]] == 1:
        del hosts[0]
    return hosts if len(hosts) == size // local_size else []


def task_or(mpi: Rank | None) -> Rank:
    """jsrun sets Open MPI's variables too. Where they differ, an mpirun below it has set them."""
    here = read_rank("jsrun", _NAMES)
    if mpi and (mpi.rank != here.rank or mpi.world_size not in (None, here.world_size)):
        return mpi
    local_size = here.local_world_size or (mpi.local_world_size if mpi else None)
    hosts = step_hosts(here.world_size, local_size)
    host = slots.this_host(hosts)
    return here._replace(local_world_size=local_size, node=hosts.index(host) if host else None)
