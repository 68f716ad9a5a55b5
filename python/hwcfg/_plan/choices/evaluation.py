"""Chooses the batch for an evaluation, which would otherwise be 8 whether or not it fits."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hwcfg._cost import evaluation as cost
from hwcfg._cost.terms import Phase, largest_batch
from hwcfg._plan.choice import Choice, as_given
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.search import Option, search

_LARGEST_BATCH = 1024  # A larger one would gain no speed.
_NO_ROOM_FOR_LOGITS = (
    "there is no room for the full logits, so hf_args() sets prediction_loss_only: Trainer "
    "reports the loss, and gives no predictions to compute_metrics or from predict()"
)


class Evaluation(NamedTuple):
    """How an evaluation runs.

    Attributes:
        batch: The samples in one pass on one rank, with the reason.
        peak_bytes: Its peak, or None if that is unknown or known not to exceed training's.
        fits: False if that peak is over the budget.
        loss_only: Whether there is no room for logits at all, so only the loss can be computed.
        warning: What the user has to do differently for the evaluation to fit, if anything.
    """

    batch: Choice
    peak_bytes: int | None = None
    fits: bool = True
    loss_only: bool = False
    warning: str | None = None


def search_with_evaluation(job: Job, pinned_batch: int | None) -> Option:
    """Like search(), but goes on to further sharding if only that has room for the evaluation."""
    return search(job, lambda o: not pinned_batch or choose_evaluation(o, pinned_batch).fits)


def choose_evaluation(option: Option, pinned_batch: int | None) -> Evaluation:
    """Finds the largest batch that stays within training's peak, with as many outputs as fit."""
    job = option.job
    unit = job.smallest_eval_batch
    # A loader holds several batches in shared memory, and a batch of images or audio is large.
    most = max(_LARGEST_BATCH, unit) if job.model.needs_seq_len else option.micro_batch
    batches = range(pinned_batch, pinned_batch + 1) if pinned_batch else range(unit, most + 1, unit)
    smallest = "the smallest possible" if unit == 1 else "the smallest that TRL takes"
    evaluation = Evaluation(Choice(batches[0], smallest))
    if option.training_fits and not job.too_long:
        try:
            evaluation = _largest_that_fits(option, batches, evaluation.batch)
        except ValueError:
            reason = f"{smallest}, since the model cannot be traced in evaluation mode"
            evaluation = Evaluation(Choice(batches[0], reason))
    return evaluation._replace(batch=as_given(pinned_batch)) if pinned_batch else evaluation


def _largest_that_fits(option: Option, batches: range, smallest: Choice) -> Evaluation:
    step, budget, recipe = option.step, option.job.machine.budget_bytes, option.workload.recipe
    each = step.sequences_per_sample

    def largest(phases_at: Callable[[int], list[Phase]], limit: int, most: int, guess: int) -> int:
        sequences = range(batches.start * each, most * each + 1, batches.step * each)
        first = guess * each if guess in batches else 0
        return largest_batch(phases_at, limit, sequences, first) // each

    size = largest(partial(cost.phases, step), option.peak_bytes, batches[-1], option.micro_batch)
    batch = Choice(size, "the largest that stays within training's peak") if size else smallest
    if size == batches[-1]:
        batch = Choice(size, "a plan takes no larger one, and it stays within training's peak")
    if (peak := option.evaluation_bytes(batch.value)) > budget:
        return _without_room_for_logits(option, batches, smallest, peak)

    size = largest(partial(cost.metrics_phases, step), budget, batch.value, batch.value)
    if size == batch.value:
        return Evaluation(batch, peak)
    if size:
        reason = "the most whose full logits fit, for compute_metrics"
        return Evaluation(Choice(size, reason), option.evaluation_bytes(size))
    if recipe.uses_trl:
        return Evaluation(batch, peak, loss_only=True, warning=_NO_ROOM_FOR_LOGITS)
    alternative = " or a smaller eval_batch" if batches[0] > 1 else ""
    warning = (
        "there is no room to gather every rank's full logits, so compute_metrics and predict() "
        f"need preprocess_logits_for_metrics{alternative}; the loss alone needs no change"
    )
    return Evaluation(batch, peak, warning=warning)


def _without_room_for_logits(
    option: Option, batches: range, smallest: Choice, peak_bytes: int
) -> Evaluation:
    """Liger's chunked loss takes no more in an evaluation than it does in training."""
    least, budget = batches[0], option.job.machine.budget_bytes
    if option.step.states.settings.loss == "chunked" and (
        least <= option.micro_batch or cost.loss_only_bound(option.step, least) <= budget
    ):
        size = option.micro_batch if option.micro_batch in batches else least
        choice = Choice(size, "the micro batch fits if only the loss is computed")
        return Evaluation(choice, loss_only=True, warning=_NO_ROOM_FOR_LOGITS)
    return Evaluation(smallest, peak_bytes, fits=False)
