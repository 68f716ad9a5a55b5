"""This process's rank in a job, from the variables that its launcher set.

A launcher states what it states: the rest is None. No size is ever worked out from the process's
own rank, because the ranks of one job would then disagree about it.
"""

import os

from hwcfg._base import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    Launcher = Literal["torchrun", "lightning", "slurm", "mpi", "sagemaker"]

_MAX_NUMBER = 2**31 - 1
# Slurm numbers its batch, extern and interactive steps from here up, or below zero.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

# Each family's names for the rank, the world size, the local rank and the local size.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI
_PALS = ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_PMI = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")  # only Cray's has the last two


class Rank(Record):
    """One process of a job. What its launcher does not state is None.

    Attributes:
        launcher: As in Launch.
        rank, local_rank, world_size, local_world_size: As in Launch.
        node: The number of this process's node, from 0.
        store: Who serves torch.distributed's store at MASTER_ADDR and MASTER_PORT: the launcher
            itself, or rank 0. None where the ranks have no way to meet.
    """

    launcher: "Launcher | None"
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    local_world_size: int | None = None
    node: int | None = None
    store: "Literal['launcher', 'rank0'] | None" = None


_ALONE = Rank(launcher=None, world_size=1)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10


def _number(name: str, minimum: int = 0) -> int | None:
    text = _text(name)
    # Scripts and Hugging Face's libraries write a rank of -1 for "not distributed".
    if not text or (text == "-1" and minimum == 0):
        return None
    if not _is_number(text) or not minimum <= int(text) <= _MAX_NUMBER:
        raise ValueError(f"{name} must be a whole number from {minimum} upward, not {text[:40]!r}")
    return int(text)


def _first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def world_size_variable() -> int:
    return _number("WORLD_SIZE", 1) or 1


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int | None, int | None]:
    rank, size = _number(rank_name), _number(size_name, 1)
    if rank is not None and size is not None and rank >= size:
        raise ValueError(f"{rank_name}={rank} must be less than {size_name}={size}")
    return rank, size


def _read(launcher: "Launcher", names: tuple[str, ...], node: int | None = None) -> Rank:
    rank, size = _rank_and_size(*names[:2])
    local_rank, local_size = _rank_and_size(*names[2:])
    return Rank(
        launcher=launcher,
        rank=rank,
        local_rank=local_rank,
        world_size=size,
        local_world_size=local_size,
        node=node,
    )


def _mpirun() -> Rank | None:
    """The variables that only an MPI launcher sets."""
    if _text(_OPEN_MPI[0]) or _text(_OPEN_MPI[1]):
        return _read("mpi", _OPEN_MPI)
    if _text(_MVAPICH[0]):
        return _read("mpi", _MVAPICH)
    if _text(_HYDRA[2]):
        here = _read("mpi", _HYDRA)
        # With -pmi-port, Hydra gives the rank as PMI_ID and no size.
        return here._replace(rank=_first(here.rank, _number("PMI_ID")))
    if _text(_PALS[0]) and not _in_srun():  # srun --mpi=cray_shasta sets some of these too
        here = _read("mpi", _PALS, _number("PALS_NODEID"))
        return here._replace(local_world_size=here.local_world_size or _number(_PMI[3], 1))
    return None


def _process_manager() -> Rank | None:
    """The variables of PMI and PMIx, which srun sets as well as MPI's launchers."""
    if _text(_PMI[0]):
        return _read("mpi", _PMI)
    rank = _number("PMIX_RANK")
    return None if rank is None else Rank(launcher="mpi", rank=rank)


def _in_srun() -> bool:
    """The shells of sbatch and salloc are task 0 too, but of no step or of a special one."""
    if step := _text("SLURM_STEP_ID") or _text("SLURM_STEPID"):
        return _is_number(step) and int(step) < _FIRST_SPECIAL_STEP
    return bool(
        _text("SLURM_STEP_NUM_TASKS") or _number("SLURM_PROCID") or _number("SLURM_LOCALID")
    )


def _slurm_tasks_on(node: int | None) -> int | None:
    """In "2(x3),1", three nodes have two tasks and the fourth has one."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    name = name if _text(name) else "SLURM_TASKS_PER_NODE"
    if not _text(name):
        return _number("SLURM_NTASKS_PER_NODE", 1)
    counts, nodes_before = set(), 0
    for item in _text(name).split(","):
        tasks, _, nodes = item.removesuffix(")").partition("(x")
        if not _is_number(tasks) or not _is_number(nodes or "1"):
            raise ValueError(f"{name} must look like '2(x3),1', not {_text(name)[:40]!r}")
        if node is None or nodes_before <= node < nodes_before + int(nodes or 1):
            counts.add(int(tasks))
        nodes_before += int(nodes or 1)
    return (counts.pop() or None) if len(counts) == 1 else None


def _slurm() -> Rank | None:
    if not _in_srun():
        return None
    size_name = "SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = _rank_and_size("SLURM_PROCID", size_name)
    node = _number("SLURM_NODEID")
    return Rank(
        launcher="slurm",
        rank=rank,
        local_rank=_number("SLURM_LOCALID"),
        world_size=size,
        local_world_size=_slurm_tasks_on(node),
        node=node,
    )


def _sagemaker() -> Rank | None:
    """With no distribution chosen, SageMaker starts the script once on each host."""
    # SM_HOSTS is a JSON list of host names, and a host name holds no comma or quote.
    hosts = [host.strip('" ') for host in _text("SM_HOSTS").strip("[]").split(",")]
    if len(hosts) < 2 or (host := _text("SM_CURRENT_HOST")) not in hosts:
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
    """The task that Slurm, MPI or SageMaker started: this process, or a torchrun above it."""
    # Under Slurm, mpirun starts its daemons with srun, so Slurm's variables describe those.
    return _mpirun() or _slurm() or _process_manager() or _sagemaker()


def _torch_variables() -> Rank:
    """torchrun's variables, which DeepSpeed, accelerate, Ray Train and Lightning set in part."""
    local_size = "LOCAL_WORLD_SIZE" if _text("LOCAL_WORLD_SIZE") else "LOCAL_SIZE"  # DeepSpeed's
    # torchrun's, DeepSpeed's, and Lightning's and Ray Train's. Job scripts export the last too.
    node_name = next(filter(_text, ("GROUP_RANK", "CROSS_RANK")), "NODE_RANK")
    return _read("torchrun", ("RANK", "WORLD_SIZE", "LOCAL_RANK", local_size), _number(node_name))


def _copied_from(own: Rank, outer: Rank) -> bool:
    """Whether a job script exported torch's variables from the scheduler's, or some of them."""
    pairs = [
        (own.rank, outer.rank),
        (own.world_size, outer.world_size),
        (own.local_rank if own.rank is None else None, outer.local_rank),
    ]
    return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)


def _lightning(own: Rank, outer: Rank | None, gpu_count: int | None) -> Rank:
    """Lightning states neither RANK nor how many processes it started on each node.

    That number is the same on all nodes. It follows from the number of nodes, where a scheduler
    started one process on each; or else from the GPUs, as Lightning takes all that it sees.
    """
    size, node, local_rank = own.world_size, own.node or 0, own.local_rank or 0
    one_a_node = outer and outer.local_world_size == 1 and outer.rank == node
    nodes = outer.world_size if outer and one_a_node else None
    local_size = own.local_world_size
    if size and not local_size:
        # A step of one node proves nothing: a job script may start one for each node.
        local_size = size // nodes if nodes and nodes > 1 else gpu_count
        if not local_size or size % local_size or not local_rank < local_size <= size // (node + 1):
            local_size = None
    rank = None if node and not local_size else node * (local_size or 0) + local_rank
    if rank and size and rank >= size > 1:
        raise ValueError(f"LOCAL_RANK={local_rank} on node {node} is beyond WORLD_SIZE={size}")
    return own._replace(launcher="lightning", rank=rank, local_world_size=local_size, node=node)


def _stated(gpu_count: int | None) -> Rank:
    if not (_text("RANK") or _text("WORLD_SIZE") or _text("LOCAL_RANK")):
        return scheduler() or _ALONE
    own = _torch_variables()
    if None not in (own.rank, own.local_rank, own.world_size, own.local_world_size, own.node):
        return own
    outer = scheduler()
    by_torch = own.rank is not None or own.world_size is not None
    if outer and _copied_from(own, outer):
        if not by_torch:
            return outer
        known = {name: value for name, value in own._asdict().items() if value is not None}
        return outer._replace(**known | {"node": _first(outer.node, own.node)})
    # Lightning's ddp_spawn sets only LOCAL_RANK and MASTER_PORT.
    spawned = own.local_rank or _text("MASTER_PORT")
    if own.rank is None and own.local_rank is not None and (by_torch or spawned):
        return _lightning(own, outer, gpu_count)
    if own.rank and own.world_size is None:
        raise ValueError(f"RANK is {own.rank}, but WORLD_SIZE is not set")
    return own if by_torch else _ALONE


def this_rank(gpu_count: int | None = None) -> Rank:
    """All of launch() but the device. `gpu_count`, the GPUs in view, matters under Lightning."""
    here = _stated(gpu_count)
    if here.world_size == 1:
        here = here._replace(rank=0, local_rank=here.local_rank or 0, local_world_size=1, node=0)
    elif here.world_size and here.world_size == here.local_world_size:
        rank = _first(here.rank, here.local_rank)
        here = here._replace(rank=rank, local_rank=_first(here.local_rank, rank), node=0)
    elif here.local_world_size == 1:
        here = here._replace(local_rank=here.local_rank or 0)
    if here.rank is None or not (here.world_size and _text("MASTER_ADDR") and _text("MASTER_PORT")):
        return here
    by_launcher = _text("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return here._replace(store="launcher" if by_launcher else "rank0")


class Place(Record):
    launcher: str | None
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int


def place() -> Place:
    here = this_rank()
    local_rank = here.local_rank or 0
    local_size = here.local_world_size or local_rank + 1
    rank = _first(here.rank, local_rank) or 0
    return Place(
        launcher=here.launcher,
        rank=rank,
        local_rank=local_rank,
        world_size=here.world_size or max(rank + 1, local_size),
        local_world_size=local_size,
    )
