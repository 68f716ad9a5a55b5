"""The device that each rank of a job should use."""

import os

from hwcfg import _gpu
from hwcfg._base import Record, no_fork
from hwcfg._facts.launcher import Rank, this_rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.records import Gpu
    from hwcfg._gpu.survey import Survey


class Launch(Record):
    """Where this process stands among a job's ranks, and the device that it should use.

    With no launcher the process is rank 0 of 1. Under one, a number that the launcher does not
    state is None.

    Attributes:
        launcher: "torchrun" for every launcher that sets RANK and WORLD_SIZE as it does
            (DeepSpeed, accelerate, Ray Train), "lightning", "slurm", "mpi", "sagemaker", or None.
        rank: This process's number in the whole job, from 0.
        local_rank: Its number among the job's processes on this node, from 0.
        world_size: How many processes the job has.
        local_world_size: How many of them run on this node.
        device: The device for `torch.device`, such as "cuda:3", "mps" or "cpu".

    Example:
        >>> import hwcfg
        >>> here = hwcfg.launch()
        >>> here.rank, here.world_size
        (0, 1)
    """

    __module__ = "hwcfg"

    launcher: str | None
    rank: int | None
    local_rank: int | None
    world_size: int | None
    local_world_size: int | None
    device: str


def _turn(rank: Rank) -> int:
    """Without a local rank, the global one still spreads a node's ranks over its GPUs."""
    return (rank.rank if rank.local_rank is None else rank.local_rank) or 0


def gpu_for(rank: Rank, usable: "tuple[Gpu, ...]") -> "Gpu":
    """A node's ranks take the usable GPUs in turn, and surplus ranks share them."""
    return usable[_turn(rank) % len(usable)]


def assigned_gpu(usable: "tuple[Gpu, ...]") -> "Gpu | None":
    """Ray Train names each worker's GPU, as a worker may have several or part of one."""
    name = os.environ.get("ACCELERATE_TORCH_DEVICE", "").strip()
    return next((gpu for gpu in usable if name == f"cuda:{gpu.index}"), None)


def _device(rank: Rank, survey: "Survey | None") -> str:
    if not (survey and survey.vendor and (usable := survey.usable)):
        return "cpu"
    if not survey.vendor.supports_ranks:
        return survey.device_type if rank.world_size == 1 else "cpu"
    assigned = assigned_gpu(usable)
    device = f"{survey.device_type}:{(assigned or gpu_for(rank, usable)).index}"
    if survey.obstacles and not assigned and (rank.local_rank or 0) >= len(usable):
        with no_fork:
            import warnings

        reasons = " ".join(map(str, survey.obstacles.values()))
        message = f"local rank {rank.local_rank} shares {device} with another rank. {reasons}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return device


def launch() -> Launch:
    """Reads this process's rank from its launcher's variables, and picks its device.

    It knows torchrun, DeepSpeed, accelerate, Ray Train, Lightning, Slurm's srun, the MPI launchers
    and SageMaker. Only a GPU that the installed torch can drive is handed out. Where that leaves
    two ranks on one GPU, a RuntimeWarning says so.

    Returns:
        The ranks, the sizes and the device.

    Raises:
        ValueError: A launcher's variable is malformed, or contradicts another.

    Example:
        >>> import hwcfg
        >>> hwcfg.launch().device
        'cuda:0'
    """
    survey = _gpu.detect()
    rank = this_rank(len(survey.gpus) if survey else 0)
    return Launch(
        launcher=rank.launcher,
        rank=rank.rank,
        local_rank=rank.local_rank,
        world_size=rank.world_size,
        local_world_size=rank.local_world_size,
        device=_device(rank, survey),
    )
