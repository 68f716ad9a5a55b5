"""The memory that an evaluation takes between two training steps."""

from hwcfg._cost.step import TrainingStep
from hwcfg._cost.terms import Phase, Term, per_sample
from hwcfg._model.description import PassSettings


def phases(step: TrainingStep, sequences: int) -> list[Phase]:
    """Returns the phases of an evaluation that has no compute_metrics, exact at this batch."""
    settings = _settings(step)
    if settings.loss == "chunked":  # When logits are wanted, Liger runs transformers' own loss.
        settings = settings._replace(loss="plain")
    found = [_forward(step, settings, sequences)]
    if step.workload.recipe.trainer == "grpo":
        found += step.extras.generation("evaluation", step.persistent_terms, sequences, settings)
    return found


def metrics_phases(step: TrainingStep, sequences: int) -> list[Phase]:
    """Returns the further phases that giving logits to compute_metrics takes."""
    recipe = step.workload.recipe
    if recipe.trainer == "grpo":  # It has no compute_metrics.
        return []
    size = gathered_logits_bytes(step, 1)
    gathered = Term("logits", "every rank's logits", size, per_sample)
    if not recipe.uses_trl:
        held = [*step.persistent_terms, *step.strategy.left_gathered()]
        return [Phase(["evaluation"], [*held, gathered])]
    # TRL runs the model once more for the logits. That pass has no loss, so beside what the first
    # one held, it needs no more than the gathered logits do.
    return [_forward(step, _settings(step), sequences, gathered)]


def loss_only_bound(step: TrainingStep, batch: int) -> int:
    """Returns an upper bound on the peak of an evaluation that runs Liger's chunked loss.

    Such a pass keeps no activations, so it takes no more than a checkpointed training step does.
    """
    workload = step.workload._replace(checkpointing=step.model.can_checkpoint)
    return TrainingStep(step.model, workload).peak_bytes(batch)


def gathered_logits_bytes(step: TrainingStep, sequences: int) -> int:
    """For compute_metrics, each rank holds its own logits and also a copy of every rank's."""
    tokens = sequences * (step.workload.seq_len or 0)
    # In mixed precision, accelerate returns the outputs in float32, the type of the stored weights.
    logits_bytes = tokens * step.model.vocabulary * step.states.stored_itemsize
    return logits_bytes * (1 + step.workload.world_size)


def _settings(step: TrainingStep) -> PassSettings:
    return step.states.settings._replace(checkpointing=False).with_dropout("off")


def _forward(step: TrainingStep, settings: PassSettings, sequences: int, *more: Term) -> Phase:
    profile = step.model.inference_profile(settings, sequences)
    held = [*step.persistent_terms, *step.extras.router_terms(with_gradients=False), *more]
    return step.inference.phase("evaluation", profile, held)
