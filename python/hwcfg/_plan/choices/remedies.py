"""Changes to a job that does not fit, each of which is enough, from the cheapest to the dearest."""

import bisect
import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from hwcfg._cost.headroom import HOST_HEADROOM_PERCENT
from hwcfg._model.settings import Loss, contradiction
from hwcfg._plan.choices.batch import Batch
from hwcfg._plan.choices.evaluation import choose_evaluation
from hwcfg._plan.choices.search import Job, Option, fewest_gpus, leanest, search
from hwcfg._plan.hardware.node import GIB
from hwcfg._plan.hugging_face import has_liger_loss

MOST_GPUS = 1024
ULIMIT_GIB = "ulimit_gib"  # the one change that is no keyword of plan()
_LORA_RANK = 16
_SHORTEST_LENGTH = 128

Changes = dict[str, Any]


class Remedy(NamedTuple):
    kind: Literal["settings", "spare_gpus", "more_gpus", "larger_gpus", "ram"]
    changes: Changes  # keywords of plan()
    fewest: int = 0  # of the spare GPUs that would do
    keeps_batch: bool = True


def remedies(closest: Option) -> list[Remedy]:
    job = closest.job
    if job.too_long:
        shorter = {"seq_len": job.model.positions}
        option = search(_changed(job, shorter))
        found = [Remedy("settings", {})] if option.fits else remedies(option)
        return [remedy._replace(changes=shorter | remedy.changes) for remedy in found]
    if closest.fits_device:
        return [*_unsharded(job), *_changed_settings(job), Remedy("ram", _ram_for(closest))]
    spare = [*_spare_gpus(job)]
    return [
        *_lifted_pins(job),
        *spare,
        *_changed_settings(job),
        *(() if spare else _more_gpus(job)),
        _more_memory(closest, closest.peak_bytes),
    ]


def evaluation_remedies(option: Option, peak_bytes: int) -> list[Remedy]:
    """For a job whose training fits, and whose evaluation would peak at so much."""
    unpinned = choose_evaluation(option, None)
    smaller = [] if unpinned.excess_bytes else [Remedy("settings", {"eval_batch": unpinned.batch})]
    return [*smaller, _more_memory(option, peak_bytes)]


def _changed(job: Job, changes: Changes) -> Job:
    return job._replace(settings=job.settings._replace(**changes))


def _lifted_pins(job: Job) -> Iterator[Remedy]:
    eager = job.settings.attn_implementation == "eager" and "sdpa" in job.model.attn_implementations
    attention = {"attn_implementation": "sdpa"} if eager else {}
    if not (eager or job.pinned_micro_batch or (job.zero, job.checkpointing) != (None, None)):
        return
    batch = Batch(global_batch=job.per_rank * job.machine.world_size)
    option = search(_changed(job, attention)._replace(zero=None, checkpointing=None, batch=batch))
    if option.fits:
        chosen = {"zero": option.zero, "checkpointing": option.checkpointing, "micro_batch": 1}
        grad_accum = {"grad_accum": job.per_rank} if job.batch.grad_accum else {}
        yield Remedy("settings", chosen | grad_accum | attention)


def _unsharded(job: Job) -> Iterator[Remedy]:
    """A sharded model passes through RAM whole, and so does its optimizer's state."""
    if (option := search(job._replace(zero=0))).fits:
        yield Remedy("settings", {"zero": 0, "checkpointing": option.checkpointing})


def _candidates(job: Job) -> Iterator[list[Changes]]:
    """Each list is one idea and then that idea with more help. They are in order of cost.

    First come those that leave the arithmetic alone, then other kernels, then other numerics, and
    last those that change what is learned.
    """
    settings, machine, model = job.settings, job.machine, job.model
    on_gpu = machine.device == "cuda"
    if settings.keep_logits:
        yield [{"keep_logits": False}]
    if settings.optimizer == "adamw-foreach":
        yield [{"optimizer": "adamw"}]
    if settings.attention_mask and model.needs_seq_len:
        yield [{"attention_mask": False}]

    liger: Changes = {}
    loss: Loss = "chunked" if has_liger_loss(model, "chunked") else "fused"
    if (
        on_gpu
        and model.task == "CAUSAL_LM"
        and has_liger_loss(model, loss)
        and settings.loss != loss
    ):
        liger = {"loss": loss} | ({"keep_logits": False} if settings.keep_logits else {})
        yield [liger]

    def helped(changes: Changes) -> list[Changes]:
        return [changes, changes | liger] if liger else [changes]

    lean = {"precision": "bf16-true"} if machine.bf16 and settings.precision != "bf16-true" else {}
    if on_gpu and settings.optimizer in ("adamw", "adamw-foreach") and not settings.lora_rank:
        yield helped({"optimizer": "adamw-8bit"})
    if lean:
        yield helped(lean)
    if settings.optimizer != "adafactor" and not settings.lora_rank:
        yield helped({"optimizer": "adafactor"})
    lora = lean if settings.lora_rank else {"lora_rank": _LORA_RANK} | lean
    if not settings.lora_rank:
        yield helped(lora)
    if machine.device != "mps" and not settings.quantization:
        packed = helped(lora | {"quantization": "nf4"})
        yield [*packed, packed[-1] | {"quantization": "nf4-double"}]
    elif settings.quantization == "nf4" and not model.quantization:
        yield [{"quantization": "nf4-double"}]


def _changed_settings(job: Job) -> Iterator[Remedy]:
    offered: list[Changes] = []
    for ideas in _candidates(job):
        new = (i for i in ideas if not any(cheaper.items() <= i.items() for cheaper in offered))
        if remedy := next(filter(None, (_tried(job, changes) for changes in new)), None):
            yield remedy
            if remedy.changes.keys() != {"precision"}:  # LoRA changes that too, at no cost
                offered.append(remedy.changes)
    yield from _shorter(job)


def _shorter(job: Job) -> Iterator[Remedy]:
    """The length halved as few times as will do."""
    seq_len = job.settings.seq_len if job.model.needs_seq_len else None
    halvings = range(1, ((seq_len or 0) // _SHORTEST_LENGTH).bit_length())

    @functools.cache
    def halved(times: int) -> Remedy | None:
        return _tried(job, {"seq_len": (seq_len or 0) >> times})

    first = bisect.bisect_left(halvings, True, key=lambda times: bool(halved(times)))
    if first < len(halvings) and (remedy := halved(halvings[first])):
        yield remedy


def _tried(job: Job, changes: Changes) -> Remedy | None:
    changed = _changed(job, changes)
    settings = changed.settings
    if contradiction(settings) or (job.zero and changed.unshardable):
        return None
    try:
        option = leanest(changed)
        pin = _pin_for_ram(option) if option.fits_device else None
    except ValueError:  # this model cannot be run that way
        return None
    if pin is None:
        return None
    kept = changed.batch.keeps(settings.seq_len, job.machine.world_size)
    return Remedy("settings", changes | pin, keeps_batch=kept)


def _pin_for_ram(leanest: Option) -> Changes | None:
    """What else a job that fits the device needs to fit the host; None if nothing will do."""
    job = leanest.job
    if len(job.stages()) == 1:
        return {} if leanest.fits_host else None
    if leanest.fits_host and Option(job, 0, leanest.checkpointing).fits_host:
        return {}
    if search(job).fits:
        return {}
    return {"zero": 0} if search(job._replace(zero=0)).fits else None


def _ram_for(option: Option) -> Changes:
    """Nothing, if the option has the RAM that it needs."""
    machine, (node, rank, _) = option.job.machine, option.host_ram
    needs: Changes = {}
    if node > (machine.host_budget_bytes or node):
        needs["ram_gib"] = -(-node * 100 // ((100 - HOST_HEADROOM_PERCENT) * GIB))
    if rank > (machine.ram.own_bytes or rank):
        needs[ULIMIT_GIB] = -(-rank // GIB)
    return needs


def _with_gpus(kind: Literal["spare_gpus", "more_gpus"], option: Option, fewest: int) -> Remedy:
    job = option.job
    world_size = job.machine.world_size
    kept = job.batch.keeps(job.settings.seq_len, world_size)
    return Remedy(kind, {"world_size": world_size} | _ram_for(option), fewest, kept)


def _spare_gpus(job: Job) -> Iterator[Remedy]:
    machine = job.machine
    if not machine.spare_cards or not machine.node_gpus:
        return
    if fewest := fewest_gpus(job, machine.world_size + 1, machine.node_gpus):
        whole_node = leanest(job._replace(machine=machine.with_world(machine.node_gpus)))
        yield _with_gpus("spare_gpus", whole_node, fewest.job.machine.world_size)


def _more_gpus(job: Job) -> Iterator[Remedy]:
    machine = job.machine
    if machine.device != "cuda":
        return
    # Up to a node's GPUs any number can be had, and beyond that whole nodes.
    node, least = machine.node_gpus or 1, machine.world_size + 1
    option = fewest_gpus(job, least, node) or fewest_gpus(job, least, MOST_GPUS, step=node)
    if option:
        yield _with_gpus("more_gpus", option, option.job.machine.world_size)


def _more_memory(closest: Option, peak_bytes: int) -> Remedy:
    machine = closest.job.machine
    capacity = machine.capacity_for(peak_bytes)
    if machine.device != "cuda":
        needs = {"ram_gib": -(-capacity * machine.local_ranks // GIB)}
        if machine.ram.own_bytes and capacity > machine.ram.own_bytes:
            enough = capacity * machine.local_ranks <= (machine.ram.shared_bytes or 0)
            needs = ({} if enough else needs) | {ULIMIT_GIB: -(-capacity // GIB)}
        return Remedy("ram", needs)
    return Remedy("larger_gpus", {"gpu_memory_gib": -(-capacity // GIB)} | _ram_for(closest))
