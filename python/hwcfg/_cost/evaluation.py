"""The memory that Trainer's evaluation takes between two training steps."""

from hwcfg._cost.step import TrainingStep
from hwcfg._cost.terms import total_bytes


def resident_bytes(step: TrainingStep, micro_batch: int) -> int:
    """Returns the model states that stay in memory, with any weights that FSDP has gathered."""
    gathered = step.strategy.during_evaluation(step.profile(micro_batch))
    return total_bytes([*step.persistent_terms, *gathered])


def forward_bytes(step: TrainingStep, batch: int) -> int:
    """Returns what a forward pass that builds the full logits holds beside the model states."""
    settings = step.states.settings._replace(checkpointing=False)
    if settings.loss == "chunked":  # When logits are wanted, Liger runs transformers' own loss.
        settings = settings._replace(loss="plain")
    return step.model.memoized(
        ("evaluation", settings, batch), lambda: step.model.evaluation_bytes(settings, batch)
    )


def loss_only_bound(step: TrainingStep, batch: int) -> int:
    """Returns an upper bound on the peak of an evaluation that runs Liger's chunked loss.

    Such a pass keeps no activations, so it takes no more than a checkpointed training step does.
    """
    workload = step.workload._replace(checkpointing=step.model.can_checkpoint)
    return TrainingStep(step.model, workload).peak_bytes(batch)


def gathered_logits_bytes(step: TrainingStep, batch: int) -> int:
    """For compute_metrics, each rank holds its own logits and also a copy of every rank's."""
    tokens = batch * (step.workload.seq_len or 0)
    # In mixed precision, accelerate returns the outputs in float32, the type of the stored weights.
    logits_bytes = tokens * step.model.vocabulary * step.states.stored_itemsize
    return logits_bytes * (1 + step.workload.world_size)
