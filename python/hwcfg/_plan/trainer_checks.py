"""Checks that Trainer would run a plan in this process the way that it was planned.

Trainer reads only torchrun's variables, and on the CPU those of MPI too. Under any other launcher
each rank trains alone, and with no launcher Trainer takes every visible GPU for DataParallel.
"""

import sys
from typing import TYPE_CHECKING

from hwcfg._cost.library_versions import InstalledVersions, require_recent_trl, upgrade_needed
from hwcfg._gpu.survey import Survey
from hwcfg._machine.launcher import TORCH_VARIABLES, env_text, this_rank
from hwcfg._model.kernel_rules import Device

if TYPE_CHECKING:
    from hwcfg._plan.result import Plan

_NEEDED_TO_JOIN = tuple(name for name in TORCH_VARIABLES if name != "LOCAL_WORLD_SIZE")
# accelerate reads these when it trains on the CPU, and then fills in all but MASTER_ADDR.
_CPU_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def _is_set(name: str) -> bool:
    return env_text(name) not in ("", "-1")


def has_local_rank() -> bool:
    """Whether accelerate takes this process for a rank of a distributed job, even the only one."""
    return _is_set("LOCAL_RANK")


def wraps_one_rank_in_ddp(device: Device) -> bool:
    """Whether accelerate uses DistributedDataParallel even for one rank."""
    return device == "cpu" and has_local_rank()


def _process_group_size() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return None


def unsupported_versions(
    installed: InstalledVersions, zero: int, *, eval_loss_only: bool
) -> str | None:
    """Returns why the installed libraries are too old for a plan, or None if they are not."""
    if zero and (needs := upgrade_needed(installed, "transformers", "accelerate")):
        return f"a sharded plan (zero={zero}) {needs}"
    if eval_loss_only and (needs := upgrade_needed(installed, "transformers")):
        return f"an evaluation without the full logits {needs}"
    return None


def require_trainer_runs_plan(plan: "Plan") -> None:
    """Raises a RuntimeError that says what Trainer would do differently, if anything."""
    _require_planned_ranks(plan.world_size, plan.device, described=plan.described)
    if plan.zero and plan.device != "cuda" and not plan.described:
        raise RuntimeError(f"this plan has zero={plan.zero}, and Trainer shards only on GPUs")
    if plan.fits and not plan.ddp and plan.world_size == 1 and wraps_one_rank_in_ddp(plan.device):
        itemsize = 2 if plan.precision == "bf16-true" and not plan.lora_rank else 4
        if plan.memory.peak_bytes + itemsize * plan.memory.trainable_parameters > plan.budget_bytes:
            raise RuntimeError(
                "LOCAL_RANK was set after this plan was made, so Trainer would keep a second "
                "copy of the gradients, for which there is no room. Call plan() after "
                "os.environ.update(hwcfg.launch().torch_environ())"
            )
    installed = InstalledVersions()
    require_recent_trl(plan.trainer, installed)
    if cause := unsupported_versions(installed, plan.zero, eval_loss_only=plan.eval_loss_only):
        raise RuntimeError(cause)


def _require_planned_ranks(world_size: int, device: Device, *, described: bool) -> None:
    """Raises RuntimeError if Trainer would not keep the plan's global batch.

    A plan for a `described` machine may be meant for another process, unless this is one of
    several ranks.
    """
    rank, group_size = this_rank(), _process_group_size()
    started = group_size or rank.world_size  # It is None if the launcher does not say.
    if described and started == 1:
        return
    reads_mpi = device == "cpu" and any(map(_is_set, _CPU_SIZES))
    joins = reads_mpi or has_local_rank()
    if started != 1 and world_size > 1:
        if group_size:
            missing = [] if joins else ["LOCAL_RANK"]
        else:
            missing = [name for name in _NEEDED_TO_JOIN if not _is_set(name)]
            if reads_mpi and rank.launcher in ("mpi", "jsrun") and "MASTER_ADDR" not in missing:
                missing = []
        if missing:
            raise RuntimeError(
                f"this plan is for {world_size} ranks, and Trainer cannot join them without "
                f"{', '.join(missing)}, so they would not train one model. Call "
                "os.environ.update(hwcfg.launch().torch_environ()) before plan()"
            )
    ranks = (started or world_size) if joins else 1
    if ranks != world_size:
        remedy = "start that many with torchrun" if ranks == 1 else "plan in each of the ranks"
        raise RuntimeError(
            f"this plan has world_size={world_size} and Trainer would have {ranks}, which changes "
            f"the global batch; {remedy}, and leave world_size and gpu_count to the launcher"
        )
    if device == "cuda" and not joins and (gpus := len(Survey().gpus)) > 1:
        raise RuntimeError(
            f"this plan is for one GPU, and Trainer would use all {gpus} visible ones through "
            f"DataParallel, with {gpus} times the batch. To use them all, start the script with "
            f"torchrun --nproc-per-node {gpus}. To use one, set CUDA_VISIBLE_DEVICES to it"
        )
