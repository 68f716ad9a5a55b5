"""Finds changes that would each make a job fit, from the cheapest to the most expensive."""

import bisect
import functools
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from hwcfg._base.units import GIB
from hwcfg._cost.headroom import HOST_HEADROOM_PERCENT
from hwcfg._model.kernel_rules import liger_kernels
from hwcfg._model.recipe import Recipe
from hwcfg._plan.choices.evaluation import choose_evaluation, search_with_evaluation
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.search import (
    Option,
    choose_micro_batch,
    fewest_gpus,
    leanest_option,
    search,
)

MOST_GPUS = 1024
ULIMIT_GIB = "ulimit_gib"  # This is the only change that is not a keyword of plan().
_SUGGESTED_LORA_RANK = 16
_SHORTEST_SUGGESTED_LENGTH = 128

Changes = dict[str, Any]


class Remedy(NamedTuple):
    """A change that is enough by itself.

    Attributes:
        kind: What sort of change it is. "spare_gpus" uses the GPUs that this node leaves idle.
        changes: The keywords to give to plan().
        fewest: For "spare_gpus", the fewest of them that would be enough.
        keeps_batch: Whether the global batch can stay exactly as it was given.
    """

    kind: Literal["settings", "spare_gpus", "more_gpus", "larger_gpus", "ram"]
    changes: Changes
    fewest: int = 0
    keeps_batch: bool = True


def find_remedies(closest: Option) -> list[Remedy]:
    """`closest` is what search() returned for a job that does not fit."""
    job = closest.job
    if job.too_long:
        shorter = job.lengths_for(job.model.max_positions or 0)
        option = search(_changed(job, shorter))
        found = [Remedy("settings", {})] if option.fits else find_remedies(option)
        return [remedy._replace(changes=shorter | remedy.changes) for remedy in found]
    if closest.fits_device:  # Only the host's RAM is too small.
        return [*_unsharded(job), *_changed_settings(job), Remedy("ram", _host_ram_needs(closest))]
    spare = [*_spare_gpus(job)]
    return [
        *_without_pins(job),
        *spare,
        *_changed_settings(job),
        *(() if spare else _more_gpus(job)),
        _more_memory(closest, closest.needed_bytes),
    ]


def evaluation_remedies(option: Option, peak_bytes: int) -> list[Remedy]:
    """Finds remedies for a job whose training fits, but whose evaluation has this peak."""
    unpinned = choose_evaluation(option, None)
    smaller = Remedy("settings", {"eval_batch": unpinned.batch.value})
    return [*([smaller] if unpinned.fits else []), _more_memory(option, peak_bytes)]


def with_room_to_evaluate(remedies: list[Remedy], job: Job, eval_batch: int) -> Iterator[Remedy]:
    """Adds a smaller evaluation batch to each remedy under which the pinned one would not fit."""
    smaller_batch_is_enough = any(remedy.changes.keys() == {"eval_batch"} for remedy in remedies)
    for remedy in remedies:
        size = remedy.changes.get("eval_batch", eval_batch)
        option, _ = choose_micro_batch(search_with_evaluation(_remedied(job, remedy.changes), size))
        # With room for the evaluation, the search may shard the model, which takes more host RAM.
        changes = remedy.changes | _host_ram_needs(option)
        if size % option.job.smallest_eval_batch or not choose_evaluation(option, size).fits:
            unpinned = choose_evaluation(option, None)
            if not unpinned.fits or smaller_batch_is_enough:
                continue
            changes["eval_batch"] = unpinned.batch.value
        yield remedy._replace(changes=changes)


def _pick(changes: Changes, names: Collection[str]) -> Changes:
    return {name: value for name, value in changes.items() if name in names}


def _changed(job: Job, changes: Changes) -> Job:
    """Returns the job with the changes to its recipe, length, precision and attention."""
    recipe = job.workload.recipe._replace(**_pick(changes, Recipe._fields))
    settings = _pick(changes, ("seq_len", "precision", "attn_implementation"))
    return job._replace(workload=job.workload._replace(recipe=recipe, **settings))


def _remedied(job: Job, changes: Changes) -> Job:
    """Returns the job with all of a remedy's changes, including those to its pins and devices."""
    machine = job.machine
    if "world_size" in changes:
        machine = machine.with_world_size(changes["world_size"])
    if "gpu_memory_gib" in changes:
        machine = machine._replace(capacity_bytes=changes["gpu_memory_gib"] * GIB)
    elif machine.device != "cuda" and _pick(changes, ("ram_gib", ULIMIT_GIB)):
        shared = changes.get("ram_gib", 0) * GIB or machine.ram.shared_bytes or 0
        own = changes.get(ULIMIT_GIB, 0) * GIB or machine.ram.own_bytes or shared
        machine = machine._replace(capacity_bytes=min(shared // machine.local_ranks, own))
    return _changed(job, changes)._replace(
        machine=machine,
        batch=job.batch._replace(**_pick(changes, ("micro_batch", "grad_accum"))),
        **_pick(changes, ("zero", "checkpointing")),
    )


def _without_pins(job: Job) -> Iterator[Remedy]:
    eager = job.workload.attn_implementation == "eager" and "sdpa" in job.model.attn_implementations
    attention = {"attn_implementation": "sdpa"} if eager else {}
    if not (eager or job.forced_micro_batch() or (job.zero, job.checkpointing) != (None, None)):
        return
    global_batch = job.per_rank * job.machine.world_size
    batch = job.batch._replace(
        global_batch=global_batch, global_batch_tokens=None, micro_batch=None, grad_accum=None
    )
    option = search(_changed(job, attention)._replace(zero=None, checkpointing=None, batch=batch))
    if option.fits:
        chosen = {"zero": option.zero, "checkpointing": option.checkpointing, "micro_batch": 1}
        grad_accum = {"grad_accum": job.per_rank} if job.batch.grad_accum else {}
        yield Remedy("settings", chosen | grad_accum | attention)


def _unsharded(job: Job) -> Iterator[Remedy]:
    """Only a sharded model, and its optimizer's state, have to pass through RAM whole."""
    if (option := search(job._replace(zero=0))).fits:
        yield Remedy("settings", {"zero": 0, "checkpointing": option.checkpointing})


def _ideas(job: Job) -> Iterator[list[Changes]]:
    """Yields one list for each idea: the change alone, and then with the trainer's own saving.

    The ideas that leave the arithmetic alone come first. Then come other kernels, then other
    numerics, and last the ideas that change what the model learns.
    """
    workload, recipe, machine, model = job.workload, job.workload.recipe, job.machine, job.model
    on_gpu = machine.device == "cuda"
    if recipe.keep_logits:
        yield [{"keep_logits": False}]
    if recipe.optimizer == "adamw-foreach":
        yield [{"optimizer": "adamw"}]
    if recipe.attention_mask and model.needs_seq_len and not recipe.traits.pads_batches:
        yield [{"attention_mask": False}]

    savings = _trainer_savings(job)
    yield savings

    def alone_and_with_saving(changes: Changes) -> list[Changes]:
        return [changes, *(changes | saving for saving in savings[-1:])]

    bf16 = {"precision": "bf16-true"} if machine.bf16 and workload.precision != "bf16-true" else {}
    if on_gpu and recipe.optimizer in ("adamw", "adamw-foreach") and not recipe.lora_rank:
        yield alone_and_with_saving({"optimizer": "adamw-8bit"})
    if bf16:
        yield alone_and_with_saving(bf16)
    if recipe.optimizer != "adafactor" and not recipe.lora_rank:
        yield alone_and_with_saving({"optimizer": "adafactor"})
    lora = bf16 if recipe.lora_rank else {"lora_rank": _SUGGESTED_LORA_RANK} | bf16
    if not recipe.lora_rank:
        yield alone_and_with_saving(lora)
    if machine.device != "mps" and not recipe.quantization:
        qlora = alone_and_with_saving(lora | {"quantization": "nf4"})
        yield [*qlora, qlora[-1] | {"quantization": "nf4-double"}]
    elif recipe.quantization == "nf4" and not model.quantization:
        yield [{"quantization": "nf4-double"}]


def _trainer_savings(job: Job) -> list[Changes]:
    """Returns what this trainer can save without changing what is learnt, the most saving last."""
    recipe, model = job.workload.recipe, job.model
    if recipe.trainer == "dpo":
        return [] if recipe.precompute_ref_log_probs else [{"precompute_ref_log_probs": True}]
    if recipe.trainer == "grpo":
        return [{"generation_batch_size": size} for size in job.smaller_generation_batches()]
    if recipe.uses_trl or job.machine.device != "cuda" or model.task != "CAUSAL_LM":
        return []
    losses = liger_kernels(model.model_type).losses
    leanest_loss = "chunked" if "chunked" in losses else "fused"
    if leanest_loss not in losses or recipe.loss == leanest_loss:
        return []
    return [{"loss": leanest_loss} | ({"keep_logits": False} if recipe.keep_logits else {})]


def _changed_settings(job: Job) -> Iterator[Remedy]:
    offered: list[Changes] = []
    for variants in _ideas(job):
        new = [v for v in variants if not any(_includes(v, cheaper) for cheaper in offered)]
        # The first is tried by itself, since the model may not take what the others add to it.
        if remedy := _first_that_fits(job, new[:1]) or _first_that_fits(job, new[1:]):
            yield remedy
            # LoRA includes bf16-true at no further cost, so it is offered even if that fits.
            if remedy.changes.keys() != {"precision"}:
                offered.append(remedy.changes)
    seq_len = (job.workload.seq_len or 0) if job.model.needs_seq_len else 0
    halvings = range(1, (seq_len // _SHORTEST_SUGGESTED_LENGTH).bit_length())
    if remedy := _first_that_fits(job, [job.lengths_for(seq_len >> times) for times in halvings]):
        yield remedy


def _includes(changes: Changes, cheaper: Changes) -> bool:
    """A change that comes with the smallest generation also includes every larger generation."""
    return all(
        name in changes and (changes[name] == value or name == "generation_batch_size")
        for name, value in cheaper.items()
    )


def _first_that_fits(job: Job, variants: list[Changes]) -> Remedy | None:
    """Each variant must need less memory than the one before it."""
    if job.workload.recipe.trainer == "grpo":
        # A generation that is too large is ruled out much sooner than one that fits is confirmed.
        return next(filter(None, (_try_changes(job, changes) for changes in variants)), None)
    tried = functools.cache(lambda index: _try_changes(job, variants[index]))
    first = bisect.bisect_left(range(len(variants)), True, key=lambda index: bool(tried(index)))
    return tried(first) if first < len(variants) else None


def _try_changes(job: Job, changes: Changes) -> Remedy | None:
    changed = _changed(job, changes)
    if job.zero and changed.sharding_obstacle():
        return None
    try:
        option = leanest_option(changed)
        pins = _pins_to_fit_host(option) if option.fits_device else None
    except ValueError:  # The changes contradict another setting, or the model cannot run them.
        return None
    if pins is None:
        return None
    return Remedy("settings", changes | pins, keeps_batch=changed.keeps_global_batch)


def _pins_to_fit_host(leanest: Option) -> Changes | None:
    """For a job that fits the device, returns what to pin so that it fits the host's RAM too.

    Returns None if no pin is enough.
    """
    job = leanest.job
    if job.forced_zero():
        return {} if leanest.fits_host else None
    if leanest.fits_host and Option(job, 0, leanest.checkpointing).fits_host:
        return {}
    if search(job).fits:
        return {}
    return {"zero": 0} if search(job._replace(zero=0)).fits else None


def _host_ram_needs(option: Option) -> Changes:
    """Returns no changes if the option already has the RAM that it needs."""
    needs, (node_bytes, rank_bytes, _) = {}, option.host_ram
    if option.exceeds_node_ram:
        needs["ram_gib"] = -(-node_bytes * 100 // ((100 - HOST_HEADROOM_PERCENT) * GIB))
    if option.exceeds_ulimit:
        needs[ULIMIT_GIB] = -(-rank_bytes // GIB)
    return needs


def _with_gpus(kind: Literal["spare_gpus", "more_gpus"], option: Option, fewest: int = 0) -> Remedy:
    changes = {"world_size": option.job.machine.world_size} | _host_ram_needs(option)
    if not option.job.keeps_generation_batch:
        changes["generation_batch_size"] = option.job.generation_batch
    return Remedy(kind, changes, fewest, option.job.keeps_global_batch)


def _spare_gpus(job: Job) -> Iterator[Remedy]:
    machine = job.machine
    if not machine.spare_cards or not machine.node_gpus:
        return
    if fewest := fewest_gpus(job, machine.world_size + 1, machine.node_gpus):
        whole_node = job._replace(machine=machine.with_world_size(machine.node_gpus))
        yield _with_gpus("spare_gpus", leanest_option(whole_node), fewest.job.machine.world_size)


def _more_gpus(job: Job) -> Iterator[Remedy]:
    machine = job.machine
    if machine.device != "cuda":
        return
    # Within one node any number of GPUs can be had. Beyond that, they come in whole nodes.
    node, least = machine.node_gpus or 1, machine.world_size + 1
    if option := fewest_gpus(job, least, node) or fewest_gpus(job, least, MOST_GPUS, multiple=node):
        yield _with_gpus("more_gpus", option)


def _more_memory(closest: Option, peak_bytes: int) -> Remedy:
    machine = closest.job.machine
    capacity = machine.capacity_for(peak_bytes)
    if machine.device == "cuda":
        changes = {"gpu_memory_gib": -(-capacity // GIB)} | _host_ram_needs(closest)
        return Remedy("larger_gpus", changes)
    needs = {"ram_gib": -(-capacity * machine.local_ranks // GIB)}
    if machine.ram.own_bytes and capacity > machine.ram.own_bytes:
        has_enough_ram = capacity * machine.local_ranks <= (machine.ram.shared_bytes or 0)
        needs = ({} if has_enough_ram else needs) | {ULIMIT_GIB: -(-capacity // GIB)}
    return Remedy("ram", needs)
