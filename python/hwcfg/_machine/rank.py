"""The Rank record, and helpers that read the environment variables of launchers.

This module is enough to recognize a process with no launcher, which then skips launcher.py.
"""

import os

from hwcfg._core import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    Launcher = Literal["torchrun", "lightning", "slurm", "flux", "jsrun", "mpi", "sagemaker"]

_MAX_NUMBER = 2**31 - 1
# Every task that launcher.scheduler() recognizes has at least one of these.
_SCHEDULER_VARIABLES = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MPI_LOCALRANKID"),
    *("PALS_RANKID", "PMI_RANK", "PMIX_RANK", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK", "SM_HOSTS"),
)


class Rank(Record):
    """One process of a job. A value that its launcher does not provide is None.

    Attributes:
        launcher: As in Launch.
        rank, local_rank, world_size, local_world_size: As in Launch.
        node: The index of this process's node, from 0.
    """

    launcher: "Launcher | None"
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    local_world_size: int | None = None
    node: int | None = None


# The rank of a process that has no launcher.
ALONE = Rank(launcher=None, rank=0, local_rank=0, world_size=1, local_world_size=1, node=0)


def env_text(name: str) -> str:
    """Returns an environment variable without surrounding spaces, or "" if it is unset."""
    return os.environ.get(name, "").strip()


def has_scheduler_variables() -> bool:
    """Whether a scheduler or MPI may have started this process."""
    return any(map(os.environ.get, _SCHEDULER_VARIABLES))


def has_torch_variables() -> bool:
    """Whether torchrun, or something that sets its variables, may have started this process."""
    return bool(env_text("RANK") or env_text("WORLD_SIZE") or env_text("LOCAL_RANK"))


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10


def env_int(name: str, minimum: int = 0) -> int | None:
    """Returns an environment variable as an int, or None if unset. Raises if it is malformed."""
    text = env_text(name)
    # Scripts and Hugging Face's libraries write a rank of -1 for "not distributed".
    if not text or (text == "-1" and minimum == 0):
        return None
    if not is_number(text) or not minimum <= int(text) <= _MAX_NUMBER:
        raise ValueError(f"{name} must be a whole number from {minimum} upward, not {text[:40]!r}")
    return int(text)


def env_count(name: str) -> int:
    """Returns an environment variable as an int, or 0 if it is unset or malformed."""
    text = env_text(name)
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def first_not_none(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def read_rank_and_size(rank_name: str, size_name: str) -> tuple[int | None, int | None]:
    rank, size = env_int(rank_name), env_int(size_name, 1)
    if rank is not None and size is not None and rank >= size:
        raise ValueError(f"{rank_name}={rank} must be less than {size_name}={size}")
    return rank, size


def read_rank(launcher: "Launcher", names: tuple[str, ...], node: int | None = None) -> Rank:
    """`names` are the variables for the rank, world size, local rank and local world size."""
    rank, size = read_rank_and_size(*names[:2])
    local_rank, local_size = read_rank_and_size(*names[2:])
    return Rank(
        launcher=launcher,
        rank=rank,
        local_rank=local_rank,
        world_size=size,
        local_world_size=local_size,
        node=node,
    )
