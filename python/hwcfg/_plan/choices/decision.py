"""Makes all the choices of a plan in order, and decides whether it fits."""

from typing import NamedTuple

from hwcfg._base.units import counted
from hwcfg._cost.step import TrainingStep
from hwcfg._plan.choice import Choice, as_given
from hwcfg._plan.choices.evaluation import Evaluation, choose_evaluation, search_with_evaluation
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.remedies import (
    Remedy,
    evaluation_remedies,
    find_remedies,
    with_room_to_evaluate,
)
from hwcfg._plan.choices.search import Option, choose_micro_batch
from hwcfg._plan.choices.settings import make_job, share_cpus
from hwcfg._plan.hardware.machine import Machine
from hwcfg._plan.request import Request


class Decision(NamedTuple):
    """Everything that a plan has decided.

    Attributes:
        option: The job, with the chosen sharding, checkpointing and micro batch.
        choices: Each choice by its name in the plan.
        evaluation: How an evaluation runs.
        fits: Whether all of it fits.
        remedies: If it does not, the changes that would each make it fit.
        peak_with_logits: The peak if the loop kept the logits, provided that the plan fits and
            would then no longer do so.
    """

    option: Option
    choices: dict[str, Choice]
    evaluation: Evaluation
    fits: bool
    remedies: list[Remedy]
    peak_with_logits: int | None


def decide(request: Request, machine: Machine) -> Decision:
    job, settled = make_job(request, machine)
    eval_batch = request.pins.eval_batch
    job.require_valid_batches(eval_batch)
    closest = search_with_evaluation(job, eval_batch)
    option, micro_batch = choose_micro_batch(closest)
    evaluation = choose_evaluation(option, eval_batch)
    if not closest.fits or job.too_long:
        fits, remedies = False, find_remedies(closest)
    elif not evaluation.fits:
        fits, remedies = False, evaluation_remedies(option, evaluation.peak_bytes or 0)
    else:
        fits, remedies = True, []
    if eval_batch:
        remedies = list(with_room_to_evaluate(remedies, job, eval_batch))
    choices = {
        "trainer": settled["trainer"],
        **machine.choices,
        "seq_len": settled["seq_len"],
        "global_batch": job.batch.global_choice(job.workload.seq_len, machine.world_size),
        **settled,
        "zero": option.zero_choice(),
        "checkpointing": option.checkpointing_choice(),
        "micro_batch": micro_batch,
        "grad_accum": _grad_accum(option),
        "generation_batch_size": _generation_batch(job),
        "eval_batch": evaluation.batch,
        **share_cpus(request.pins, machine),
    }
    with_logits = _excess_peak_with_logits(option) if fits else None
    return Decision(option, choices, evaluation, fits, remedies, with_logits)


def _grad_accum(option: Option) -> Choice:
    job = option.job
    passes, ranks = job.per_rank // option.micro_batch, job.machine.world_size
    samples = job.per_rank * ranks
    product = f"{option.micro_batch} x {passes} x {counted(ranks, 'rank')}"
    tokens = f" ({job.step_tokens:,} tokens)" if job.step_tokens else ""
    return Choice(passes, f"{product} makes {counted(samples, job.sample_noun)}{tokens} per step")


def _generation_batch(job: Job) -> Choice:
    recipe = job.workload.recipe
    if not recipe.num_generations or recipe.generation_batch_size:
        return as_given(recipe.generation_batch_size)
    prompts = counted(job.generation_batch // recipe.num_generations, "prompt")
    return Choice(job.generation_batch, f"TRL generates a whole step at once, for {prompts}")


def _excess_peak_with_logits(option: Option) -> int | None:
    recipe = option.workload.recipe
    if recipe.keep_logits or recipe.loss == "chunked":
        return None
    workload = option.workload._replace(recipe=recipe._replace(keep_logits=True))
    peak = TrainingStep(option.job.model, workload).peak_bytes(option.micro_batch)
    return peak if peak > option.job.machine.budget_bytes else None
