"""launch(): this process's rank in its job, and the device that it should use."""

import os
import sys

from hwcfg import _core
from hwcfg._core import Record, no_fork
from hwcfg._machine.rank import (
    ALONE,
    Rank,
    env_int,
    has_scheduler_variables,
    has_torch_variables,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.records import Gpu
    from hwcfg._gpu.survey import Survey


class Launch(Record):
    """This process's rank in its job, and the device that it should use.

    With no launcher the process is rank 0 of 1. Under a launcher, a number that the launcher does
    not provide is None.

    Attributes:
        launcher: "torchrun" for every launcher that sets RANK and WORLD_SIZE as it does
            (DeepSpeed, accelerate, Ray Train), "lightning", "slurm", "flux", "jsrun", "mpi",
            "sagemaker", or None.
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

    def torch_environ(self) -> dict[str, str]:
        """Returns the environment variables that torch.distributed, accelerate and Trainer need.

        Those libraries ignore the variables of schedulers, so pass the result to
        `os.environ.update` before `plan()`, `init_process_group` or `TrainingArguments`. A variable
        that is already set keeps its value. This call reads the environment and changes nothing.

        MASTER_ADDR is loopback on one node, and otherwise the host of rank 0. MASTER_PORT is
        derived from the job, so its ranks agree on it and two jobs on a node get different ports.
        Those libraries use LOCAL_RANK as a GPU index, so on a GPU it is the index in `device`,
        which is 0 for every task that sees only its own GPU.

        Returns:
            RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT.

        Raises:
            RuntimeError: The launcher does not provide one of them; the message names the
                variable to set. Also if LOCAL_RANK would select another GPU than `device`, or if
                this Launch was made for another rank.
            ValueError: A variable is malformed.

        Example:
            >>> import hwcfg
            >>> variables = hwcfg.launch().torch_environ()
            >>> variables["RANK"], variables["WORLD_SIZE"], variables["MASTER_ADDR"]
            ('0', '1', '127.0.0.1')
        """
        with no_fork:
            from hwcfg._gpu import detection
            from hwcfg._machine import rendezvous

        survey = detection.detect()
        rank = _this_rank(survey)
        for field in ("rank", "local_rank", "world_size", "local_world_size"):
            if getattr(self, field) != getattr(rank, field):
                raise RuntimeError(
                    f"this Launch has {field}={getattr(self, field)}, but this process has "
                    f"{getattr(rank, field)}; call hwcfg.launch() again in the process that trains"
                )
        return rendezvous.torch_environ(rank, _gpu_index_for_local_rank(rank, survey))


def _survey_gpus() -> "Survey | None":
    """Equals detect_for_device(look_for_cards=True), whose import would slow launch() by 5%."""
    with no_fork:
        if not (_core.gpu_vendors() or _core.has_backend(sys.path, True)):
            return None
        from hwcfg._gpu.survey import Survey

        return Survey()


def _this_rank(survey: "Survey | None") -> Rank:
    if not (has_torch_variables() or has_scheduler_variables()):
        return ALONE
    with no_fork:
        from hwcfg._machine.launcher import this_rank

    return this_rank(len(survey.gpus) if survey else 0)


def gpu_for(rank: Rank, usable: "tuple[Gpu, ...]") -> "Gpu":
    """Assigns the usable GPUs to a node's ranks round-robin, so surplus ranks share GPUs."""
    # Without a local rank, the global rank still spreads a node's ranks over its GPUs.
    position = rank.rank if rank.local_rank is None else rank.local_rank
    return usable[(position or 0) % len(usable)]


def assigned_gpu(usable: "tuple[Gpu, ...]") -> "Gpu | None":
    """Returns the GPU that Ray Train assigned. Its workers may have several, or part of one."""
    name = os.environ.get("ACCELERATE_TORCH_DEVICE", "").strip()
    return next((gpu for gpu in usable if name == f"cuda:{gpu.index}"), None)


def device_for(rank: Rank, survey: "Survey | None") -> str:
    """Returns the device that launch() gives a rank, without launch()'s errors and warnings."""
    if not (survey and survey.vendor and (usable := survey.usable)):
        return "cpu"
    if not survey.vendor.supports_ranks:
        return survey.device_type if rank.world_size == 1 else "cpu"
    return f"{survey.device_type}:{(assigned_gpu(usable) or gpu_for(rank, usable)).index}"


def _report_fallback(device: str, rank: Rank, survey: "Survey") -> None:
    """Raises or warns if a fault forces this rank onto the CPU or onto a shared GPU."""
    shares_gpu = (rank.local_rank or 0) >= len(survey.usable) and not assigned_gpu(survey.usable)
    if device == "cpu" or shares_gpu:
        with no_fork:
            from hwcfg._gpu import cpu_fallback

        cpu_fallback.check_rank_device(survey, device, rank.local_rank)


def _gpu_index_for_local_rank(rank: Rank, survey: "Survey | None") -> int | None:
    """Returns the GPU index that LOCAL_RANK must be set to, or None if no index is required."""
    if not (survey and survey.vendor and survey.vendor.supports_ranks and survey.usable):
        return None
    stated = env_int("LOCAL_RANK")
    if rank.local_rank in (None, stated) or assigned_gpu(survey.usable):
        return None
    # LOCAL_RANK cannot skip a GPU: under FSDP, only a rank whose LOCAL_RANK is 0 loads the weights.
    for gpu in survey.gpus[: rank.local_world_size]:
        if gpu not in survey.usable:
            raise RuntimeError(
                f"LOCAL_RANK would send a rank to cuda:{gpu.index} ({gpu.name}), which the "
                "installed torch cannot drive; hide that GPU with CUDA_VISIBLE_DEVICES"
            )
    index = gpu_for(rank, survey.usable).index
    if stated not in (None, index):
        raise RuntimeError(
            f"LOCAL_RANK is set to {stated}, but this is local rank {rank.local_rank}, whose GPU "
            f"is cuda:{index}; unset LOCAL_RANK"
        )
    return index


def launch() -> Launch:
    """Reads this process's rank from its launcher's variables, and picks its device.

    It knows torchrun, DeepSpeed, accelerate, Ray Train, Lightning, Slurm's srun, Flux, LSF's jsrun,
    the MPI launchers and SageMaker. It assigns only GPUs that the installed torch can use.
    If a broken card leaves two ranks on one GPU, a RuntimeWarning says so.

    The device is "cpu" with no GPU, with a CPU build of torch, and where a mask hides every GPU.
    It is "cpu" with a RuntimeWarning where the container or the scheduler gave this process no GPU,
    and where the machine's accelerator is one that hwcfg does not support.

    Returns:
        The ranks, the sizes and the device.

    Raises:
        DeviceError: A fault leaves no usable GPU, such as a hung driver, a lost card or a GPU build
            of torch that supports none. The text gives the cause and the remedy.
        ValueError: A launcher's variable is malformed, or contradicts another.

    Example:
        >>> import hwcfg
        >>> hwcfg.launch().device
        'cuda:0'
    """
    survey = _survey_gpus()
    rank = _this_rank(survey)
    device = device_for(rank, survey)
    if survey:
        _report_fallback(device, rank, survey)
    return Launch(
        launcher=rank.launcher,
        rank=rank.rank,
        local_rank=rank.local_rank,
        world_size=rank.world_size,
        local_world_size=rank.local_world_size,
        device=device,
    )
