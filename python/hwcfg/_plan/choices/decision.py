"""Makes each choice of a plan. The result holds facts only; wording/ puts them into words."""

from typing import Any, NamedTuple

from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._cost.step import MemoryEstimate, Step
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import runs, vendor_named
from hwcfg._model.checks import count, flag, one_of, zero_stage
from hwcfg._model.description import Model
from hwcfg._model.settings import ATTENTION_IMPLEMENTATIONS, PRECISIONS, read_settings
from hwcfg._model.sources import with_model_defaults
from hwcfg._plan.choices.batch import Batch
from hwcfg._plan.choices.evaluation import Evaluation, choose_evaluation
from hwcfg._plan.choices.remedies import Remedy, evaluation_remedies, remedies
from hwcfg._plan.choices.search import Job, Option, largest_micro_batch, search
from hwcfg._plan.hardware.machine import Machine
from hwcfg._plan.hugging_face import has_liger_loss, keeps_from_sharding
from hwcfg._plan.trainer_ranks import wraps_a_lone_rank

DEFAULT_SEQ_LEN = 2048
MOST_LOADER_WORKERS = 4  # tokenized text needs few, and each costs RAM and shared memory
# Trainer cannot scale the loss of float16 weights, without which their gradients underflow.
PLANNED_PRECISIONS = tuple(name for name in PRECISIONS if name != "16-true")
_FLASH_KERNELS = {"flash_attention_2": "flash_attn2", "flash_attention_3": "flash_attn3"}


class Pins(NamedTuple):
    """Choices that the caller made, not yet checked. None leaves one to the plan."""

    seq_len: int | None = None
    precision: str | None = None
    checkpointing: bool | None = None
    zero: int | None = None
    attn_implementation: str | None = None
    num_threads: int | None = None
    dataloader_workers: int | None = None
    eval_batch: int | None = None


class Decision(NamedTuple):
    job: Job
    pins: Pins
    option: Option  # at the chosen micro batch
    memory: MemoryEstimate
    most_micro_batch: int  # that fit, whether or not it divides a rank's share
    evaluation: Evaluation
    num_threads: int
    dataloader_workers: int
    fits: bool
    peak_with_logits: int | None  # if the loop held the output, where that alone would not fit
    remedies: list[Remedy]

    @property
    def grad_accum(self) -> int:
        return self.job.per_rank // self.option.micro_batch


def make_job(
    model: Model, machine: Machine, batch: Batch, pins: Pins, recipe: dict[str, Any]
) -> Job:
    """`recipe` has the keywords of read_settings() that a plan never chooses."""
    recipe = with_model_defaults(model, recipe)
    if model.quantization and recipe["lora_rank"] is None:
        raise KeywordError(
            "the config's quantization_config needs {lora_rank}: packed weights cannot be trained"
        )
    precision = _precision(pins, model, machine, lora=recipe["lora_rank"] is not None)
    zero = None if pins.zero is None else zero_stage(pins.zero)
    checkpointing = pins.checkpointing
    settings = read_settings(
        **recipe,
        seq_len=_seq_len(pins, model),
        precision=precision,
        zero=2 if zero == 1 else zero or 0,
        world_size=machine.world_size,
        attn_implementation=_attention(pins, model, machine, precision),
        device=machine.device,
        flash_sdpa=machine.bf16,
        mask_may_be_dropped=True,
        always_ddp=wraps_a_lone_rank(machine.device),
    )
    if settings.loss != "plain" and not has_liger_loss(model, settings.loss):
        raise KeywordError(
            "{loss}={given!r} contradicts the model: Liger has no such kernel for {kind!r}",
            given=settings.loss,
            kind=model.model_type,
        )
    _require_kernel_runs(settings.attn_implementation, machine)
    if zero and (names := keeps_from_sharding(model, settings)):
        given = " with ".join(f"{field(name)}={getattr(settings, name)!r}" for name in names)
        own = " as the checkpoint has packed it" if names == ("quantization",) else ""
        raise KeywordError(
            f"{field('zero')}={zero} contradicts {given}, which FSDP cannot shard{own}"
        )
    checkpointing = None if checkpointing is None else flag("checkpointing", checkpointing)
    return Job(model, machine, settings, batch, zero, checkpointing)


def decide(job: Job, pins: Pins) -> Decision:
    job.batch.require_kept(job.settings.seq_len, job.machine.world_size)
    threads, workers = _share_cpus(job.machine, pins)
    closest = search(job)
    option, most = largest_micro_batch(closest)
    eval_batch = None if pins.eval_batch is None else count("eval_batch", pins.eval_batch)
    evaluation = choose_evaluation(option, eval_batch)
    if not closest.fits or job.too_long:
        fits, changes = False, remedies(closest)
    elif evaluation.excess_bytes:
        fits, changes = False, evaluation_remedies(option, evaluation.excess_bytes)
    else:
        fits, changes = True, []
    return Decision(
        job=job,
        pins=pins,
        option=option,
        memory=option.step.estimate(option.micro_batch),
        most_micro_batch=most,
        evaluation=evaluation,
        num_threads=threads,
        dataloader_workers=workers,
        fits=fits,
        peak_with_logits=_peak_with_logits(option) if fits else None,
        remedies=changes,
    )


def _seq_len(pins: Pins, model: Model) -> int | None:
    if pins.seq_len is not None or not model.needs_seq_len:
        return pins.seq_len
    return min(filter(None, (DEFAULT_SEQ_LEN, model.positions, model.trained_positions)))


def _precision(pins: Pins, model: Model, machine: Machine, *, lora: bool) -> str:
    if pins.precision is not None:
        return one_of("precision", pins.precision, PLANNED_PRECISIONS)
    # Trainer leaves a module's weights in the type that they were loaded with.
    if model.loaded_dtype == "bfloat16":
        return "bf16-true"
    if machine.device == "cpu":
        return "32-true"
    if not machine.bf16:
        return "32-true" if model.overflows_float16 else "16-mixed"
    return "bf16-true" if lora and model.loaded_dtype != "float32" else "bf16-mixed"


def _attention(pins: Pins, model: Model, machine: Machine, precision: str) -> str:
    if pins.attn_implementation is not None:
        pinned = one_of("attn_implementation", pins.attn_implementation, ATTENTION_IMPLEMENTATIONS)
        if pinned not in model.attn_implementations:
            raise KeywordError(
                "{attn_implementation}={pinned!r} contradicts the model, which has only {known}",
                pinned=pinned,
                known=", ".join(model.attn_implementations),
            )
        return pinned
    has_flash = "flash_attention_2" in model.attn_implementations and precision != "32-true"
    if has_flash and machine.source == "detected" and _run_flash_attention(machine.cards):
        return "flash_attention_2"
    return "sdpa" if "sdpa" in model.attn_implementations else "eager"


def _run_flash_attention(cards: tuple[Gpu, ...]) -> bool:
    designs = {card.arch: card for card in cards}
    return all(runs("flash_attn2", card) for card in designs.values())


def kernel_obstacle(attn_implementation: str, card: Gpu) -> str | None:
    """Why a card cannot run it, by the rule of detect_hardware(). One of unknown make can."""
    kernel = _FLASH_KERNELS.get(attn_implementation)
    return (
        vendor_named(card.vendor).kernel_obstacle(kernel, card) if kernel and card.vendor else None
    )


def _require_kernel_runs(given: str, machine: Machine) -> None:
    pinned = "{attn_implementation}={given!r} contradicts "
    if given in _FLASH_KERNELS and machine.device != "cuda":
        template = pinned + "{device}={name!r}: it needs an NVIDIA or AMD GPU"
        raise KeywordError(template, given=given, name=machine.device)
    for card in machine.cards:
        if cause := kernel_obstacle(given, card):
            which = "{gpu}={name!r}" if machine.source == "named" else "the {name}"
            template = pinned + which + ", which cannot run it: {cause}"
            raise KeywordError(template, given=given, name=card.name or card.arch, cause=cause)


def _share_cpus(machine: Machine, pins: Pins) -> tuple[int, int]:
    """The threads and the loader's workers."""
    threads = None if pins.num_threads is None else count("num_threads", pins.num_threads)
    if pins.dataloader_workers is not None:
        workers = count("dataloader_workers", pins.dataloader_workers, minimum=0)
    elif machine.device == "cpu":
        workers = 0
    else:
        workers = max(min(machine.cpus - (threads or 1), MOST_LOADER_WORKERS), 0)
    return threads or max(machine.cpus - workers, 1), workers


def _peak_with_logits(option: Option) -> int | None:
    job, settings = option.job, option.settings
    if settings.keep_logits or settings.loss == "chunked":
        return None
    peak = Step(job.model, settings._replace(keep_logits=True)).peak_bytes(option.micro_batch)
    return peak if peak > job.machine.budget_bytes else None
