"""The device that each rank of a job should use."""

import os
import sys

from hwcfg import _core
from hwcfg._core import Record, no_fork
from hwcfg._machine.rank import ALONE, Rank, in_a_task, number_in, under_torch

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
        """The variables from which torch.distributed, accelerate and Trainer learn of the job.

        They read no scheduler's own, so pass the result to `os.environ.update` before `plan()`,
        `init_process_group` or `TrainingArguments`. A variable that is set already keeps its
        value. The environment is read at this call, and nothing is changed.

        MASTER_ADDR is loopback on one node, and otherwise the host of rank 0. MASTER_PORT follows
        from the job, so that its ranks agree and two jobs on a node differ. Those libraries take
        LOCAL_RANK for the number of a GPU, so on a GPU it is the number in `device`: 0 for every
        task that sees only its own.

        Returns:
            RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT.

        Raises:
            RuntimeError: The launcher does not tell one of them, and the message names the
                variable to set. Or LOCAL_RANK cannot lead to `device`, or this Launch was made
                for another rank.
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
        return rendezvous.torch_environ(rank, _gpu_for_local_rank(rank, survey))


def _survey() -> "Survey | None":
    """As detect_for_device, whose import would slow a cold start with no GPU by a tenth."""
    with no_fork:
        if not (_core.gpu_vendors() or _core.has_backend(sys.path, True)):
            return None
        from hwcfg._gpu.survey import Survey

        return Survey()


def _this_rank(survey: "Survey | None") -> Rank:
    if not (under_torch() or in_a_task()):
        return ALONE
    with no_fork:
        from hwcfg._machine.launcher import this_rank

    return this_rank(len(survey.gpus) if survey else 0)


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


def device_for(rank: Rank, survey: "Survey | None") -> str:
    """The device that launch() gives a rank, with none of its errors or warnings."""
    if not (survey and survey.vendor and (usable := survey.usable)):
        return "cpu"
    if not survey.vendor.supports_ranks:
        return survey.device_type if rank.world_size == 1 else "cpu"
    return f"{survey.device_type}:{(assigned_gpu(usable) or gpu_for(rank, usable)).index}"


def _explain(device: str, rank: Rank, survey: "Survey") -> None:
    """Raises or warns where a rank gets less than the machine was meant to give it."""
    shares = (rank.local_rank or 0) >= len(survey.usable) and not assigned_gpu(survey.usable)
    if device == "cpu" or shares:
        with no_fork:
            from hwcfg._gpu import cpu_fallback

        cpu_fallback.explain_to_rank(survey, device, rank.local_rank)


def _gpu_for_local_rank(rank: Rank, survey: "Survey | None") -> int | None:
    """The number of the GPU that LOCAL_RANK has to name, or None if it need not name one."""
    if not (survey and survey.vendor and survey.vendor.supports_ranks and survey.usable):
        return None
    stated = number_in("LOCAL_RANK")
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
    the MPI launchers and SageMaker. Only a GPU that the installed torch can drive is handed out.
    Where a broken card leaves two ranks on one GPU, a RuntimeWarning says so.

    The device is "cpu" with no GPU, with a CPU build of torch, and where a mask hides every GPU.
    It is "cpu" with a RuntimeWarning where the container or the scheduler gave this process no GPU,
    and where the machine's accelerator is one that hwcfg does not support.

    Returns:
        The ranks, the sizes and the device.

    Raises:
        DeviceError: A fault leaves no usable GPU, such as a hung driver, a lost card or a GPU build
            of torch that can drive none. The text gives the cause and the remedy.
        ValueError: A launcher's variable is malformed, or contradicts another.

    Example:
        >>> import hwcfg
        >>> hwcfg.launch().device
        'cuda:0'
    """
    survey = _survey()
    rank = _this_rank(survey)
    device = device_for(rank, survey)
    if survey:
        _explain(device, rank, survey)
    return Launch(
        launcher=rank.launcher,
        rank=rank.rank,
        local_rank=rank.local_rank,
        world_size=rank.world_size,
        local_world_size=rank.local_world_size,
        device=device,
    )
