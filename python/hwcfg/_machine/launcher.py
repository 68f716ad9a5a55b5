"""Reads this process's rank from the environment variables that its launcher set.

A value that the launcher does not provide is None. A size is never guessed from the process's own
rank, because the ranks of one job would then disagree about it.

torchrun, srun and mpirun are all handled in this module, because each further import slows a cold
start by about 5%. The modules of the rarer launchers are imported when their variables are set.
"""

from hwcfg._core import no_fork
from hwcfg._machine.rank import (
    ALONE,
    first_not_none,
    has_scheduler_variables,
    has_torch_variables,
    is_number,
    read_rank,
    read_rank_and_size,
)
from hwcfg._machine.rank import Rank as Rank
from hwcfg._machine.rank import env_int as env_int
from hwcfg._machine.rank import env_text as env_text

# Slurm numbers its batch, extern and interactive steps from here up, or below zero.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

# Each MPI implementation's variables for the rank, world size, local rank and local world size.
# docs/api.md lists which were checked against the real launcher, and the sources of the others.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI
_PALS = ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_PMI = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")  # only Cray's has the last two
# The node's rank as set by torchrun, by DeepSpeed, and by Lightning, Ray Train or a job script.
_NODE_VARIABLES = ("GROUP_RANK", "CROSS_RANK", "NODE_RANK")

TORCH_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT"),
)


def world_size_variable() -> int:
    return env_int("WORLD_SIZE", 1) or 1


def _mpi_task() -> Rank | None:
    """Reads the variables that only an MPI launcher sets."""
    if env_text(_OPEN_MPI[0]) or env_text(_OPEN_MPI[1]):
        return read_rank("mpi", _OPEN_MPI)
    if env_text(_MVAPICH[0]):
        return read_rank("mpi", _MVAPICH)
    if env_text(_HYDRA[2]):
        task = read_rank("mpi", _HYDRA)
        # With -pmi-port, Hydra gives the rank as PMI_ID and no size.
        return task._replace(rank=first_not_none(task.rank, env_int("PMI_ID")))
    if env_text(_PALS[0]) and not _in_srun():  # srun --mpi=cray_shasta sets some of these too
        task = read_rank("mpi", _PALS, env_int("PALS_NODEID"))
        return task._replace(local_world_size=task.local_world_size or env_int(_PMI[3], 1))
    return None


def _pmi_task() -> Rank | None:
    """Reads the PMI and PMIx variables, which both srun and the MPI launchers set."""
    if env_text(_PMI[0]):
        return read_rank("mpi", _PMI)
    rank = env_int("PMIX_RANK")
    # A program that initializes Open MPI without mpirun, as importing mpi4py does, passes PMIX_RANK
    # on to its children.
    if rank is None or env_text("OMPI_MCA_ess") == "singleton":
        return None
    return Rank(launcher="mpi", rank=rank)


def _in_srun() -> bool:
    """Whether srun started this process as a task.

    The shells of sbatch and salloc also look like task 0, but they have no step or a special one.
    """
    if env_text("SLURM_PTY_PORT"):
        with no_fork:
            from hwcfg._machine import ancestors

        # srun --pty gives only task 0 a terminal, so the shells of the other tasks end at once.
        if ancestors.in_interactive_shell():
            return False
    if step := env_text("SLURM_STEP_ID") or env_text("SLURM_STEPID"):
        return is_number(step) and int(step) < _FIRST_SPECIAL_STEP
    return bool(
        env_text("SLURM_STEP_NUM_TASKS") or env_int("SLURM_PROCID") or env_int("SLURM_LOCALID")
    )


def slurm_ranks_on_node() -> list[int]:
    """Returns the ranks that srun started on this node, or [] if SLURM_GTIDS is not set."""
    text = env_text("SLURM_GTIDS")
    ranks = text.split(",") if text else []
    if not all(map(is_number, ranks)):
        raise ValueError(f"SLURM_GTIDS must look like '0,1,4', not {text[:40]!r}")
    return [*map(int, ranks)]


def _slurm_tasks_on_node(node: int | None) -> int | None:
    """Returns how many tasks a node runs. With no `node`, all nodes must run the same number.

    In Slurm's notation "2(x3),1", three nodes have two tasks and the fourth has one.
    """
    name = "SLURM_STEP_TASKS_PER_NODE"
    name = name if env_text(name) else "SLURM_TASKS_PER_NODE"
    if not env_text(name):
        return env_int("SLURM_NTASKS_PER_NODE", 1)
    counts, nodes_before = set(), 0
    for item in env_text(name).split(","):
        tasks, _, nodes = item.removesuffix(")").partition("(x")
        if not is_number(tasks) or not is_number(nodes or "1"):
            raise ValueError(f"{name} must look like '2(x3),1', not {env_text(name)[:40]!r}")
        if node is None or nodes_before <= node < nodes_before + int(nodes or 1):
            counts.add(int(tasks))
        nodes_before += int(nodes or 1)
    return (counts.pop() or None) if len(counts) == 1 else None


def _slurm_task() -> Rank | None:
    if not _in_srun():
        return None
    size_name = "SLURM_STEP_NUM_TASKS" if env_text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = read_rank_and_size("SLURM_PROCID", size_name)
    node = env_int("SLURM_NODEID")
    return Rank(
        launcher="slurm",
        rank=rank,
        local_rank=env_int("SLURM_LOCALID"),
        world_size=size,
        # A heterogeneous step numbers its nodes in one order and counts their tasks in another.
        local_world_size=len(slurm_ranks_on_node()) or _slurm_tasks_on_node(node),
        node=node,
    )


def sagemaker_hosts() -> list[str]:
    """SM_HOSTS is a JSON list of host names, and a host name contains no comma or quote."""
    return [host.strip('" ') for host in env_text("SM_HOSTS").strip("[]").split(",")]


def _sagemaker_task() -> Rank | None:
    """With no distribution chosen, SageMaker starts the script once on each host."""
    hosts = sagemaker_hosts()
    if len(hosts) < 2 or (host := env_text("SM_CURRENT_HOST")) not in hosts:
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
    """Returns the task that a scheduler or MPI started: this process or a torchrun above it.

    Nested launchers inherit each other's variables, and the innermost launcher wins.
    """
    if not has_scheduler_variables():
        return None
    task = _mpi_task()
    if env_text("JSM_NAMESPACE_RANK"):
        with no_fork:
            from hwcfg._machine import jsrun

        task = jsrun.innermost_task(task)
    # Under Slurm, mpirun starts its daemons with srun, so Slurm's variables describe those.
    task = task or _slurm_task() or _pmi_task()
    if env_text("FLUX_TASK_RANK") or env_text("FLUX_URI"):
        with no_fork:
            from hwcfg._machine import flux

        task = flux.innermost_task(task)
    return _with_local_world_size(task) or _sagemaker_task()


def _with_local_world_size(task: Rank | None) -> Rank | None:
    """Applies LOCAL_WORLD_SIZE, which users must set if their launcher has no such variable."""
    if task is None or task.local_world_size or env_text("RANK") or env_text("WORLD_SIZE"):
        return task
    size = env_int("LOCAL_WORLD_SIZE", 1)
    if size and not (task.local_rank or 0) < size <= (task.world_size or size):
        raise ValueError(
            f"LOCAL_WORLD_SIZE={size} does not fit local rank {task.local_rank} "
            f"in a job of {task.world_size} ranks"
        )
    return task._replace(local_world_size=size)


def _read_torch_variables() -> Rank:
    """Reads torchrun's variables. DeepSpeed, accelerate, Ray Train and Lightning set some too."""
    local_size = "LOCAL_WORLD_SIZE" if env_text("LOCAL_WORLD_SIZE") else "LOCAL_SIZE"  # DeepSpeed's
    node_name = next(filter(env_text, _NODE_VARIABLES), "NODE_RANK")
    return read_rank(
        "torchrun", ("RANK", "WORLD_SIZE", "LOCAL_RANK", local_size), env_int(node_name)
    )


def _read_launcher_variables(gpu_count: int | None) -> Rank:
    if not has_torch_variables():
        return scheduler() or ALONE
    from_torch = _read_torch_variables()
    complete = None not in from_torch._asdict().values()
    # torch_environ() sets all six variables, but neither torchrun's nor DeepSpeed's node rank.
    maybe_exported = not any(map(env_text, _NODE_VARIABLES[:2])) and all(
        map(env_text, TORCH_VARIABLES)
    )
    if complete and not maybe_exported:
        return from_torch
    with no_fork:
        from hwcfg._machine import partial_ranks

    task = scheduler()
    if maybe_exported and (
        original := partial_ranks.before_torch_environ(from_torch, task, gpu_count)
    ):
        return original
    return from_torch if complete else partial_ranks.complete_rank(from_torch, task, gpu_count)


def this_rank(gpu_count: int | None = None) -> Rank:
    """Returns the ranks and sizes that launch() reports.

    `gpu_count` is the number of visible GPUs. Under Lightning it implies the local world size.
    """
    task = _read_launcher_variables(gpu_count)
    if task.world_size == 1:
        task = task._replace(rank=0, local_rank=task.local_rank or 0, local_world_size=1, node=0)
    elif task.world_size and task.world_size == task.local_world_size:
        rank = first_not_none(task.rank, task.local_rank)
        task = task._replace(rank=rank, local_rank=first_not_none(task.local_rank, rank), node=0)
    elif task.local_world_size == 1:
        task = task._replace(local_rank=task.local_rank or 0)
    return task
