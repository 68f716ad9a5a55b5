"""Warnings about a plan: what could go wrong even if its memory fits."""

from collections.abc import Iterator

from hwcfg._base.units import counted, format_gib
from hwcfg._cost.headroom import FIXED_HEADROOM
from hwcfg._plan.choices.decision import Decision
from hwcfg._plan.choices.search import Option
from hwcfg._plan.hardware.available_gpus import are_interchangeable
from hwcfg._plan.trainer_checks import unsupported_versions


def list_warnings(decision: Decision) -> Iterator[tuple[str, str]]:
    """Yields the subject and the text of each warning."""
    option, job, evaluation = decision.option, decision.option.job, decision.evaluation
    model, machine, workload = job.model, job.machine, job.workload
    if job.too_long:
        text = f"the model has only {model.max_positions} positions and will fail"
        if option.workload.seq_len != workload.seq_len:
            text += f"; the peak is for {option.workload.seq_len} tokens"
        yield "seq_len", text
    elif 0 < (model.trained_positions or 0) < (workload.seq_len or 0):
        yield "seq_len", f"the model was made for at most {model.trained_positions} positions"
    if machine.rank.launcher and machine.rank.world_size not in (None, machine.world_size):
        started = f"{machine.rank.launcher} started {counted(machine.rank.world_size or 0, 'rank')}"
        yield "world_size", f"{started}, so this plan would not keep the global batch in this job"
    if workload.precision == "16-mixed" and model.overflows_float16:
        yield "precision", f"float16 overflows for {model.overflows_float16}; expect a loss of NaN"
    if workload.recipe.lora_dropout and workload.recipe.traits.disables_dropout:
        yield "lora_dropout", f"{workload.recipe.traits.trainer_class} turns dropout off"
    if evaluation.warning:
        yield "evaluation", evaluation.warning
    if cause := unsupported_versions(
        machine.versions, option.zero, eval_loss_only=evaluation.loss_only
    ):
        yield "versions", f"hf_args() will refuse, because {cause}"
    if job.zero and not job.has_several_gpus:
        yield "zero", "Trainer shards only over several GPUs, so it would not shard this job"
    if option.step.states.settings.uses_liger and machine.device != "cuda":
        yield "loss", "hf_args() asks for Liger's kernels, which need a GPU"
    if decision.peak_with_logits:
        yield (
            "keep_logits",
            "a loop that keeps the model's output during backward would peak at "
            f"{format_gib(decision.peak_with_logits)}, over the budget; keep only the loss, as "
            "Trainer does, or plan with keep_logits=True",
        )
    yield from _gpu_warnings(option, evaluation.peak_bytes or 0)


def _gpu_warnings(option: Option, evaluation_peak: int) -> Iterator[tuple[str, str]]:
    machine = option.job.machine
    card = machine.own_card
    if not card or not card.total_bytes or machine.device != "cuda":
        return
    needed = machine.capacity_for(max(option.peak_bytes, evaluation_peak))
    # A plan may need the whole card, and even an idle card has a few MiB in use.
    expected = min(needed, (card.limit_bytes or card.total_bytes) - FIXED_HEADROOM)
    if not machine.in_ram and card.free_bytes is not None and card.free_bytes < expected:
        yield (
            "free memory",
            f"cuda:{card.index} has only {format_gib(card.free_bytes)} of "
            f"{format_gib(card.total_bytes)} free now, and this plan needs {format_gib(needed)}; "
            "free the card first",
        )
    larger = max(machine.spare_cards, key=lambda spare: spare.total_bytes or 0, default=card)
    if (larger.total_bytes or 0) > card.total_bytes and not are_interchangeable(larger, card):
        yield (
            "device",
            f"cuda:{larger.index} has {format_gib(larger.total_bytes or 0)} and is left idle; "
            f"hide cuda:{card.index} to use it",
        )
