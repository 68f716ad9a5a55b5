"""A job: everything that is settled before the search for sharding, checkpointing and the batch."""

import math
from typing import Any, NamedTuple

from hwcfg._cost.generation_batch import (
    STEP_SIZE,
    generation_unit,
    require_whole_evaluation,
    require_whole_generation,
    smallest_eval_batch,
)
from hwcfg._cost.workload import Workload, is_mixed, weight_dtype_name
from hwcfg._model.description import Model
from hwcfg._plan.batch import Batch, largest_divisor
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
        """One rank's samples in an optimizer step."""
        return self.batch.per_rank(self.workload.seq_len, self.machine.world_size)

    @property
    def step_tokens(self) -> int | None:
        """All ranks' tokens in an optimizer step, or None if the inputs have no length."""
        sequences = self.per_rank * self.machine.world_size * self.batch.sequences_per_sample
        return self.workload.seq_len and sequences * self.workload.seq_len

    @property
    def sample_noun(self) -> str:
        """What a batch size counts."""
        return self.workload.recipe.traits.sample_noun if self.workload.seq_len else "sample"

    @property
    def keeps_global_batch(self) -> bool:
        return self.batch.is_exact(self.workload.seq_len, self.machine.world_size)

    @property
    def generation_batch(self) -> int:
        """The completions that GRPO generates at once over all ranks, or else the global batch.

        It is rounded up if TRL would refuse it, which happens only when other GPU counts are tried.
        """
        size = self._asked_generation_batch
        return size + -size % generation_unit(*self._generation_factors())

    @property
    def _asked_generation_batch(self) -> int:
        return self.workload.recipe.generation_batch_size or self.per_rank * self.machine.world_size

    @property
    def keeps_generation_batch(self) -> bool:
        return self.generation_batch == self._asked_generation_batch

    def smaller_generation_batches(self) -> list[int]:
        """Returns sizes that divide the generation batch, each about half of the one before."""
        unit, sizes = generation_unit(*self._generation_factors()), []
        units = size = self.generation_batch // unit
        while size > 1:
            size = largest_divisor(units, size // 2)
            sizes.append(size * unit)
        return sizes

    def _generation_factors(self) -> tuple[int, int, int]:
        forced = self.forced_micro_batch()
        group = self.workload.recipe.num_generations or 1
        return group, forced.value if forced else 1, self.machine.world_size

    @property
    def largest_micro_batch(self) -> int:
        """A micro batch must divide this: a rank's share of both a step and a generation."""
        return math.gcd(self.per_rank, self.generation_batch // self.machine.world_size)

    @property
    def smallest_eval_batch(self) -> int:
        """1, except that GRPO evaluates all of a prompt's completions together."""
        group = self.workload.recipe.num_generations or 1
        return smallest_eval_batch(group, self.machine.world_size)

    def require_valid_batches(self, eval_batch: int | None) -> None:
        """Raises an error if a given batch cannot be kept, or if the trainer would refuse it."""
        batch, recipe, ranks = self.batch, self.workload.recipe, self.machine.world_size
        if batch.global_batch and batch.group > 1:  # This names a batch that keeps both rules.
            size, micro_batch = batch.global_batch, batch.micro_batch or 1
            require_whole_generation("{global_batch}", size, batch.group, micro_batch, ranks)
        ungrouped = self._replace(batch=batch._replace(group=1))
        ungrouped.batch.require_exact(self.workload.seq_len, ranks)
        if not recipe.num_generations:
            return
        exact = ungrouped if batch.global_batch or batch.global_batch_tokens else self
        name = "{generation_batch_size}" if recipe.generation_batch_size else "{global_batch}"
        if batch.micro_batch and batch.grad_accum and not recipe.generation_batch_size:
            name = STEP_SIZE
        require_whole_generation(name, exact._asked_generation_batch, *exact._generation_factors())
        require_whole_evaluation(eval_batch, recipe.num_generations, ranks)

    def lengths_for(self, seq_len: int) -> dict[str, Any]:
        """Returns the keywords for another length, in which a completion has the same share."""
        completion_len = self.workload.recipe.completion_len
        if not completion_len or not self.workload.seq_len:
            return {"seq_len": seq_len}
        share = max(completion_len * seq_len // self.workload.seq_len, 1)
        return {"seq_len": seq_len, "completion_len": share}

    @property
    def too_long(self) -> bool:
        """Whether the sequences run past the end of the model's position table."""
        return 0 < (self.model.max_positions or 0) < (self.workload.seq_len or 0)

    @property
    def has_several_gpus(self) -> bool:
        return self.machine.world_size > 1 and self.machine.device == "cuda"

    def workload_with(self, zero: int, checkpointing: bool, *, accumulates: bool) -> Workload:
        recipe, seq_len = self.workload.recipe, self.workload.seq_len
        seq_len = seq_len and self.model.describable_length(seq_len)
        if seq_len and seq_len != self.workload.seq_len:
            recipe = recipe._replace(completion_len=self.lengths_for(seq_len).get("completion_len"))
        workload = self.workload._replace(
            recipe=recipe,
            seq_len=seq_len,
            zero=2 if zero == 1 else zero,
            checkpointing=checkpointing,
            world_size=self.machine.world_size,
            grad_accum=None if accumulates else 1,
        )
        if not recipe.num_generations:
            return workload
        return workload.with_generation(self.generation_batch, self.per_rank * workload.world_size)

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
        has_adapters = recipe.lora_rank or self.model.has_adapters
        if recipe.precompute_ref_log_probs and has_adapters and not recipe.quantization:
            reason = "TRL would run a model with adapters before FSDP has moved it to a GPU"
            return ShardingObstacle(("precompute_ref_log_probs",), reason)
        outer = self.model.outer
        # A module that peft has already wrapped has the copies among its own parameters.
        has_copies = recipe.lora_modules_to_save or any(
            "modules_to_save" in p.module for p in outer
        )
        if has_copies and any(parameter.tied for parameter in outer):
            reason = "FSDP cannot shard peft's copies of an embedding that is tied to the head"
            return ShardingObstacle(("lora_modules_to_save",), reason)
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
