"""A job: everything that is settled before the search for sharding, checkpointing and the batch."""

from typing import NamedTuple

from hwcfg._cost.workload import Workload, is_mixed, weight_dtype_name
from hwcfg._model.description import Model
from hwcfg._plan.batch import Batch
from hwcfg._plan.choice import AS_GIVEN, Choice, as_given
from hwcfg._plan.hardware.machine import Machine


class ShardingObstacle(NamedTuple):
    keywords: tuple[str, ...]  # the settings that FSDP cannot run
    reason: str


class Job(NamedTuple):
    """A model on a machine.

    Attributes:
        workload: The settled settings. workload_with() fills in the rest.
        zero, checkpointing: The caller's pins, or None to search.
    """

    model: Model
    machine: Machine
    workload: Workload
    batch: Batch
    zero: int | None
    checkpointing: bool | None

    @property
    def per_rank(self) -> int:
        """One rank's sequences in an optimizer step."""
        return self.batch.per_rank(self.workload.seq_len, self.machine.world_size)

    @property
    def keeps_global_batch(self) -> bool:
        return self.batch.is_exact(self.workload.seq_len, self.machine.world_size)

    @property
    def too_long(self) -> bool:
        """Whether the sequences run past the end of the model's position table."""
        return 0 < (self.model.max_positions or 0) < (self.workload.seq_len or 0)

    @property
    def has_several_gpus(self) -> bool:
        return self.machine.world_size > 1 and self.machine.device == "cuda"

    def workload_with(self, zero: int, checkpointing: bool, *, accumulates: bool) -> Workload:
        seq_len = self.workload.seq_len
        return self.workload._replace(
            seq_len=seq_len and self.model.describable_length(seq_len),
            zero=2 if zero == 1 else zero,
            checkpointing=checkpointing,
            world_size=self.machine.world_size,
            grad_accum=None if accumulates else 1,
        )

    def sharding_obstacle(self) -> ShardingObstacle | None:
        """Returns what keeps Trainer's FSDP from running this job, if anything does."""
        recipe, precision = self.workload.recipe, self.workload.precision
        if recipe.optimizer in ("adamw-8bit", "adafactor"):
            reason = "this optimizer cannot update FSDP's sharded tensors"
            return ShardingObstacle(("optimizer",), reason)
        # FSDP would cast the float32 tensors in which the 4-bit weights are stored.
        if recipe.quantization and is_mixed(precision):
            reason = "FSDP cannot shard quantized weights in mixed precision"
            return ShardingObstacle(("quantization", "precision"), reason)
        # A quantized checkpoint keeps its storage type, and accelerate does not shard bytes.
        storage = self.model.quant_storage_dtype
        if storage not in (None, weight_dtype_name(precision)):
            reason = (
                f"FSDP cannot shard a checkpoint whose 4-bit weights are stored as {storage}; "
                "start from the unquantized checkpoint"
            )
            return ShardingObstacle(("quantization",), reason)
        return None

    def forced_zero(self) -> Choice | None:
        """Returns the ZeRO stage if there is nothing to search for."""
        if self.zero == 1:
            return Choice(1, f"{AS_GIVEN}; Trainer runs it as stage 2, so the peak is stage 2's")
        if self.zero is not None:
            return as_given(self.zero)
        if self.workload.always_ddp and self.machine.world_size == 1:
            return Choice(0, "there is one rank; with LOCAL_RANK set, Trainer still uses DDP")
        if not self.has_several_gpus:
            return Choice(0, "sharding needs several GPUs")
        obstacle = self.sharding_obstacle()
        return Choice(0, obstacle.reason) if obstacle else None

    def forced_checkpointing(self) -> Choice | None:
        if self.checkpointing is not None:
            return as_given(self.checkpointing)
        if not self.model.can_checkpoint:
            return Choice(False, "the model does not support it")
        return None

    def forced_micro_batch(self) -> Choice | None:
        if self.batch.micro_batch:
            return as_given(self.batch.micro_batch)
        if self.batch.grad_accum:
            return Choice(self.per_rank // self.batch.grad_accum, "follows from grad_accum")
        return None

    def zero_candidates(self) -> tuple[int, ...]:
        """Trainer runs stage 1 as stage 2, so stage 1 is never tried."""
        forced = self.forced_zero()
        return (forced.value,) if forced else (0, 2, 3)

    def checkpointing_candidates(self) -> tuple[bool, ...]:
        forced = self.forced_checkpointing()
        return (forced.value,) if forced else (False, True)
