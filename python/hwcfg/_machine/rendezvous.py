"""Derives MASTER_ADDR, MASTER_PORT and the other variables that torch.distributed reads.

Every rank computes the same values independently, with no subprocess and no network connection.
"""

import itertools
import sys

from hwcfg._machine import jsrun, launcher, slots
from hwcfg._machine.hostlist import each_host, first_host
from hwcfg._machine.job_number import job_number, under_mpich
from hwcfg._machine.launcher import Rank, env_int, env_text

# These ports lie below torchrun's 29400 and 29500, Kubernetes' node ports, and the ephemeral ports,
# which by default start at 32768 on Linux and at 49152 elsewhere. Their count is a prime and more
# than half of Linux's ephemeral range. Linux gives listeners odd ports, so the ports of two
# launchers never map to the same port here.
_PORTS = range(15100, 15100 + 14197)
_TORCH_DEFAULT_PORT = 29500


class RendezvousError(RuntimeError):
    """The launcher does not provide a value that the ranks need to connect to each other."""


def _scheduler_of(rank: Rank) -> str | None:
    """Returns the scheduler's name if its task has this rank, even if a script exported RANK."""
    task = launcher.scheduler()
    if task and task.rank == rank.rank and task.world_size in (None, rank.world_size):
        return task.launcher
    return None


def _master_addr_error(cause: str) -> RendezvousError:
    return RendezvousError(f"{cause}; set MASTER_ADDR on every rank to the host that runs rank 0")


def _first_host_of_first_component(hosts: str) -> str | None:
    """Finds rank 0's host in a heterogeneous job, which numbers ranks component by component."""
    for group in itertools.count():
        names = (f"SLURM_JOB_NODELIST_{kind}_GROUP_{group}" for kind in ("HET", "PACK"))
        component = {*each_host(next(filter(None, map(env_text, names)), ""))}
        if not component:
            break
        if first := next((host for host in each_host(hosts) if host in component), None):
            return first
    return None


def _slurm_master_addr(rank: Rank) -> str:
    """Slurm sorts the step's hosts, and puts rank 0 on the first unless it is told otherwise."""
    hosts = env_text("SLURM_STEP_NODELIST")
    if not hosts:
        raise _master_addr_error("SLURM_STEP_NODELIST is not set")
    first = first_host(hosts)
    if first is None:
        raise ValueError(
            f"SLURM_STEP_NODELIST must look like 'gpu[098-099]', not {hosts[:40]!r}; "
            "correct it, or set MASTER_ADDR"
        )
    if env_text("SLURM_DISTRIBUTION").startswith("arbitrary"):
        raise _master_addr_error(
            "with --distribution=arbitrary or a host file, srun does not say where rank 0 runs"
        )
    first = _first_host_of_first_component(hosts) or first
    # No variable marks a heterogeneous step in an ordinary job. If rank 0 is not on the first host,
    # that host and rank 0's host both notice it here.
    node_ranks, node = launcher.slurm_ranks_on_node(), env_text("SLURMD_NODENAME")
    if node and (node_ranks or rank.rank == 0):
        has_rank_0 = rank.rank == 0 or 0 in node_ranks
        if has_rank_0 != (node == first):
            raise _master_addr_error(f"rank 0 does not run on {first}, the first host of this step")
    return first


def _jsrun_master_addr(rank: Rank) -> str:
    """jsrun fills the job's hosts in their order, unless a resource file tells it otherwise."""
    hosts = jsrun.step_hosts(rank.world_size, rank.local_world_size)
    if not hosts:
        raise _master_addr_error("jsrun does not say which of LSF's hosts this step uses")
    host = slots.this_host(hosts)
    if host and rank.local_rank == 0 and (rank.rank == 0) != (host == hosts[0]):
        raise _master_addr_error(f"rank 0 does not run on {hosts[0]}, the first host of this job")
    return hosts[0]


def master_addr(rank: Rank) -> str:
    """Returns the host of rank 0. Raises RendezvousError if the launcher does not reveal it."""
    if given := env_text("MASTER_ADDR"):
        return given
    if rank.world_size and rank.world_size == rank.local_world_size:
        return "127.0.0.1"
    scheduler = _scheduler_of(rank)
    if scheduler == "slurm":
        return _slurm_master_addr(rank)
    if scheduler == "jsrun":
        return _jsrun_master_addr(rank)
    if scheduler == "sagemaker":
        return launcher.sagemaker_hosts()[0]
    # Inside an allocation, Slurm's host lists describe mpirun's daemons and not its ranks.
    raise _master_addr_error("the launcher does not say where rank 0 runs")


def master_port(rank: Rank) -> int:
    """Returns the port of rank 0's store. Raises RendezvousError if none can be derived."""
    if given := env_int("MASTER_PORT", 1):
        if given > 65535:
            raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {given}")
        return given
    scheduler = _scheduler_of(rank)
    if number := job_number(rank, scheduler):
        return _PORTS[number % len(_PORTS)]
    # A SageMaker job shares no host, and MASTER_ADDR without a port implies torch's default port.
    if scheduler == "sagemaker" or (env_text("MASTER_ADDR") and not under_mpich()):
        return _TORCH_DEFAULT_PORT
    raise RendezvousError(
        "this process cannot identify its job, so it cannot derive a unique port; "
        "set MASTER_PORT on every rank to one free port"
    )


def master_endpoint(rank: Rank) -> tuple[str, int]:
    """Returns MASTER_ADDR and MASTER_PORT. If both are unknown, a single error names both."""
    causes = []
    try:
        host = master_addr(rank)
    except RendezvousError as error:
        causes.append(str(error))
    try:
        port = master_port(rank)
    except RendezvousError as error:
        causes.append(str(error))
    if causes:
        raise RendezvousError(". Also, ".join(causes))
    return host, port


def _local_rank(rank: Rank, gpu: int | None) -> int | None:
    if (given := env_int("LOCAL_RANK")) is not None:
        return given
    # Given any other LOCAL_RANK, accelerate starts NCCL even for one process, and Windows has none.
    if sys.platform == "win32" and rank.world_size == 1:
        return -1
    return rank.local_rank if gpu is None else gpu


def torch_environ(rank: Rank, gpu: int | None = None) -> dict[str, str]:
    """Implements Launch.torch_environ(). If `gpu` is given, LOCAL_RANK is that GPU index.

    A single error names every missing variable, so that the user has to resubmit only once.
    """
    values: dict[str, int | str | None] = {
        "RANK": rank.rank,
        "LOCAL_RANK": _local_rank(rank, gpu),
        "WORLD_SIZE": rank.world_size,
        "LOCAL_WORLD_SIZE": rank.local_world_size,
    }
    causes = []
    if missing := " and ".join(name for name, value in values.items() if value is None):
        causes.append(f"the launcher does not provide {missing}; set {missing} on every rank")
    try:
        values["MASTER_ADDR"], values["MASTER_PORT"] = master_endpoint(rank)
    except RendezvousError as error:
        causes.append(str(error))
    if causes:
        raise RuntimeError(". Also, ".join(causes))
    return {name: str(value) for name, value in values.items()}
