"""Puts a decision into words: a line for each choice, warning and remedy."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hwcfg._base.units import counted
from hwcfg._cost.headroom import FIXED_HEADROOM, HOST_HEADROOM_PERCENT
from hwcfg._gpu.cards import CARDS
from hwcfg._model.description import Model
from hwcfg._plan.choices.batch import DEFAULT_GLOBAL_BATCH
from hwcfg._plan.choices.decision import (
    DEFAULT_SEQ_LEN,
    MOST_LOADER_WORKERS,
    Decision,
    kernel_obstacle,
)
from hwcfg._plan.choices.remedies import ULIMIT_GIB, Remedy
from hwcfg._plan.choices.search import Job
from hwcfg._plan.hardware.machine import Machine
from hwcfg._plan.hardware.node import GIB, alike
from hwcfg._plan.host_ram import ONE_RANK_UPCASTS
from hwcfg._plan.hugging_face import unsupported_versions
from hwcfg._plan.versions import named

_GIVEN = "as given"
_SHARDED = {2: "optimizer state and gradients", 3: "optimizer state, gradients and weights"}
_WITHOUT_GPU = {
    "given": _GIVEN,
    "no-gpu": "no GPU is visible",
    "captured-problem": "the captured machine had a GPU problem; hwcfg report --sysroot shows it",
    "cpu-build": "the installed torch is a CPU build, and cannot drive the GPU",
    "unusable": "this process cannot use the machine's GPU; see hwcfg.gpu_problems()",
    "mps-ranks": "torch.distributed has no backend for mps",
}
_HOST_MOMENTS = {
    "loading": "loading with model_args()",
    "upcasting": f"before {named('accelerate', ONE_RANK_UPCASTS)} every rank makes its own "
    "float32 copy of the model, so loading",
    "saving": "saving a checkpoint",
}
# What a remedy asks of the user, by the keyword and its value; None stands for any value.
_COSTS: dict[tuple[str, object], str] = {
    ("keep_logits", False): "the loop keeps only the loss",
    ("optimizer", "adamw"): "the same update from one fused kernel",
    ("attention_mask", False): "batches must be neither padded nor packed",
    ("loss", None): "needs liger-kernel",
    ("optimizer", "adamw-8bit"): "rounds the optimizer's state and needs bitsandbytes",
    ("precision", "bf16-true"): "16-bit weights and state can lose small updates",
    ("optimizer", "adafactor"): "another optimizer, to be tuned anew",
    ("lora_rank", None): "trains only adapters and needs peft",
    ("quantization", None): "rounds the frozen weights to 4 bits and needs bitsandbytes",
}


class Line(NamedTuple):
    kind: Literal["model", "choice", "fact", "warning", "verdict", "assumption", "remedy"]
    name: str
    value: str  # empty but for a choice and the verdict
    text: str

    def sentence(self) -> str:
        """As Plan.reasons has it."""
        return f"{self.name}{'=' if self.value else ''}{self.value}: {self.text}"


def about_model(model: Model) -> str:
    traced = ", traced" if model.method == "trace" else ""
    return f"{model.parameters:,} parameters, {model.summary}{traced}"


def explain(decision: Decision, assumptions: tuple[str, ...]) -> list[Line]:
    return [
        Line("model", "model", "", about_model(decision.job.model)),
        *(Line("warning", name, "", text) for name, text in _warnings(decision)),
        *(Line("choice", name, str(value), text) for name, value, text in _choices(decision)),
        *(Line("fact", "host RAM", "", text) for text in _host_ram(decision)),
        *(Line("assumption", "assumes", "", text) for text in assumptions),
        Line("verdict", "fits", str(decision.fits), _verdict(decision)),
        *(Line("remedy", "would fit", "", _remedy(r, decision.job)) for r in decision.remedies),
    ]


def _gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"


def _choices(decision: Decision) -> Iterator[tuple[str, object, str]]:
    job, option, settings = decision.job, decision.option, decision.job.settings
    machine = job.machine
    yield "device", machine.device, _device(machine)
    yield "world_size", machine.world_size, _world(machine)
    if settings.seq_len:
        yield "seq_len", settings.seq_len, _seq_len(decision)
    yield "global_batch", job.per_rank * machine.world_size, _global_batch(job)
    yield "precision", settings.precision, _precision(decision)
    for name, default in (("optimizer", "adamw"), ("loss", "plain")):
        if getattr(settings, name) != default:
            yield name, getattr(settings, name), _GIVEN
    if settings.lora_rank:
        saved = (job.model.lora_defaults or {}).get("lora_rank") == settings.lora_rank
        yield "lora_rank", settings.lora_rank, "the saved adapter's" if saved else _GIVEN
    if settings.quantization:
        source = "from the config's quantization_config" if job.model.quantization else _GIVEN
        yield "quantization", settings.quantization, source
    yield "zero", option.zero, _zero(decision)
    yield "checkpointing", option.checkpointing, _checkpointing(decision)
    yield "micro_batch", option.micro_batch, _micro_batch(decision)
    yield "grad_accum", decision.grad_accum, _grad_accum(decision)
    yield "eval_batch", decision.evaluation.batch, _eval_batch(decision)
    yield "attn_implementation", settings.attn_implementation, _attention(decision)
    yield "num_threads", decision.num_threads, _threads(decision)
    yield "dataloader_workers", decision.dataloader_workers, _workers(decision)


def _device(machine: Machine) -> str:
    if not machine.cards:
        return _WITHOUT_GPU[machine.source]
    smallest = min(machine.cards, key=lambda card: card.total_bytes or 0)
    name = smallest.name or smallest.arch or "GPU"
    if machine.source in ("named", "sized"):
        kind = name if machine.source == "named" else "GPUs"
        return f"{kind} of {_gib(smallest.total_bytes or 0)}, {_GIVEN}"
    if not all(alike(card, smallest) for card in machine.cards):
        name += f" is the smallest of the {len(machine.cards)} GPUs in use"
    if machine.source == "captured":
        return f"{name}, in the capture"
    if machine.visible_gpus > len(machine.cards) + len(machine.spare_cards):
        return f"{name}; torch cannot drive every visible GPU, see hwcfg.gpu_problems()"
    return name


def _world(machine: Machine) -> str:
    if machine.world_source == "launcher":
        here = "" if machine.rank.local_world_size else "taken to have "
        rest = ", which the others must match" if machine.world_size > machine.local_ranks else ""
        return (
            f"from {machine.rank.launcher}, {here}{machine.local_ranks} of them on this node{rest}"
        )
    if machine.world_source == "alone" and machine.visible_gpus > 1:
        hide = "to use one hide the rest from Trainer"
        gpus = machine.node_gpus or 1
        start = f"to use all {gpus} GPUs start with torchrun --nproc-per-node {gpus}, and "
        return f"no launcher; {start if gpus > 1 else ''}{hide}"
    return {
        "given": _GIVEN,
        "gpu_count": "one for each GPU given",
        "capture": "one for each GPU in the capture",
        "alone": "no launcher",
    }[machine.world_source]


def _seq_len(decision: Decision) -> str:
    if decision.pins.seq_len is not None:
        return _GIVEN
    if decision.job.settings.seq_len == DEFAULT_SEQ_LEN:
        return "the default"
    return f"the model's longest, which is below the default of {DEFAULT_SEQ_LEN}"


def _global_batch(job: Job) -> str:
    if job.batch.is_given:
        return _GIVEN if job.batch.global_batch else "follows from global_batch_tokens"
    if job.batch.micro_batch and job.batch.grad_accum:
        return "follows from micro_batch and grad_accum"
    if job.per_rank * job.machine.world_size == DEFAULT_GLOBAL_BATCH:
        return "the default"
    return f"the default of {DEFAULT_GLOBAL_BATCH}, rounded up to divide evenly"


def _precision(decision: Decision) -> str:
    machine, settings = decision.job.machine, decision.job.settings
    if decision.pins.precision is not None:
        emulated = settings.precision.startswith("bf16") and machine.cards and not machine.bf16
        return _GIVEN + (", though a GPU lacks native bfloat16" if emulated else "")
    if decision.job.model.loaded_dtype == "bfloat16":
        return "the module's weights are bfloat16; for float32 ones, call its float() first"
    if machine.device == "cpu":
        return "most CPUs only emulate 16-bit arithmetic"
    if not machine.bf16 and (family := decision.job.model.overflows_float16):
        return f"a GPU lacks native bfloat16, and float16 overflows for this family ({family})"
    if not machine.bf16:
        return "a GPU lacks native bfloat16; float16 needs loss scaling"
    assumed = machine.source in ("sized", "given")
    native = "native bfloat16" + (" is assumed of the hardware given" if assumed else "")
    if settings.precision == "bf16-true":
        return f"{native}; frozen weights need no float32 copy, and adapters keep one"
    return native


def _zero(decision: Decision) -> str:
    job, option = decision.job, decision.option
    if job.zero == 1:
        return f"{_GIVEN}; Trainer runs it as stage 2, so the peak is stage 2's"
    if job.zero is not None:
        return _GIVEN
    if job.settings.always_ddp and job.machine.world_size == 1:
        return "one rank; with LOCAL_RANK set on the CPU, Trainer still keeps DDP's gradients"
    if not job.can_shard:
        return "sharding needs several GPUs"
    if job.unshardable == ("quantization",):
        packed = job.model.packed_dtype
        return f"FSDP cannot shard a checkpoint packed as {packed}; start from the unquantized one"
    if names := job.unshardable:
        return f"FSDP cannot run this {' at this '.join(names)}"
    if not option.fits_device:
        return "the stage that needs least memory"
    if not option.zero:
        return "each GPU holds a whole copy of the model"
    return f"the lowest stage that fits; it shards {_SHARDED[option.zero]}"


def _checkpointing(decision: Decision) -> str:
    job, option = decision.job, decision.option
    if job.checkpointing is not None:
        return _GIVEN
    if not job.model.can_checkpoint:
        return "the model has none"
    if not option.fits_device:
        return "the choice that needs least memory"
    if option.checkpointing:
        return "nothing fits without it; it costs a second forward pass"
    return "the activations fit"


def _samples(job: Job, number: int) -> str:
    return counted(number, "sequence" if job.settings.seq_len else "sample")


def _micro_batch(decision: Decision) -> str:
    job, most = decision.job, decision.most_micro_batch
    if job.pinned_micro_batch:
        return _GIVEN if job.batch.micro_batch else "follows from grad_accum"
    if not most:
        return "the least there is"
    if decision.grad_accum == 1:
        return "all of a rank's share of the global batch"
    share = _samples(job, job.per_rank)
    return f"the largest divisor of a rank's {share} up to {most:,}, the most that fit"


def _grad_accum(decision: Decision) -> str:
    job = decision.job
    ranks, seq_len = job.machine.world_size, job.settings.seq_len
    product = f"{decision.option.micro_batch} x {decision.grad_accum} x {counted(ranks, 'rank')}"
    if seq_len:
        return f"{product} x {seq_len} keeps {job.per_rank * ranks * seq_len:,} tokens a step"
    return f"{product} keeps {_samples(job, job.per_rank * ranks)} a step"


def _eval_batch(decision: Decision) -> str:
    evaluation = decision.evaluation
    if decision.pins.eval_batch is not None:
        return _GIVEN
    if evaluation.outputs == "unknown":
        return "the least there is, since the model cannot be traced in evaluation mode"
    if evaluation.outputs == "loss":
        return "the micro batch, for the loss alone"
    if evaluation.outputs == "reduced" or not decision.fits:
        return "the least there is"
    if evaluation.batch == decision.option.micro_batch:
        return "the micro batch, which fits here too"
    return "the most that fit with whole logits, as compute_metrics gets them"


def _attention(decision: Decision) -> str:
    if decision.pins.attn_implementation is not None:
        return _GIVEN
    return {
        "flash_attention_2": "it is installed, and every GPU in use runs it",
        "sdpa": "torch's own, which needs no other package",
        "eager": "the model has no other",
    }[decision.job.settings.attn_implementation]


def _threads(decision: Decision) -> str:
    machine = decision.job.machine
    if decision.pins.num_threads is not None:
        return _GIVEN
    if machine.cpus_assumed:
        share = f"{machine.cpus} CPUs a GPU are assumed without cpu_count"
    else:
        share = counted(machine.cpus, "usable CPU")
        if machine.local_ranks > 1:
            share += f" for each of {machine.local_ranks} local ranks"
    return share + (", less the workers" if decision.dataloader_workers else "")


def _workers(decision: Decision) -> str:
    if decision.pins.dataloader_workers is not None:
        return _GIVEN
    if decision.job.machine.device == "cpu":
        return "the CPUs are busy with the model"
    return f"up to {MOST_LOADER_WORKERS} of the CPUs that training can spare"


def _warnings(decision: Decision) -> Iterator[tuple[str, str]]:
    job, settings = decision.job, decision.job.settings
    model, machine = job.model, job.machine
    if job.too_long:
        traced = "; the peak is for that many" if model.method == "trace" else ""
        yield "seq_len", f"the model has only {model.positions} positions and will fail{traced}"
    elif 0 < (model.trained_positions or 0) < (settings.seq_len or 0):
        yield "seq_len", f"the model was made for at most {model.trained_positions} positions"
    if machine.rank.launcher and machine.rank.world_size not in (None, machine.world_size):
        started = f"{machine.rank.launcher} started {counted(machine.rank.world_size or 0, 'rank')}"
        yield "world_size", f"{started}, so this plan would not keep the global batch in this job"
    if settings.precision == "16-mixed" and model.overflows_float16:
        yield "precision", f"float16 overflows for {model.overflows_float16}; expect a loss of NaN"
    yield from _evaluation_warnings(decision)
    loss_only = decision.evaluation.outputs == "loss"
    if cause := unsupported_versions(decision.option.zero, eval_loss_only=loss_only):
        yield "versions", f"hf_args() will refuse, as {cause}"
    if job.zero and not job.can_shard:
        yield "zero", "Trainer shards only over several GPUs, so hf_args() will not run as planned"
    if settings.loss != "plain" and machine.device != "cuda":
        yield "loss", "hf_args() asks for Liger's kernels, which need a GPU"
    if decision.peak_with_logits:
        yield (
            "keep_logits",
            "a loop that holds the model's output during backward would peak at "
            f"{_gib(decision.peak_with_logits)}, over the budget; keep only the loss, as Trainer "
            "does, or plan with keep_logits=True",
        )
    yield from _card_warnings(decision)


def _evaluation_warnings(decision: Decision) -> Iterator[tuple[str, str]]:
    if decision.evaluation.outputs == "loss":
        yield (
            "evaluation",
            "there is no room for whole logits, so hf_args() sets prediction_loss_only: Trainer "
            "reports the loss, and gives no predictions to compute_metrics or from predict()",
        )
    elif decision.evaluation.outputs == "reduced":
        yield (
            "evaluation",
            "there is no room to gather every rank's whole logits, so compute_metrics and "
            "predict() need preprocess_logits_for_metrics"
            + " or a smaller eval_batch" * (decision.evaluation.batch > 1)
            + "; the loss alone needs nothing",
        )


def _card_warnings(decision: Decision) -> Iterator[tuple[str, str]]:
    machine = decision.job.machine
    card = machine.own_card
    if not card or not card.total_bytes or machine.device != "cuda":
        return
    needed = machine.capacity_for(decision.option.peak_bytes)
    # A plan may fill its card, and an idle card has a few MiB in use.
    expected = min(needed, (card.limit_bytes or card.total_bytes) - FIXED_HEADROOM)
    if not machine.in_ram and card.free_bytes is not None and card.free_bytes < expected:
        yield (
            "free memory",
            f"cuda:{card.index} has only {_gib(card.free_bytes)} of {_gib(card.total_bytes)} free "
            f"now, and this plan needs {_gib(needed)}; free the card first",
        )
    larger = max(machine.spare_cards, key=lambda spare: spare.total_bytes or 0, default=card)
    if (larger.total_bytes or 0) > card.total_bytes and not alike(larger, card):
        yield (
            "device",
            f"cuda:{larger.index} has {_gib(larger.total_bytes or 0)} and is left idle; "
            f"hide cuda:{card.index} to use it",
        )


def _host_ram(decision: Decision) -> Iterator[str]:
    machine, (node, rank, moment) = decision.job.machine, decision.option.host_ram
    if not node:
        return
    need = f"{_HOST_MOMENTS[moment]} takes {_gib(node)} a node"
    if machine.ram.own_bytes and rank > machine.ram.own_bytes:
        limit = _gib(machine.ram.own_bytes)
        yield f"{need} and {_gib(rank)} in one process, which ulimit holds to {limit}"
    elif machine.ram.shared_bytes:
        has = _gib(machine.ram.shared_bytes)
        yield f"{need}, which has {has}, less {HOST_HEADROOM_PERCENT}% for the system"
    else:
        yield f"{need}; give ram_gib to have that checked"


def _verdict(decision: Decision) -> str:
    machine, option = decision.job.machine, decision.option
    if machine.in_ram:
        kind = "of RAM a rank" if machine.local_ranks > 1 else "of RAM"
        uses = "the system", "Python and torch"
    else:
        kind, uses = "a GPU", ("fragmentation", "the CUDA context")
    if any(card.limit_bytes == machine.capacity_bytes for card in machine.cards):
        kind = "that MPS allows a process"
    task = "save" if option.host_ram.moment == "saving" else "load"
    excess = decision.evaluation.excess_bytes
    obstacles = {
        "seq_len is past the model's positions; ": decision.job.too_long,
        f"the host has too little RAM to {task} the model; ": not option.fits_host,
        f"an evaluation would peak at {_gib(excess or 0)}; ": excess,
    }
    return "".join(text for text, holds in obstacles.items() if holds) + (
        f"the peak is {_gib(option.peak_bytes)} and the budget {machine.budget_bytes / GIB:,.1f}: "
        f"{_gib(machine.capacity_bytes)} {kind}, less headroom of {machine.headroom_percent}% "
        f"for {uses[0]} and {FIXED_HEADROOM // GIB} GiB for {uses[1]}"
    )


def _remedy(remedy: Remedy, job: Job) -> str:
    changes = dict(remedy.changes)
    world_size = changes.pop("world_size", job.machine.world_size)
    parts = [*_hardware(remedy, job, world_size)]
    changes.pop("gpu_memory_gib", None)
    if ram_gib := changes.pop("ram_gib", None):
        parts.append(f"{ram_gib:,} GiB of RAM{'' if job.machine.in_ram else ' a node'}")
    if limit_gib := changes.pop(ULIMIT_GIB, None):
        parts.append(f"ulimit -v and -d of at least {limit_gib:,} GiB")
    if changes:
        parts.append(", ".join(f"{name}={value!r}" for name, value in changes.items()))
    if not remedy.keeps_batch:
        seq_len = changes.get("seq_len", job.settings.seq_len)
        sequences = job.batch.per_rank(seq_len, world_size) * world_size
        tokens = job.batch.global_batch_tokens
        parts.append(
            f"global_batch_tokens={sequences * seq_len}" if tokens else f"global_batch={sequences}"
        )
    if changes.get("lora_rank", job.settings.lora_rank):
        changes.pop("precision", None)  # adapters stay in float32
    costs = (_COSTS.get(change) or _COSTS.get((change[0], None)) for change in changes.items())
    cost = "; ".join(filter(None, costs))
    return ", with ".join(parts) + (f" ({cost})" if cost else "")


def _hardware(remedy: Remedy, job: Job, gpus: int) -> Iterator[str]:
    machine, kernel = job.machine, job.settings.attn_implementation
    if remedy.kind == "spare_gpus":
        enough = f" ({remedy.fewest} would do)" if remedy.fewest < gpus else ""
        yield f"this node's {gpus} GPUs{enough}, by torchrun --nproc-per-node {gpus}"
    elif remedy.kind == "more_gpus":
        node = machine.node_gpus or 1
        nodes = f", in {gpus // node} nodes" if 1 < node < gpus else ""
        yield f"{gpus} GPUs like these{nodes}"
    elif remedy.kind == "larger_gpus":
        gib = remedy.changes["gpu_memory_gib"]
        large = (c.as_gpu() for c in CARDS if c.total_mib >= gib << 10 and "bf16" in c.formats)
        card = next((c for c in large if not kernel_obstacle(kernel, c)), None)
        yield f"GPUs of {gib:,} GiB" + (f", such as the {card.name}" if card else "")
