"""Chooses the batch for Trainer's evaluation, which is otherwise 8 whatever fits."""

from typing import Literal, NamedTuple

from hwcfg._plan.choices.search import Option

Outputs = Literal[
    "whole",  # every rank's whole logits fit on each GPU, as compute_metrics gets them
    "reduced",  # they must be reduced first, by preprocess_logits_for_metrics
    "loss",  # not one sample's logits fit, so the chunked loss is all that can be computed
    "unknown",  # the model cannot be traced in evaluation mode
]


class Evaluation(NamedTuple):
    batch: int
    outputs: Outputs = "whole"
    excess_bytes: int | None = None  # its peak, if that is over the budget


def choose_evaluation(option: Option, pinned_batch: int | None) -> Evaluation:
    """The largest batch up to the micro batch that fits, with as much of its outputs as fit."""
    least, most = pinned_batch or 1, pinned_batch or option.micro_batch
    if not option.fits_device or option.job.too_long:
        return Evaluation(least)
    try:
        return _choose(option, least, most)
    except ValueError:
        return Evaluation(least, "unknown")


def _choose(option: Option, least: int, most: int) -> Evaluation:
    step, budget = option.step, option.job.machine.budget_bytes
    room = budget - (resident := step.evaluation_resident_bytes(option.micro_batch))

    def forward_bytes(batch: int) -> int:
        size = step.evaluation_bytes(batch)
        # A formula's figure is only a bound, and its training step holds all that this pass does.
        same_pass = option.job.model.method == "formula" and option.settings.loss != "chunked"
        covered = same_pass and batch <= option.micro_batch
        return min(size, option.peak_bytes - resident) if covered else size

    def size(batch: int) -> int:
        return max(forward_bytes(batch), step.gathered_logits_bytes(batch))

    # Some of the bytes do not shrink with the batch, so a proportional guess is never too small.
    batch = most
    while (needed := size(batch)) > room and batch > least:
        batch = max(batch * room // needed, least)
    if needed <= room:
        return Evaluation(batch)
    peak = resident + forward_bytes(least)
    if peak <= budget:
        return Evaluation(least, "reduced")
    # Liger's chunked loss takes no more in an evaluation than it does in training.
    if option.settings.loss == "chunked" and least <= option.micro_batch:
        return Evaluation(most, "loss")
    return Evaluation(least, excess_bytes=peak)
