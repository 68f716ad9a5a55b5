"""This process's rank in a job, from the variables that its launcher set.

What the launcher does not state is None. No size is ever worked out from the process's own rank,
because the ranks of one job would then disagree about it.

The ranks of torchrun, srun and mpirun need only this module, as a further one would slow their cold
start by a tenth. The rules of the rarer launchers load when a variable asks.
"""

from hwcfg._core import no_fork
from hwcfg._machine.rank import (
    ALONE,
    first_known,
    in_a_task,
    is_number,
    rank_and_size,
    read_rank,
    under_torch,
)
from hwcfg._machine.rank import Rank as Rank
from hwcfg._machine.rank import number_in as number_in
from hwcfg._machine.rank import text_of as text_of

# Slurm numbers its batch, extern and interactive steps from here up, or below zero.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

# Each family's names for the rank, the world size, the local rank and the local size. docs/api.md
# says which were taken from the real launcher, and where the others come from.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI
_PALS = ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_PMI = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")  # only Cray's has the last two
# torchrun's, DeepSpeed's, and Lightning's and Ray Train's. Job scripts export the last too.
_NODE_VARIABLES = ("GROUP_RANK", "CROSS_RANK", "NODE_RANK")

TORCH_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT"),
)


def world_size_variable() -> int:
    return number_in("WORLD_SIZE", 1) or 1


def _mpirun() -> Rank | None:
    """The variables that only an MPI launcher sets."""
    if text_of(_OPEN_MPI[0]) or text_of(_OPEN_MPI[1]):
        return read_rank("mpi", _OPEN_MPI)
    if text_of(_MVAPICH[0]):
        return read_rank("mpi", _MVAPICH)
    if text_of(_HYDRA[2]):
        here = read_rank("mpi", _HYDRA)
        # With -pmi-port, Hydra gives the rank as PMI_ID and no size.
        return here._replace(rank=first_known(here.rank, number_in("PMI_ID")))
    if text_of(_PALS[0]) and not _in_srun():  # srun --mpi=cray_shasta sets some of these too
        here = read_rank("mpi", _PALS, number_in("PALS_NODEID"))
        return here._replace(local_world_size=here.local_world_size or number_in(_PMI[3], 1))
    return None


def _process_manager() -> Rank | None:
    """The variables of PMI and PMIx, which srun sets as well as MPI's launchers."""
    if text_of(_PMI[0]):
        return read_rank("mpi", _PMI)
    rank = number_in("PMIX_RANK")
    # A lone program that starts Open MPI, as importing mpi4py does, passes this to its children.
    if rank is None or text_of("OMPI_MCA_ess") == "singleton":
        return None
    return Rank(launcher="mpi", rank=rank)


def _in_srun() -> bool:
    """The shells of sbatch and salloc are task 0 too, but of no step or of a special one."""
    if text_of("SLURM_PTY_PORT"):
        with no_fork:
            from hwcfg._machine import ancestors

        # srun --pty gives only task 0 a terminal, so the shells of the other tasks end at once.
        if ancestors.in_interactive_shell():
            return False
    if step := text_of("SLURM_STEP_ID") or text_of("SLURM_STEPID"):
        return is_number(step) and int(step) < _FIRST_SPECIAL_STEP
    return bool(
        text_of("SLURM_STEP_NUM_TASKS") or number_in("SLURM_PROCID") or number_in("SLURM_LOCALID")
    )


def slurm_ranks_here() -> list[int]:
    """The ranks that srun started on this node. The list is empty if it does not say."""
    text = text_of("SLURM_GTIDS")
    ranks = text.split(",") if text else []
    if not all(map(is_number, ranks)):
        raise ValueError(f"SLURM_GTIDS must look like '0,1,4', not {text[:40]!r}")
    return [*map(int, ranks)]


def _slurm_tasks_on(node: int | None) -> int | None:
    """In "2(x3),1", three nodes have two tasks and the fourth has one."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    name = name if text_of(name) else "SLURM_TASKS_PER_NODE"
    if not text_of(name):
        return number_in("SLURM_NTASKS_PER_NODE", 1)
    counts, nodes_before = set(), 0
    for item in text_of(name).split(","):
        tasks, _, nodes = item.removesuffix(")").partition("(x")
        if not is_number(tasks) or not is_number(nodes or "1"):
            raise ValueError(f"{name} must look like '2(x3),1', not {text_of(name)[:40]!r}")
        if node is None or nodes_before <= node < nodes_before + int(nodes or 1):
            counts.add(int(tasks))
        nodes_before += int(nodes or 1)
    return (counts.pop() or None) if len(counts) == 1 else None


def _slurm() -> Rank | None:
    if not _in_srun():
        return None
    size_name = "SLURM_STEP_NUM_TASKS" if text_of("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = rank_and_size("SLURM_PROCID", size_name)
    node = number_in("SLURM_NODEID")
    return Rank(
        launcher="slurm",
        rank=rank,
        local_rank=number_in("SLURM_LOCALID"),
        world_size=size,
        # A heterogeneous step numbers its nodes in one order and counts their tasks in another.
        local_world_size=len(slurm_ranks_here()) or _slurm_tasks_on(node),
        node=node,
    )


def sagemaker_hosts() -> list[str]:
    """SM_HOSTS is a JSON list of host names, and a host name holds no comma or quote."""
    return [host.strip('" ') for host in text_of("SM_HOSTS").strip("[]").split(",")]


def _sagemaker() -> Rank | None:
    """With no distribution chosen, SageMaker starts the script once on each host."""
    hosts = sagemaker_hosts()
    if len(hosts) < 2 or (host := text_of("SM_CURRENT_HOST")) not in hosts:
        return None
    node = hosts.index(host)
    return Rank(
        launcher="sagemaker",
        rank=node,
        local_rank=0,
        world_size=len(hosts),
        local_world_size=1,
        node=node,
    )


def scheduler() -> Rank | None:
    """The task that a scheduler or MPI started: this process, or a torchrun above it.

    Each launcher passes on the variables of those above it, and the innermost counts.
    """
    if not in_a_task():
        return None
    here = _mpirun()
    if text_of("JSM_NAMESPACE_RANK"):
        with no_fork:
            from hwcfg._machine import jsrun

        here = jsrun.task_or(here)
    # Under Slurm, mpirun starts its daemons with srun, so Slurm's variables describe those.
    here = here or _slurm() or _process_manager()
    if text_of("FLUX_TASK_RANK") or text_of("FLUX_URI"):
        with no_fork:
            from hwcfg._machine import flux

        here = flux.task_or(here)
    return _with_stated_local_size(here) or _sagemaker()


def _with_stated_local_size(here: Rank | None) -> Rank | None:
    """torch_environ() asks for LOCAL_WORLD_SIZE where the launcher leaves it out."""
    if here is None or here.local_world_size or text_of("RANK") or text_of("WORLD_SIZE"):
        return here
    size = number_in("LOCAL_WORLD_SIZE", 1)
    if size and not (here.local_rank or 0) < size <= (here.world_size or size):
        raise ValueError(
            f"LOCAL_WORLD_SIZE={size} does not fit local rank {here.local_rank} "
            f"in a job of {here.world_size} ranks"
        )
    return here._replace(local_world_size=size)


def _torch_variables() -> Rank:
    """torchrun's variables, which DeepSpeed, accelerate, Ray Train and Lightning set in part."""
    local_size = "LOCAL_WORLD_SIZE" if text_of("LOCAL_WORLD_SIZE") else "LOCAL_SIZE"  # DeepSpeed's
    node_name = next(filter(text_of, _NODE_VARIABLES), "NODE_RANK")
    return read_rank(
        "torchrun", ("RANK", "WORLD_SIZE", "LOCAL_RANK", local_size), number_in(node_name)
    )


def _stated(gpu_count: int | None) -> Rank:
    if not under_torch():
        return scheduler() or ALONE
    own = _torch_variables()
    whole = None not in (own.rank, own.local_rank, own.world_size, own.local_world_size, own.node)
    exported = not any(map(text_of, _NODE_VARIABLES[:2])) and all(map(text_of, TORCH_VARIABLES))
    if whole and not exported:
        return own
    with no_fork:
        from hwcfg._machine import partial_ranks

    outer = scheduler()
    if exported and (original := partial_ranks.before_torch_environ(own, outer, gpu_count)):
        return original
    return own if whole else partial_ranks.completed(own, outer, gpu_count)


def this_rank(gpu_count: int | None = None) -> Rank:
    """All of launch() but the device. `gpu_count`, the GPUs in view, matters under Lightning."""
    here = _stated(gpu_count)
    if here.world_size == 1:
        here = here._replace(rank=0, local_rank=here.local_rank or 0, local_world_size=1, node=0)
    elif here.world_size and here.world_size == here.local_world_size:
        rank = first_known(here.rank, here.local_rank)
        here = here._replace(rank=rank, local_rank=first_known(here.local_rank, rank), node=0)
    elif here.local_world_size == 1:
        here = here._replace(local_rank=here.local_rank or 0)
    return here
