"""Chooses the batch for Trainer's evaluation, which would otherwise be 8 whether or not it fits."""

from typing import NamedTuple

from hwcfg._cost import evaluation as cost
from hwcfg._plan.choice import Choice, as_given
from hwcfg._plan.choices.search import Option

_SMALLEST = "the smallest possible"


class Evaluation(NamedTuple):
    """How an evaluation runs.

    Attributes:
        batch: The sequences in one pass on one rank, with the reason.
        loss_only: Whether there is no room for logits at all, so only the loss can be computed.
        warning: What the user has to do differently for the evaluation to fit, if anything.
        excess_peak_bytes: The evaluation's peak, if that is over the budget.
    """

    batch: Choice
    loss_only: bool = False
    warning: str | None = None
    excess_peak_bytes: int | None = None


def choose_evaluation(option: Option, pinned_batch: int | None) -> Evaluation:
    """Finds the largest batch up to the micro batch that fits, with as many outputs as fit."""
    least, most = pinned_batch or 1, pinned_batch or option.micro_batch
    evaluation = Evaluation(Choice(least, _SMALLEST))
    if option.fits_device and not option.job.too_long:
        try:
            evaluation = _largest_that_fits(option, least, most)
        except ValueError:
            reason = f"{_SMALLEST}, since the model cannot be traced in evaluation mode"
            evaluation = Evaluation(Choice(least, reason))
    return evaluation._replace(batch=as_given(pinned_batch)) if pinned_batch else evaluation


def _largest_that_fits(option: Option, least: int, most: int) -> Evaluation:
    step, budget = option.step, option.job.machine.budget_bytes
    resident = cost.resident_bytes(step, option.micro_batch)
    room, is_chunked = budget - resident, option.workload.recipe.loss == "chunked"

    def forward_bytes(batch: int) -> int:
        size = cost.forward_bytes(step, batch)
        if (
            step.model.evaluation_needs_no_more_than_training
            and not is_chunked
            and batch <= option.micro_batch
        ):
            return min(size, option.peak_bytes - resident)
        return size

    def with_gathered_logits(batch: int) -> int:
        return max(forward_bytes(batch), cost.gathered_logits_bytes(step, batch))

    # Scaling by room / needed never skips a batch that fits, since some of the bytes are fixed.
    batch = most
    while (needed := with_gathered_logits(batch)) > room and batch > least:
        batch = max(batch * room // needed, least)
    if needed <= room and batch == option.micro_batch:
        return Evaluation(Choice(batch, "the micro batch fits in an evaluation too"))
    if needed <= room:
        return Evaluation(Choice(batch, "the most whose full logits fit, for compute_metrics"))

    peak = resident + forward_bytes(least)
    if peak <= budget:
        alternative = " or a smaller eval_batch" if least > 1 else ""
        warning = (
            "there is no room to gather every rank's full logits, so compute_metrics and predict() "
            f"need preprocess_logits_for_metrics{alternative}; the loss alone needs no change"
        )
        return Evaluation(Choice(least, _SMALLEST), warning=warning)
    # Liger's chunked loss takes no more in an evaluation than it does in training.
    if is_chunked and (least <= option.micro_batch or cost.loss_only_bound(step, least) <= budget):
        warning = (
            "there is no room for the full logits, so hf_args() sets prediction_loss_only: Trainer "
            "reports the loss, and gives no predictions to compute_metrics or from predict()"
        )
        choice = Choice(most, "the micro batch fits if only the loss is computed")
        return Evaluation(choice, loss_only=True, warning=warning)
    return Evaluation(Choice(least, _SMALLEST), excess_peak_bytes=peak)
