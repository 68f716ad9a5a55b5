"""Adds up what one rank computes, moves and sends in an optimizer step, whatever its GPU is."""

from typing import NamedTuple

from hwcfg._cost.step import TrainingStep
from hwcfg._model.recipe import Optimizer
from hwcfg._model.work import Work

# How often each optimizer reads or writes as many bytes as the parameters have, and the kernels
# that it launches for each tensor. torch's own AdamW takes many tensors in one kernel.
_OPTIMIZER_PASSES: dict[Optimizer, tuple[int, int]] = {
    "adamw": (7, 0),
    "adamw-foreach": (20, 0),
    "adamw-8bit": (4, 1),
    "adafactor": (20, 20),
}
_CLIPPING_PASSES = 3  # Trainer reads the gradients for their norm, and then scales them.
_FSDP_KERNELS_PER_LAYER = 10  # for each time that it gathers weights or reduces gradients
# A transformer's layer launches at least so many kernels for each token that it generates.
_DECODING_KERNELS_PER_LAYER = 12


class StepWork(NamedTuple):
    """One rank's part of an optimizer step.

    Attributes:
        micro_batches: The number of micro batches.
        micro_batch: The work of the passes over each, with any reference model's.
        update: The work of clipping the gradients and of the optimizer.
        sent_per_micro_batch: The bytes that FSDP sends to other ranks during each micro batch.
        sent_per_step: The bytes that DDP sends during the last one.
        decoding_passes: The forward passes in which GRPO generates one token for each completion.
        decoding: The least work that one of those can take.
    """

    micro_batches: int
    micro_batch: Work
    update: Work
    sent_per_micro_batch: float
    sent_per_step: float
    decoding_passes: float
    decoding: Work

    @property
    def model_flops(self) -> int:
        return self.micro_batches * self.micro_batch.model_flops


def step_work(step: TrainingStep, micro_batch: int, micro_batches: int) -> StepWork:
    model, workload, states = step.model, step.workload, step.states
    sequences, ranks = micro_batch * step.sequences_per_sample, workload.world_size
    passes = Work()
    for part in model.work(states.settings, sequences):
        passes.add(part)
    if reference := _reference_pass(step, sequences):
        passes.add(reference)

    # A ring collective sends all of a tensor but this rank's own part.
    others, sent_per_micro_batch, sent_per_step = 1 - 1 / ranks, 0.0, 0.0
    if workload.uses_fsdp:
        gathers = (2 if workload.zero == 3 else 1) + bool(reference)
        exchanged = gathers * states.weight_bytes + states.trained_bytes
        sent_per_micro_batch = others * exchanged
        # Each rank also copies all of that into the collectives' buffers or out of them.
        kernels = (gathers + 1) * _FSDP_KERNELS_PER_LAYER * model.layer_count
        passes.add_kernels(kernels, 2 * exchanged)
    else:
        sent_per_step = 2 * others * states.trained_bytes

    decoding_passes = 0.0
    if workload.completions:
        generations = micro_batch * micro_batches / workload.completions
        decoding_passes = generations * (workload.recipe.completion_len or 0)
    return StepWork(
        micro_batches,
        passes,
        _update(step),
        sent_per_micro_batch,
        sent_per_step,
        decoding_passes,
        _decoding(step),
    )


def _reference_pass(step: TrainingStep, sequences: int) -> Work | None:
    recipe, settings = step.workload.recipe, step.states.settings
    reference = recipe.reference(model_has_adapters=step.model.has_adapters)
    if not reference or recipe.precompute_ref_log_probs:
        return None
    if reference == "adapters off":
        settings = settings._replace(lora=None)
    return step.model.work(settings, sequences).forward


def _update(step: TrainingStep) -> Work:
    states, workload = step.states, step.workload
    passes, kernels_per_tensor = _OPTIMIZER_PASSES[workload.recipe.optimizer]
    tensors = sum(repeats * len(group.trained_tensors) for repeats, group in states.counts.groups)
    own_bytes = states.trained_bytes / (workload.world_size if workload.uses_fsdp else 1)
    return Work(kernels_per_tensor * tensors, (passes + _CLIPPING_PASSES) * own_bytes)


def _decoding(step: TrainingStep) -> Work:
    """Each token reads the weights, except the input embedding and the experts that it skips."""
    model = step.model
    skipped = model.expert_parameters
    if not step.states.counts.has_tied_head:
        skipped += sum(p.size for p in model.outer if p.role == "embedding")
    read_bytes = step.states.weight_bytes - step.states.settings.weight_itemsize * skipped
    return Work(_DECODING_KERNELS_PER_LAYER * model.layer_count, read_bytes)
