"""Makes the choices that do not depend on memory: length, precision, attention and CPU threads."""

import sys
from collections.abc import Iterator

from hwcfg._base import no_fork
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._base.units import counted
from hwcfg._cost.library_versions import require_recent_trl
from hwcfg._cost.workload import Workload
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.software import find_module
from hwcfg._gpu.survey import can_run_kernel, vendor_named
from hwcfg._model.description import Model
from hwcfg._model.kernel_rules import FLASH_ATTENTION_KERNELS, Attention, default_attention
from hwcfg._model.recipe import Recipe, Reference
from hwcfg._plan.choice import AS_GIVEN, Choice, as_given
from hwcfg._plan.choices.job import Job
from hwcfg._plan.hardware.machine import Machine
from hwcfg._plan.request import Pins, Request
from hwcfg._plan.trainer_checks import has_local_rank, wraps_one_rank_in_ddp

DEFAULT_SEQ_LEN = 2048
# Tokenized text needs few workers, and each one costs RAM and shared memory.
_MOST_LOADER_WORKERS = 4
_REFERENCES: dict[Reference | None, Choice] = {
    None: Choice("none", "beta is 0, so the loss has no KL term"),
    "second model": Choice("second model", "TRL loads a frozen copy, and shards it like the first"),
    "adapters off": Choice("same model", "TRL runs it with the adapters turned off"),
    "frozen adapters": Choice(
        "same model", "TRL runs it with the adapter as it was before this training"
    ),
}


def make_job(request: Request, machine: Machine) -> tuple[Job, dict[str, Choice]]:
    """Returns the job, and the choices that went into it."""
    model, recipe, batch, pins, _ = request
    require_recent_trl(recipe.trainer, machine.versions)
    precision = _choose_precision(request, machine)
    choices = {
        "seq_len": _choose_seq_len(pins, model),
        "precision": precision,
        "attn_implementation": choose_attention(
            model, pins.attn_implementation, machine, in_float32=precision.value == "32-true"
        ),
    }
    workload = Workload(
        recipe.for_length(choices["seq_len"].value),
        **{name: choice.value for name, choice in choices.items()},
        device=machine.device,
        ampere_or_later=machine.bf16,
        old_cpu_sdpa=machine.old_cpu_sdpa,
        mask_may_be_dropped=True,
        always_ddp=wraps_one_rank_in_ddp(machine.device),
        may_be_launched=machine.described or has_local_rank(),
        in_ram=machine.in_ram,
        has_triton=not recipe.uses_trl or _has_triton(machine),
    )
    if recipe.trainer == "grpo" and model.experts:
        bandwidths = [card.memory_bandwidth or 0 for card in machine.cards]
        if bandwidths and all(bandwidths):
            workload = workload._replace(memory_bandwidth=max(bandwidths))
    workload.check(model)
    require_kernel_runs(workload.attn_implementation, machine)
    job = Job(model, machine, workload, batch, pins.zero, pins.checkpointing)
    if pins.zero and (obstacle := job.sharding_obstacle()):
        values = recipe._asdict() | workload._asdict()
        given = " with ".join(f"{field(name)}={values[name]!r}" for name in obstacle.keywords)
        template = f"{field('zero')}={pins.zero} contradicts {given}: {{reason}}"
        raise KeywordError(template, reason=obstacle.reason)
    return job, choices | dict(_recipe_choices(recipe, model)) | dict(_trainer_choices(job, recipe))


def _has_triton(machine: Machine) -> bool:
    """Triton comes with torch's GPU builds for Linux, but not with those for Windows."""
    if machine.described or machine.device != "cuda":
        return True
    with no_fork:
        return bool(find_module("triton") or (sys.platform == "linux" and not find_module("torch")))


def _trainer_choices(job: Job, given: Recipe) -> Iterator[tuple[str, Choice]]:
    recipe, traits = job.workload.recipe, given.traits
    reason = (
        f"{traits.trainer_class} from {traits.library}; give hf_args() to {traits.config_class}"
    )
    yield "trainer", Choice(recipe.trainer, reason)
    if recipe.uses_trl:
        yield "loss", Choice(recipe.loss, "TRL's own, which builds one tile of logits at a time")
    if recipe.completion_len and job.workload.seq_len:
        source = AS_GIVEN if given.completion_len else "the default"
        prompt = counted(job.workload.seq_len - recipe.completion_len, "token")
        yield "completion_len", Choice(recipe.completion_len, f"{source}; a prompt has {prompt}")
        yield "num_generations", Choice(recipe.num_generations, "completions for each prompt")
    if recipe.beta:
        yield "beta", as_given(recipe.beta)
    if recipe.trainer in ("dpo", "grpo"):
        yield "reference", _reference(recipe, job.model)


def _reference(recipe: Recipe, model: Model) -> Choice:
    if recipe.precompute_ref_log_probs:
        return Choice("precomputed", "its log-probabilities are computed before training")
    return _REFERENCES[recipe.reference(model_has_adapters=model.has_adapters)]


def _recipe_choices(recipe: Recipe, model: Model) -> Iterator[tuple[str, Choice]]:
    """A plan lists these settings of the recipe unless they have their default values."""
    sources = {
        "optimizer": AS_GIVEN,
        "loss": AS_GIVEN,
        "lora_rank": "from the saved adapter",
        "lora_modules_to_save": "from the saved adapter",
        "quantization": "from the config's quantization_config",
    }
    for name, source in sources.items():
        if (value := getattr(recipe, name)) != Recipe._field_defaults[name]:
            from_model = model.recipe_defaults.get(name) == value
            yield name, Choice(value, source if from_model else AS_GIVEN)


def _choose_seq_len(pins: Pins, model: Model) -> Choice:
    if pins.seq_len or not model.needs_seq_len:
        return as_given(pins.seq_len)
    longest = min(filter(None, (DEFAULT_SEQ_LEN, model.max_positions, model.trained_positions)))
    if longest == DEFAULT_SEQ_LEN:
        return Choice(longest, "the default")
    return Choice(longest, f"the model's maximum, which is below the default of {DEFAULT_SEQ_LEN}")


def _choose_precision(request: Request, machine: Machine) -> Choice:
    model, pinned = request.model, request.pins.precision
    if pinned and pinned.startswith("bf16") and machine.cards and not machine.bf16:
        return Choice(pinned, f"{AS_GIVEN}, though a GPU lacks native bfloat16")
    if pinned:
        return as_given(pinned)
    # Trainer leaves a module's weights in the type that they were loaded with.
    if model.loaded_dtype == "bfloat16":
        reason = "the module's weights are bfloat16; for float32 weights, call its float() first"
        return Choice("bf16-true", reason)
    if machine.device == "cpu":
        return Choice("32-true", "most CPUs only emulate 16-bit arithmetic")
    if not machine.bf16 and (family := model.overflows_float16):
        reason = f"a GPU lacks native bfloat16, and float16 overflows for this family ({family})"
        return Choice("32-true", reason)
    if not machine.bf16:
        return Choice(
            "16-mixed", "a GPU lacks native bfloat16, so this is float16 with loss scaling"
        )
    is_assumed = machine.gpus.source in ("sized", "none")
    reason = f"the hardware {'is assumed to have' if is_assumed else 'has'} native bfloat16"
    if request.recipe.lora_rank and model.loaded_dtype != "float32":
        return Choice("bf16-true", f"{reason}, and only the adapters need to be in float32")
    return Choice("bf16-mixed", reason)


def choose_attention(
    model: Model, pinned: Attention | None, machine: Machine, *, in_float32: bool
) -> Choice:
    supported = model.attn_implementations
    if pinned and pinned not in supported:
        raise KeywordError(
            "{attn_implementation}={pinned!r} contradicts the model, which has only {supported}",
            pinned=pinned,
            supported=", ".join(supported),
        )
    if pinned:
        return as_given(pinned)
    flash = "flash_attention_2"
    if flash in supported and not in_float32 and machine.gpus.source == "detected":
        one_of_each_arch = {card.arch: card for card in machine.cards}.values()
        if all(can_run_kernel(FLASH_ATTENTION_KERNELS[flash], card) for card in one_of_each_arch):
            return Choice(flash, "it is installed, and every GPU in use can run it")
    if default_attention(supported) == "sdpa":
        return Choice("sdpa", "it is built into torch, and needs no other package")
    return Choice("eager", "the model does not support SDPA")


def kernel_obstacle(attn_implementation: str, card: Gpu) -> str | None:
    """Returns why a card cannot run this attention. A card of unknown make is assumed to."""
    kernel = FLASH_ATTENTION_KERNELS.get(attn_implementation)
    if not (kernel and card.vendor):
        return None
    return vendor_named(card.vendor).kernel_obstacle(kernel, card)


def require_kernel_runs(kernel: str, machine: Machine) -> None:
    start = "{attn_implementation}={kernel!r} contradicts "
    if kernel in FLASH_ATTENTION_KERNELS and machine.device != "cuda":
        template = start + "{device}={name!r}: it needs an NVIDIA or AMD GPU"
        raise KeywordError(template, kernel=kernel, name=machine.device)
    for card in machine.cards:
        if cause := kernel_obstacle(kernel, card):
            which = "{gpu}={name!r}" if machine.gpus.source == "named" else "the {name}"
            template = start + which + ", which cannot run it: {cause}"
            raise KeywordError(template, kernel=kernel, name=card.name or card.arch, cause=cause)


def share_cpus(pins: Pins, machine: Machine) -> dict[str, Choice]:
    """Divides a rank's CPUs between torch's threads and the data loader's workers."""
    cpus, reason = machine.cpus
    if pins.dataloader_workers is not None:
        workers = as_given(pins.dataloader_workers)
    elif machine.device == "cpu":
        workers = Choice(0, "the CPUs are busy with the model")
    else:
        spare = max(min(cpus - (pins.num_threads or 1), _MOST_LOADER_WORKERS), 0)
        workers = Choice(spare, f"one for each spare CPU, up to {_MOST_LOADER_WORKERS}")
    if pins.num_threads:
        threads = as_given(pins.num_threads)
    else:
        reason += f"; the data loader takes {workers.value}" if workers.value else ""
        threads = Choice(max(cpus - workers.value, 1), reason)
    return {"num_threads": threads, "dataloader_workers": workers}
