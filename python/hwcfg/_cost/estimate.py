"""estimate_memory(), and the MemoryEstimate that it returns."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from hwcfg._base import Record
from hwcfg._base.arguments import count, optional_count
from hwcfg._base.migrations import pickles
from hwcfg._cost import evaluation
from hwcfg._cost.generation_batch import (
    STEP_SIZE,
    generation_unit,
    require_whole_evaluation,
    require_whole_generation,
)
from hwcfg._cost.library_versions import InstalledVersions, require_recent_trl
from hwcfg._cost.step import TrainingStep
from hwcfg._cost.terms import at_peak, breakdown, total_bytes
from hwcfg._cost.workload import Precision, Workload, read_workload
from hwcfg._model.kernel_rules import Attention
from hwcfg._model.recipe import Loss, Optimizer, Quantization
from hwcfg._model.sources import Method, describe
from hwcfg._model.trainers import Trainer


class MemoryEstimate(Record):
    """One device's memory at the worst moment of a job.

    Attributes:
        model: The model in words, with its main dimensions.
        parameters: The number of the model's own parameters, without LoRA's adapters.
        trainable_parameters: The parameters that get gradients: all of them, or LoRA's adapters.
        peak_bytes: The most that tensors hold, as `torch.cuda.max_memory_allocated()` counts it.
        peak_moment: When that is. In a training step it is "forward", "loss", "backward",
            "embedding" (the end of the backward pass) or "optimizer", and with TRL also "reference"
            (a pass for the reference log-probabilities) or "generation". Outside a step it is
            "loading", "evaluation" or "saving".
        breakdown: The bytes of "weights", "gradients", "optimizer", "activations", "logits" and
            "buffers" at that moment. They add up to `peak_bytes`.
        method: "formula" or "trace", whichever described the model.
        assumptions: What the estimate takes for granted, such as even routing among experts.

    Example:
        >>> import hwcfg
        >>> estimate = hwcfg.estimate_memory("1B", seq_len=2048, micro_batch=4)
        >>> estimate.method, estimate.breakdown["weights"]
        ('formula', 4000000000)
    """

    __module__ = "hwcfg"

    model: str
    parameters: int
    trainable_parameters: int
    peak_bytes: int
    peak_moment: str
    breakdown: dict[str, int]
    method: str
    assumptions: tuple[str, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.upgrade_estimate(state))

    def __hash__(self) -> int:
        return hash((self.model, self.peak_bytes))


def estimate_step(
    step: TrainingStep, micro_batch: int, eval_batch: int | None = None
) -> MemoryEstimate:
    """With no `eval_batch`, the job has no evaluation that could be its peak."""
    peaks = [step.at_peak(micro_batch)]
    if eval_batch:
        sequences = eval_batch * step.sequences_per_sample
        peaks.append(at_peak(evaluation.phases(step, sequences), sequences))
    moment, terms = max(peaks, key=lambda peak: total_bytes(peak[1]))
    return MemoryEstimate(
        model=step.model.summary,
        parameters=step.model.parameters,
        trainable_parameters=step.states.counts.trainable_parameters,
        peak_bytes=total_bytes(terms),
        peak_moment=moment,
        breakdown=breakdown(terms),
        method=step.model.method,
        assumptions=tuple(step.assumptions()),
    )


def estimate_memory(
    model: object,
    *,
    seq_len: int | None = None,
    micro_batch: int,
    precision: Precision = "bf16-mixed",
    checkpointing: bool = False,
    zero: int = 0,
    world_size: int = 1,
    fsdp_version: Literal[1, 2] | None = None,
    grad_accum: int | None = None,
    eval_batch: int | None = None,
    trainer: Trainer = "trainer",
    beta: float | None = None,
    precompute_ref_log_probs: bool = False,
    completion_len: int | None = None,
    num_generations: int | None = None,
    generation_batch_size: int | None = None,
    optimizer: Optimizer = "adamw",
    loss: Loss | None = None,
    keep_logits: bool = False,
    lora_rank: int | None = None,
    lora_targets: str | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    lora_modules_to_save: str | Iterable[str] | None = None,
    quantization: Quantization | None = None,
    attention_mask: bool = True,
    attn_implementation: Attention | None = None,
    method: Method = "auto",
    example: Mapping[str, object] | None = None,
) -> MemoryEstimate:
    """Estimates the most that tensors hold on one GPU while a model is loaded, trained and saved.

    Args:
        model: A Hugging Face config (a dict, a config.json, its folder, a name on the hub or an
            object with `to_dict()`), a `torch.nn.Module`, or a size: 7 and "7B" are the same.
        seq_len: Tokens in a sequence, with the prompt and the completion together. Not needed
            with `example`, or for images and audio.
        micro_batch: Samples in one forward pass on one GPU: pairs for DPO, completions for GRPO.
        precision: "32-true", "bf16-true" or "16-true" for weights of that type; "bf16-mixed" or
            "16-mixed" for float32 weights and 16-bit arithmetic. With `quantization`, it
            applies to everything that is not quantized.
        checkpointing: Whether each layer's forward pass is run again during backward.
        zero: The ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the
            weights too. Stages 2 and 3 have FSDP's buffers.
        world_size: The number of GPUs that train together.
        fsdp_version: 2 for FSDP2, which plans use, or 1 for FSDP1. The default allows for
            either: for FSDP2's padding and loading, and for the hidden states that FSDP1 can keep
            under LoRA with checkpointing.
        grad_accum: Micro batches in a step. 1 means no accumulation, so that gradients appear
            only as backward goes. None means any number above 1. GRPO generates a whole step's
            completions at once, so for GRPO it means the fewest above 1 that TRL accepts.
        eval_batch: Samples in one pass of an evaluation on one GPU, or None for no evaluation.
        trainer, beta, precompute_ref_log_probs, completion_len, num_generations: As in plan().
        generation_batch_size, lora_modules_to_save: As in plan().
        optimizer: "adamw" (fused or `foreach=False`), "adamw-foreach" (torch's default on a
            GPU), "adamw-8bit" (bitsandbytes') or "adafactor" (transformers').
        loss: "plain"; "fused" for one kernel over the full logits; "chunked" to never build them.
            The last two are Liger's, with its fused norms and rotary embeddings, and are refused
            for a model that Liger does not support. None is the trainer's own: "plain" for Trainer,
            and for TRL its own "chunked" loss, which is the only one that it takes.
        keep_logits: Whether the loop holds the model's output during backward.
        lora_rank: The rank of LoRA's adapters, or None to train every weight. If `model` is
            a saved adapter, its own rank, targets and dropout are the defaults.
        lora_targets: "all-linear", the default, or module names such as `["q_proj", "v_proj"]`.
        lora_dropout: The adapters' dropout probability. The default is 0.
        quantization: "nf4" or "nf4-double" for QLoRA. None takes the config's own, if any.
        attention_mask: False promises that batches are neither padded nor packed, so that
            transformers builds no mask.
        attn_implementation: "sdpa", "flash_attention_2", "flash_attention_3" or "eager". None
            is transformers' choice: "sdpa" where the model has it, and otherwise "eager".
        method: "formula", "trace", or "auto" for a formula where there is one.
        example: One sample's inputs, as keywords of the model's `forward`, to trace with.

    Returns:
        The peak, the moment at which it comes, and what it is made of.

    Raises:
        TypeError: An argument has the wrong type, or `seq_len` is needed.
        ValueError: A value is out of range, two settings contradict each other, the model cannot
            be described, or the installed TRL is older than 1.21.
        OSError: The config cannot be read or fetched.

    Example:
        >>> import hwcfg
        >>> estimate = hwcfg.estimate_memory(
        ...     "8B", seq_len=2048, micro_batch=1, precision="bf16-true", checkpointing=True,
        ...     lora_rank=16, quantization="nf4-double", loss="chunked",
        ... )
        >>> estimate.peak_bytes < 10 * 2**30
        True
    """
    keywords = dict(locals())
    description = describe(model, method, example)
    workload, micro_batch = read_workload(description, keywords), count("micro_batch", micro_batch)
    require_recent_trl(workload.recipe.trainer, InstalledVersions())
    eval_batch = optional_count("eval_batch", eval_batch)
    require_whole_evaluation(eval_batch, workload.recipe.num_generations or 1, workload.world_size)
    step = TrainingStep(description, _with_generation(workload, micro_batch))
    estimate = estimate_step(step, micro_batch, eval_batch)
    if step.workload.completions and not (grad_accum or generation_batch_size):
        assumption = (
            f"a GPU generates {step.workload.completions} completions at once; that follows from "
            "grad_accum, which was not given"
        )
        return estimate._replace(assumptions=(*estimate.assumptions, assumption))
    return estimate


def _with_generation(workload: Workload, micro_batch: int) -> Workload:
    recipe, ranks = workload.recipe, workload.world_size
    if not recipe.num_generations:
        return workload
    one_pass = micro_batch * ranks
    if workload.grad_accum:
        step_size = one_pass * workload.grad_accum
    else:
        unit = generation_unit(recipe.num_generations, micro_batch, ranks)
        # With a generation of a given size, a step of unknown length may have more than one.
        step_size = 2 * (recipe.generation_batch_size or 0) or max(unit, 2 * one_pass)
    size, name = recipe.generation_batch_size, "{generation_batch_size}"
    if not size:
        size, name = step_size, STEP_SIZE
    require_whole_generation(name, size, recipe.num_generations, micro_batch, ranks)
    return workload.with_generation(size, step_size)
