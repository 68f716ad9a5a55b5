"""This process's place in a job, from the variables that its launcher set."""

import os

from hwcfg._base import Record

_MAX_NUMBER = 2**31 - 1
# Slurm numbers its batch, extern and interactive steps from here up, or below zero.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Place(Record):
    """A Launch without its device."""

    launcher: str | None
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10


def _number(name: str, minimum: int = 0) -> int | None:
    text = _text(name)
    if not text:
        return None
    if not _is_number(text) or not minimum <= int(text) <= _MAX_NUMBER:
        raise ValueError(f"{name} must be a whole number from {minimum} upward, not {text[:40]!r}")
    return int(text)


def world_size_variable() -> int:
    return _number("WORLD_SIZE", 1) or 1


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int | None, int | None]:
    rank, size = _number(rank_name), _number(size_name, 1)
    if rank is not None and size is not None and rank >= size:
        raise ValueError(f"{rank_name}={rank} must be less than {size_name}={size}")
    return rank, size


def _place(
    launcher: str | None,
    rank: int | None = None,
    size: int | None = None,
    local_rank: int | None = None,
    local_size: int | None = None,
) -> Place:
    """What the launcher left unsaid is the least that agrees with what it said."""
    local_rank = local_rank or 0
    local_size = max(local_size or 1, local_rank + 1)
    rank = local_rank if rank is None else rank
    return Place(
        launcher=launcher,
        rank=rank,
        local_rank=local_rank,
        world_size=size or max(rank + 1, local_size),
        local_world_size=local_size,
    )


def _mpi() -> Place | None:
    rank, size = _rank_and_size("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    if rank is None and size is None:
        return None
    local = _rank_and_size("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return _place("mpi", rank, size, *local)


def _in_srun() -> bool:
    """The shells of sbatch and salloc are task 0 too, but of no step or of a special one."""
    if step := _text("SLURM_STEP_ID") or _text("SLURM_STEPID"):
        return _is_number(step) and int(step) < _FIRST_SPECIAL_STEP
    return bool(
        _text("SLURM_STEP_NUM_TASKS") or _number("SLURM_PROCID") or _number("SLURM_LOCALID")
    )


def _slurm_tasks_here() -> int | None:
    """In "2(x3),1", three nodes have two tasks and the fourth has one."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    name = name if _text(name) else "SLURM_TASKS_PER_NODE"
    if not _text(name):
        return _number("SLURM_NTASKS_PER_NODE", 1)
    node = _number("SLURM_NODEID") or 0
    for item in _text(name).split(","):
        tasks, _, nodes = item.removesuffix(")").partition("(x")
        if not _is_number(tasks) or not _is_number(nodes or "1"):
            raise ValueError(f"{name} must look like '2(x3),1', not {_text(name)[:40]!r}")
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def _slurm() -> Place | None:
    if not _in_srun():
        return None
    size_name = "SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = _rank_and_size("SLURM_PROCID", size_name)
    return _place("slurm", rank, size, _number("SLURM_LOCALID"), _slurm_tasks_here())


def place() -> Place:
    """All of launch() but the device, without looking at the GPUs."""
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    # Under Slurm, mpirun starts its daemons with srun, so Slurm's variables describe those.
    if rank is None and size is None:
        return _mpi() or _slurm() or _place(None)

    local_rank, local_size = _rank_and_size("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    local_size = local_size or _number("LOCAL_SIZE", 1)  # DeepSpeed's name for it
    # Job scripts often export only some of these variables, copied from the scheduler's.
    if None in (rank, size, local_rank, local_size):
        outer = _mpi() or _slurm()
        if outer and size in (None, outer.world_size) and rank in (None, outer.rank):
            rank, size = outer.rank, outer.world_size
            local_rank = outer.local_rank if local_rank is None else local_rank
            local_size = local_size or outer.local_world_size
    if rank and size is None:
        raise ValueError(f"RANK is {rank}, but WORLD_SIZE is not set")
    return _place("torchrun", rank, size, local_rank, local_size)
