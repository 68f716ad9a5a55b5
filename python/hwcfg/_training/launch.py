"""The device that each rank of a job should use."""

from hwcfg import _gpu
from hwcfg._base import Record
from hwcfg._facts.launcher import place


class Launch(Record):
    """Where this process stands among the ranks, and the device that it should use."""

    __module__ = "hwcfg"

    launcher: str | None
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: str


def launch() -> Launch:
    """Reads torchrun's, Open MPI's or Slurm's variables. A malformed one raises ValueError."""
    here = place()
    kind, gpus = _gpu.usable()
    if kind == "cuda":
        device = f"cuda:{here.local_rank % len(gpus)}"
    else:
        # torch.distributed has no backend for mps.
        device = kind if here.world_size == 1 else "cpu"
    return Launch(**here._asdict(), device=device)
