"""Finds the least costly sharding and checkpointing that fit, and what would if none does."""

from collections.abc import Iterator

from hwcfg._base import Record
from hwcfg._training.planning.estimate import Step
from hwcfg._training.planning.machine import GIB, Machine
from hwcfg._training.planning.shape import Shape

_SUGGESTED_LORA_RANK = 16
_SHORTEST_SUGGESTED_LENGTH = 128
_MOST_SUGGESTED_GPUS = 1024


class Job(Record):
    """What is settled before the search. `zero` and `checkpointing` are None unless pinned."""

    shape: Shape
    machine: Machine
    world_size: int
    seq_len: int
    precision: str
    lora_rank: int | None
    attention_mask: bool
    eager: bool
    least_micro_batch: int  # 1, or what a pin makes it
    zero: int | None
    checkpointing: bool | None

    def but(self, **changes: object) -> "Job":
        return Job(**self._asdict() | changes)


class Option:
    """A job with one choice of sharding and checkpointing."""

    def __init__(self, job: Job, zero: int, checkpointing: bool) -> None:
        self.zero, self.checkpointing = zero, checkpointing
        self.step = Step(
            job.shape,
            seq_len=job.seq_len,
            precision=job.precision,
            checkpointing=checkpointing,
            zero=zero,
            world_size=job.world_size,
            lora_rank=job.lora_rank,
            attention_mask=job.attention_mask,
            attention=_attention_kernel(job),
            fused_dropout=job.machine.device == "cuda",
        )
        # FSDP, which hf_args() runs these stages with, keeps its shard beside the whole weights.
        self.reserved_bytes = self.step.states["weights"] // job.world_size if zero in (1, 2) else 0
        self.budget_bytes = max(job.machine.budget_bytes - self.reserved_bytes, 0)
        self.least_bytes = self.step.peak_bytes(job.least_micro_batch) + self.reserved_bytes
        self.fits = self.least_bytes <= job.machine.budget_bytes


def _attention_kernel(job: Job) -> str:
    device = job.machine.device
    if job.eager:
        return "eager"
    if device == "cuda":
        return "fused" if job.machine.bf16 and job.precision != "32-true" else "ungrouped"
    # The CPU's fused kernel takes no dropout, and mps has none for backward.
    return "math" if device == "mps" or job.shape.attention_dropout else "fused"


def can_shard(job: Job) -> bool:
    return job.world_size > 1 and job.machine.device == "cuda"


def _stages(job: Job) -> tuple[int, ...]:
    if job.zero is not None:
        return (job.zero,)
    return (0, 1, 2, 3) if can_shard(job) else (0,)


def search(job: Job) -> Option:
    """The first option that fits, or else the one that needs least.

    Sharding costs traffic, which mostly overlaps with computing; checkpointing costs a second
    forward pass. So every stage is tried before checkpointing.
    """
    tried = []
    for checkpointing in (False, True) if job.checkpointing is None else (job.checkpointing,):
        for zero in _stages(job):
            option = Option(job, zero, checkpointing)
            if option.fits:
                return option
            tried.append(option)
    return min(tried, key=lambda option: option.least_bytes)


def _could_fit(job: Job) -> bool:
    """Tries the leanest option alone, as each remedy may be tried a dozen times."""
    return Option(job, _stages(job)[-1], job.checkpointing is not False).fits


def remedies(job: Job, leanest: Option, sequences: int) -> Iterator[str]:
    """Changes each of which is enough to fit. `sequences` is the global batch's."""
    machine = job.machine
    unpinned = job.but(zero=None, checkpointing=None, least_micro_batch=1, eager=False)
    if unpinned != job and (option := search(unpinned)).fits:
        eager = ", attn_implementation='sdpa'" if job.eager else ""
        yield f"zero={option.zero}, checkpointing={option.checkpointing}, micro_batch=1{eager}"

    capacity = machine.capacity_for(leanest.least_bytes)
    if machine.in_ram:
        yield f"{-(-capacity * machine.local_ranks // GIB):,} GiB of RAM"
    else:
        yield f"GPUs of {-(-capacity // GIB):,} GiB"

    world_size = 2 * job.world_size
    while machine.device == "cuda" and job.zero != 0 and world_size <= _MOST_SUGGESTED_GPUS:
        if _could_fit(job.but(world_size=world_size)):
            batch = f", with a global batch that is a multiple of {world_size * job.seq_len} tokens"
            yield f"{world_size} GPUs like these{batch if sequences % world_size else ''}"
            break
        world_size *= 2

    lean_precision = "bf16-true" if machine.bf16 else job.precision
    if lean_precision != job.precision and _could_fit(job.but(precision=lean_precision)):
        yield "precision='bf16-true', whose 16-bit optimizer state can lose small updates"
    with_lora = job.but(lora_rank=_SUGGESTED_LORA_RANK, precision=lean_precision)
    if not job.lora_rank and _could_fit(with_lora):
        yield f"lora_rank={_SUGGESTED_LORA_RANK}, with precision={lean_precision!r}"
    if job.attention_mask and _could_fit(job.but(attention_mask=False)):
        yield "attention_mask=False, if batches are neither padded nor packed"

    seq_len = job.seq_len // 2
    if seq_len >= _SHORTEST_SUGGESTED_LENGTH and _could_fit(
        job.but(seq_len=_SHORTEST_SUGGESTED_LENGTH)
    ):
        while not _could_fit(job.but(seq_len=seq_len)):
            seq_len = max(seq_len // 2, _SHORTEST_SUGGESTED_LENGTH)
        yield f"seq_len={seq_len}"
