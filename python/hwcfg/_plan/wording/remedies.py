"""Describes a remedy: what to change, and what that costs."""

from collections.abc import Iterator

from hwcfg._gpu.cards import CARDS
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.remedies import ULIMIT_GIB, Remedy
from hwcfg._plan.choices.settings import kernel_obstacle
from hwcfg._plan.wording.reason import Spelling

# What each change asks of the user, by its keyword and value. None matches any value.
_COSTS: dict[tuple[str, object], str] = {
    ("keep_logits", False): "the loop must keep only the loss",
    ("optimizer", "adamw"): "makes the same update with one fused kernel",
    ("attention_mask", False): "batches must be neither padded nor packed",
    ("precompute_ref_log_probs", True): "takes one pass over the data, which cannot be streamed",
    ("generation_batch_size", None): "generates in several rounds, which is slower",
    ("loss", "fused"): "needs liger-kernel",
    ("loss", "chunked"): "needs liger-kernel, and an evaluation may have room only for the loss",
    ("optimizer", "adamw-8bit"): "rounds the optimizer's state and needs bitsandbytes",
    ("precision", "bf16-true"): "16-bit weights and state can lose small updates",
    ("optimizer", "adafactor"): "a different optimizer, which needs its own tuning",
    ("lora_rank", None): "trains only adapters and needs peft",
    ("quantization", None): "rounds the frozen weights to 4 bits and needs bitsandbytes",
}


def describe_remedy(remedy: Remedy, job: Job, spell: Spelling) -> str:
    changes = dict(remedy.changes)
    world_size = changes.pop("world_size", job.machine.world_size)
    parts = [*_gpus(remedy, job, world_size, changes.pop("gpu_memory_gib", 0))]
    if ram_gib := changes.pop("ram_gib", None):
        parts.append(f"{ram_gib:,} GiB of RAM{'' if job.machine.in_ram else ' per node'}")
    if limit_gib := changes.pop(ULIMIT_GIB, None):
        parts.append(f"ulimit -v and -d of at least {limit_gib:,} GiB")
    if changes:
        parts.append(spell(changes))
    if not remedy.keeps_batch:
        seq_len = changes.get("seq_len", job.workload.seq_len)
        sequences = job.batch.per_rank(seq_len, world_size) * world_size
        if job.batch.global_batch_tokens:
            tokens = sequences * seq_len * job.batch.sequences_per_sample
            parts.append(spell({"global_batch_tokens": tokens}))
        else:
            parts.append(spell({"global_batch": sequences}))
    if changes.get("lora_rank", job.workload.recipe.lora_rank):
        changes.pop("precision", None)  # It costs nothing, because adapters stay in float32.
    if remedy.kind != "settings":
        changes.pop("generation_batch_size", None)  # It is only rounded up for more GPUs.
    costs = (_COSTS.get(change) or _COSTS.get((change[0], None)) for change in changes.items())
    cost = "; ".join(filter(None, costs))
    return ", with ".join(parts) + (f" ({cost})" if cost else "")


def _gpus(remedy: Remedy, job: Job, count: int, gib: int) -> Iterator[str]:
    if remedy.kind == "spare_gpus":
        enough = f" ({remedy.fewest} would do)" if remedy.fewest < count else ""
        yield f"this node's {count} GPUs{enough}, by torchrun --nproc-per-node {count}"
    elif remedy.kind == "more_gpus":
        node = job.machine.node_gpus or 1
        nodes = f", in {count // node} nodes" if 1 < node < count else ""
        yield f"{count} GPUs like these{nodes}"
    elif remedy.kind == "larger_gpus":
        kernel = job.workload.attn_implementation
        large = (c.as_gpu() for c in CARDS if c.total_mib >= gib << 10 and "bf16" in c.formats)
        card = next((card for card in large if not kernel_obstacle(kernel, card)), None)
        yield f"GPUs of {gib:,} GiB" + (f", such as the {card.name}" if card else "")
