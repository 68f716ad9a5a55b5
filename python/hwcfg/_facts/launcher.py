"""This process's rank in a job, from the variables that its launcher set.

What the launcher does not state is None. No size is ever worked out from the process's own rank,
because the ranks of one job would then disagree about it.
"""

import os
import sys

from hwcfg._base import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    Launcher = Literal["torchrun", "lightning", "slurm", "mpi", "sagemaker"]

_MAX_NUMBER = 2**31 - 1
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


def text_of(name: str) -> str:
    """A variable's value, which is empty if it is unset."""
    return os.environ.get(name, "").strip()


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10


def number_in(name: str, minimum: int = 0) -> int | None:
    """A variable's value, or None if it is unset. A malformed one raises ValueError."""
    text = text_of(name)
    # Scripts and Hugging Face's libraries write a rank of -1 for "not distributed".
    if not text or (text == "-1" and minimum == 0):
        return None
    if not _is_number(text) or not minimum <= int(text) <= _MAX_NUMBER:
        raise ValueError(f"{name} must be a whole number from {minimum} upward, not {text[:40]!r}")
    return int(text)


def _first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def world_size_variable() -> int:
    return number_in("WORLD_SIZE", 1) or 1


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int | None, int | None]:
    rank, size = number_in(rank_name), number_in(size_name, 1)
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
    if text_of(_OPEN_MPI[0]) or text_of(_OPEN_MPI[1]):
        return _read("mpi", _OPEN_MPI)
    if text_of(_MVAPICH[0]):
        return _read("mpi", _MVAPICH)
    if text_of(_HYDRA[2]):
        here = _read("mpi", _HYDRA)
        # With -pmi-port, Hydra gives the rank as PMI_ID and no size.
        return here._replace(rank=_first(here.rank, number_in("PMI_ID")))
    if text_of(_PALS[0]) and not _in_srun():  # srun --mpi=cray_shasta sets some of these too
        here = _read("mpi", _PALS, number_in("PALS_NODEID"))
        return here._replace(local_world_size=here.local_world_size or number_in(_PMI[3], 1))
    return None


def _process_manager() -> Rank | None:
    """The variables of PMI and PMIx, which srun sets as well as MPI's launchers."""
    if text_of(_PMI[0]):
        return _read("mpi", _PMI)
    rank = number_in("PMIX_RANK")
    # A lone program that starts Open MPI, as importing mpi4py does, passes this to its children.
    if rank is None or text_of("OMPI_MCA_ess") == "singleton":
        return None
    return Rank(launcher="mpi", rank=rank)


def _in_srun() -> bool:
    """The shells of sbatch and salloc are task 0 too, but of no step or of a special one."""
    if step := text_of("SLURM_STEP_ID") or text_of("SLURM_STEPID"):
        return _is_number(step) and int(step) < _FIRST_SPECIAL_STEP
    return bool(
        text_of("SLURM_STEP_NUM_TASKS") or number_in("SLURM_PROCID") or number_in("SLURM_LOCALID")
    )


def slurm_ranks_here() -> list[int]:
    """The ranks that srun started on this node. The list is empty if it does not say."""
    text = text_of("SLURM_GTIDS")
    ranks = text.split(",") if text else []
    if not all(map(_is_number, ranks)):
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
        if not _is_number(tasks) or not _is_number(nodes or "1"):
            raise ValueError(f"{name} must look like '2(x3),1', not {text_of(name)[:40]!r}")
        if node is None or nodes_before <= node < nodes_before + int(nodes or 1):
            counts.add(int(tasks))
        nodes_before += int(nodes or 1)
    return (counts.pop() or None) if len(counts) == 1 else None


def _slurm() -> Rank | None:
    if not _in_srun():
        return None
    size_name = "SLURM_STEP_NUM_TASKS" if text_of("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = _rank_and_size("SLURM_PROCID", size_name)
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
    """The task that Slurm, MPI or SageMaker started: this process, or a torchrun above it."""
    # Under Slurm, mpirun starts its daemons with srun, so Slurm's variables describe those.
    return _mpirun() or _slurm() or _process_manager() or _sagemaker()


def _torch_variables() -> Rank:
    """torchrun's variables, which DeepSpeed, accelerate, Ray Train and Lightning set in part."""
    local_size = "LOCAL_WORLD_SIZE" if text_of("LOCAL_WORLD_SIZE") else "LOCAL_SIZE"  # DeepSpeed's
    node_name = next(filter(text_of, _NODE_VARIABLES), "NODE_RANK")
    return _read("torchrun", ("RANK", "WORLD_SIZE", "LOCAL_RANK", local_size), number_in(node_name))


def _copied_from(own: Rank, outer: Rank) -> bool:
    """Whether a job script exported torch's variables from the scheduler's, or some of them."""
    if own.rank is None and None not in (own.local_rank, own.node) and outer.local_rank is None:
        return False  # these are Lightning's, and the scheduler gave nothing to copy them from
    pairs = [
        (own.rank, outer.rank),
        (own.world_size, outer.world_size),
        (own.local_rank if own.rank is None else None, outer.local_rank),
    ]
    return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)


def _is_gpu_of(number: int, local_rank: int, gpu_count: int | None) -> bool:
    """Whether a local rank takes this GPU out of `gpu_count`, or else out of any count."""
    if gpu_count:
        return number == local_rank % gpu_count
    return 2 * number < local_rank


def _before_torch_environ(own: Rank, gpu_count: int | None) -> Rank | None:
    """What the launcher itself said, if torch's variables are all set and only repeat it."""
    if not all(map(text_of, TORCH_VARIABLES)) or any(map(text_of, _NODE_VARIABLES[:2])):
        return None
    outer = scheduler()
    if outer is None:
        return _ALONE if own.world_size == 1 and own.node is None else None
    if own.local_rank is None or outer.local_rank is None:
        return None
    repeated = (
        own.rank == outer.rank
        and outer.world_size in (None, own.world_size)
        and outer.local_world_size in (None, own.local_world_size)
        and (
            own.local_rank == outer.local_rank
            or _is_gpu_of(own.local_rank, outer.local_rank, gpu_count)
        )
    )
    sizes = {"world_size": own.world_size, "local_world_size": own.local_world_size}
    return outer._replace(**sizes) if repeated else None


def _lightnings_own_rank() -> int:
    """A loaded Lightning keeps a rank here: the local one, until it has set the job up."""
    module = sys.modules.get("lightning_utilities.core.rank_zero")
    rank = getattr(getattr(module, "rank_zero_only", None), "rank", 0)
    return rank if type(rank) is int else 0


def _ranks_per_node(own: Rank, outer: Rank | None, gpu_count: int | None) -> int | None:
    """Lightning starts as many on each node, and does not say how many.

    That follows from the number of nodes, where a scheduler started one process on each; or else
    from the GPUs, as Lightning takes all that it sees unless told otherwise.
    """
    size, node = own.world_size, own.node or 0
    if own.local_world_size or not size:
        return own.local_world_size
    # A step of one node proves nothing: a job script may start one for each node.
    if outer and (outer.rank, outer.local_world_size) == (node, 1) and (outer.world_size or 1) > 1:
        count = size // (outer.world_size or 1)
    else:
        count = gpu_count or 0
    agrees = (own.local_rank or 0) < count <= size // (node + 1) and size % count == 0
    return count if agrees else None


def _lightning(own: Rank, outer: Rank | None, gpu_count: int | None) -> Rank:
    """ddp sets NODE_RANK, LOCAL_RANK and WORLD_SIZE; ddp_spawn only LOCAL_RANK and MASTER_PORT."""
    size, node, local_rank = own.world_size, own.node, own.local_rank or 0
    local_size = _ranks_per_node(own, outer, gpu_count)
    if node is None and (size == local_size if size else text_of("MASTER_PORT")):
        node = 0
    rank = None
    if node == 0 or (node and local_size):
        rank = node * (local_size or 0) + local_rank
    if node and max(node, local_rank) < (stated := _lightnings_own_rank()) != rank:
        rank, local_size = stated, None  # the job takes fewer GPUs than it sees, or none
    if size and size > 1 and local_rank + (node or 0) >= size:
        raise ValueError(f"LOCAL_RANK={local_rank} on node {node or 0} is beyond WORLD_SIZE={size}")
    return own._replace(launcher="lightning", rank=rank, local_world_size=local_size, node=node)


def _stated(gpu_count: int | None) -> Rank:
    if not (text_of("RANK") or text_of("WORLD_SIZE") or text_of("LOCAL_RANK")):
        return scheduler() or _ALONE
    own = _torch_variables()
    if original := _before_torch_environ(own, gpu_count):
        return original
    if None not in (own.rank, own.local_rank, own.world_size, own.local_world_size, own.node):
        return own
    # Kubeflow sets RANK to the pod's number, which all the ranks that Lightning starts inherit.
    if own.rank == own.node and (own.local_rank or _lightnings_own_rank() > (own.rank or 0)):
        own = own._replace(rank=None)
    outer = scheduler()
    by_torch = own.rank is not None or own.world_size is not None
    if outer and _copied_from(own, outer):
        if not by_torch:
            return outer._replace(local_rank=_first(outer.local_rank, own.local_rank))
        known = {name: value for name, value in own._asdict().items() if value is not None}
        return outer._replace(**known | {"node": _first(outer.node, own.node)})
    # LOCAL_RANK=0 and nothing else is left over in many a shell.
    if outer and outer.local_rank and not by_torch and own.local_rank == 0:
        return outer
    in_a_job = by_torch or own.local_rank or text_of("MASTER_PORT")
    if own.rank is None and own.local_rank is not None and in_a_job:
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
    if here.rank is None or not (
        here.world_size and text_of("MASTER_ADDR") and text_of("MASTER_PORT")
    ):
        return here
    by_launcher = text_of("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return here._replace(store="launcher" if by_launcher else "rank0")
