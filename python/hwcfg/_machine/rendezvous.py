"""Where a job's ranks meet, and the variables that tell torch.distributed of it.

Each rank works this out alone, with no subprocess and no connection, and the ranks agree.
"""

import itertools
import sys

from hwcfg._machine import jsrun, launcher, slots
from hwcfg._machine.hostlist import each_host, first_host
from hwcfg._machine.job_number import job_number, under_mpich
from hwcfg._machine.launcher import Rank, number_in, text_of

# These lie below torchrun's 29400 and 29500, Kubernetes' node ports, and the ports that kernels
# hand out themselves: by default from 32768 on Linux, and from 49152 elsewhere. Their count is a
# prime, and more than half of Linux's range. Linux gives listeners odd ports, so two launchers'
# ports never lead to the same one here.
_PORTS = range(15100, 15100 + 14197)
_TORCHS_PORT = 29500


class UnstatedError(RuntimeError):
    """The launcher does not tell a value that the ranks need in order to meet."""


def _scheduler_of(rank: Rank) -> str | None:
    """The scheduler, if its numbering is this rank's, whatever variables a script then set."""
    outer = launcher.scheduler()
    if outer and outer.rank == rank.rank and outer.world_size in (None, rank.world_size):
        return outer.launcher
    return None


def _no_head(cause: str) -> UnstatedError:
    return UnstatedError(f"{cause}; set MASTER_ADDR on every rank to the host that runs rank 0")


def _first_components_head(hosts: str) -> str | None:
    """A heterogeneous job numbers its ranks component by component, and lists each one's hosts."""
    for group in itertools.count():
        names = (f"SLURM_JOB_NODELIST_{kind}_GROUP_{group}" for kind in ("HET", "PACK"))
        component = {*each_host(next(filter(None, map(text_of, names)), ""))}
        if not component:
            break
        if head := next((host for host in each_host(hosts) if host in component), None):
            return head
    return None


def _slurm_head(rank: Rank) -> str:
    """Slurm sorts the step's hosts, and puts rank 0 on the first unless it is told otherwise."""
    hosts = text_of("SLURM_STEP_NODELIST")
    if not hosts:
        raise _no_head("SLURM_STEP_NODELIST is not set")
    head = first_host(hosts)
    if head is None:
        raise ValueError(
            f"SLURM_STEP_NODELIST must look like 'gpu[098-099]', not {hosts[:40]!r}; "
            "mend it, or set MASTER_ADDR"
        )
    if text_of("SLURM_DISTRIBUTION").startswith("arbitrary"):
        raise _no_head(
            "with --distribution=arbitrary or a host file, srun does not say where rank 0 runs"
        )
    head = _first_components_head(hosts) or head
    # Nothing marks a heterogeneous step in an ordinary job, but two nodes can see the mismatch.
    ranks_here, node = launcher.slurm_ranks_here(), text_of("SLURMD_NODENAME")
    if node and (ranks_here or rank.rank == 0):
        has_rank_0 = rank.rank == 0 or 0 in ranks_here
        if has_rank_0 != (node == head):
            raise _no_head(f"rank 0 does not run on {head}, the first host of this step")
    return head


def _jsrun_head(rank: Rank) -> str:
    """jsrun fills the job's hosts in their order, unless a resource file tells it otherwise."""
    hosts = jsrun.step_hosts(rank.world_size, rank.local_world_size)
    if not hosts:
        raise _no_head("jsrun does not say which of LSF's hosts this step took")
    host = slots.this_host(hosts)
    if host and rank.local_rank == 0 and (rank.rank == 0) != (host == hosts[0]):
        raise _no_head(f"rank 0 does not run on {hosts[0]}, the first host of this job")
    return hosts[0]


def master_addr(rank: Rank) -> str:
    """The host of rank 0. Raises UnstatedError if the launcher does not tell it."""
    if stated := text_of("MASTER_ADDR"):
        return stated
    if rank.world_size and rank.world_size == rank.local_world_size:
        return "127.0.0.1"
    scheduler = _scheduler_of(rank)
    if scheduler == "slurm":
        return _slurm_head(rank)
    if scheduler == "jsrun":
        return _jsrun_head(rank)
    if scheduler == "sagemaker":
        return launcher.sagemaker_hosts()[0]
    # Inside an allocation, Slurm's host lists describe mpirun's daemons and not its ranks.
    raise _no_head("the launcher does not say where rank 0 runs")


def master_port(rank: Rank) -> int:
    """The port of rank 0's store. Raises UnstatedError if the ranks have no way to agree on one."""
    if stated := number_in("MASTER_PORT", 1):
        if stated > 65535:
            raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {stated}")
        return stated
    scheduler = _scheduler_of(rank)
    if number := job_number(rank, scheduler):
        return _PORTS[number % len(_PORTS)]
    # A SageMaker job has its hosts to itself, and an address given alone means torch's usual port.
    if scheduler == "sagemaker" or (text_of("MASTER_ADDR") and not under_mpich()):
        return _TORCHS_PORT
    raise UnstatedError(
        "nothing that this process can see tells its job from another; "
        "set MASTER_PORT on every rank to one free port"
    )


def meeting_point(rank: Rank) -> tuple[str, int]:
    """MASTER_ADDR and MASTER_PORT. One UnstatedError names both, if both are missing."""
    causes = []
    try:
        host = master_addr(rank)
    except UnstatedError as error:
        causes.append(str(error))
    try:
        port = master_port(rank)
    except UnstatedError as error:
        causes.append(str(error))
    if causes:
        raise UnstatedError(". Also, ".join(causes))
    return host, port


def _local_rank(rank: Rank, gpu: int | None) -> int | None:
    if (stated := number_in("LOCAL_RANK")) is not None:
        return stated
    # Given any other LOCAL_RANK, accelerate starts NCCL even for one process, and Windows has none.
    if sys.platform == "win32" and rank.world_size == 1:
        return -1
    return rank.local_rank if gpu is None else gpu


def torch_environ(rank: Rank, gpu: int | None = None) -> dict[str, str]:
    """Launch.torch_environ() for this process's `rank`. `gpu` is what LOCAL_RANK has to name.

    One error names every variable that is missing, so that a job need not be queued for each.
    """
    values: dict[str, int | str | None] = {
        "RANK": rank.rank,
        "LOCAL_RANK": _local_rank(rank, gpu),
        "WORLD_SIZE": rank.world_size,
        "LOCAL_WORLD_SIZE": rank.local_world_size,
    }
    causes = []
    if unstated := " and ".join(name for name, value in values.items() if value is None):
        causes.append(f"the launcher does not state {unstated}; set {unstated} on every rank")
    try:
        values["MASTER_ADDR"], values["MASTER_PORT"] = meeting_point(rank)
    except UnstatedError as error:
        causes.append(str(error))
    if causes:
        raise RuntimeError(". Also, ".join(causes))
    return {name: str(value) for name, value in values.items()}
