"""Finds the least costly sharding and checkpointing that fit, and then the largest micro batch."""

from typing import NamedTuple

from hwcfg._base.lazy import lazy_attribute
from hwcfg._cost.headroom import FIXED_HEADROOM
from hwcfg._cost.step import Step
from hwcfg._model.description import Model
from hwcfg._model.settings import Settings
from hwcfg._plan.choices.batch import Batch, largest_divisor
from hwcfg._plan.hardware.machine import Machine
from hwcfg._plan.host_ram import HostRam, host_ram
from hwcfg._plan.hugging_face import keeps_from_sharding

# Trainer runs stage 1 as stage 2, so it is never chosen.
_STAGES = (0, 2, 3)


class Job(NamedTuple):
    """What is settled before the search. `zero` and `checkpointing` are None unless pinned."""

    model: Model
    machine: Machine
    settings: Settings  # but for the stage, checkpointing, the world and accumulation
    batch: Batch
    zero: int | None
    checkpointing: bool | None

    @property
    def per_rank(self) -> int:
        return self.batch.per_rank(self.settings.seq_len, self.machine.world_size)

    @property
    def pinned_micro_batch(self) -> int | None:
        grad_accum = self.batch.grad_accum
        return self.batch.micro_batch or (self.per_rank // grad_accum if grad_accum else None)

    @property
    def too_long(self) -> bool:
        """Whether sequences run past the end of the model's table of positions."""
        return 0 < (self.model.positions or 0) < (self.settings.seq_len or 0)

    @property
    def can_shard(self) -> bool:
        return self.machine.world_size > 1 and self.machine.device == "cuda"

    @property
    def unshardable(self) -> tuple[str, ...]:
        """The keywords whose values FSDP cannot run."""
        return keeps_from_sharding(self.model, self.settings)

    def settings_at(self, zero: int, checkpointing: bool, *, accumulates: bool = True) -> Settings:
        # A trace would fail past the model's positions, as training would.
        shortened = self.too_long and self.model.method == "trace"
        return self.settings._replace(
            seq_len=self.model.positions if shortened else self.settings.seq_len,
            zero=2 if zero == 1 else zero,
            checkpointing=checkpointing,
            world_size=self.machine.world_size,
            grad_accum=None if accumulates else 1,
        )

    def stages(self) -> tuple[int, ...]:
        if self.zero is not None:
            return (self.zero,)
        return _STAGES if self.can_shard and not self.unshardable else (0,)

    def checkpointing_choices(self) -> tuple[bool, ...]:
        if self.checkpointing is not None:
            return (self.checkpointing,)
        return (False, True) if self.model.can_checkpoint else (False,)


class Option:
    """A job with one choice of sharding and checkpointing, at the least micro batch it may have."""

    def __init__(self, job: Job, zero: int, checkpointing: bool) -> None:
        self.job, self.zero, self.checkpointing = job, zero, checkpointing
        self.micro_batch = job.pinned_micro_batch or 1
        accumulates = self.micro_batch < job.per_rank
        self.settings = job.settings_at(zero, checkpointing, accumulates=accumulates)
        self.step = Step(job.model, self.settings)

    @lazy_attribute
    def peak_bytes(self) -> int:
        return self.step.peak_bytes(self.micro_batch)

    @property
    def is_hopeless(self) -> bool:
        """Whether the states alone are too large, which is known without tracing the model."""
        return self.step.least_bytes > self.job.machine.budget_bytes

    @property
    def is_beyond_sharding(self) -> bool:
        """Whether a sharded step's activations alone are too large, so that no more GPUs help."""
        if not self.zero or self.is_hopeless or self.job.batch.grad_accum:
            return False
        return self.step.batch_bytes(self.micro_batch) > self.job.machine.budget_bytes

    @property
    def fits_device(self) -> bool:
        return not self.is_hopeless and self.peak_bytes <= self.job.machine.budget_bytes

    @lazy_attribute
    def host_ram(self) -> HostRam:
        """The RAM that loading and saving take, with the processes' own."""
        machine = self.job.machine
        if machine.in_ram:
            return HostRam(0, 0)
        node, rank, moment = host_ram(self.job.model, self.step, self.settings, machine.local_ranks)
        return HostRam(node + machine.local_ranks * FIXED_HEADROOM, rank + FIXED_HEADROOM, moment)

    @property
    def fits_host(self) -> bool:
        machine, (node, rank, _) = self.job.machine, self.host_ram
        shared, own = machine.host_budget_bytes, machine.ram.own_bytes
        return node <= (shared or node) and rank <= (own or rank)

    @property
    def fits(self) -> bool:
        return self.fits_host and self.fits_device


def search(job: Job) -> Option:
    """The first option that fits the device, or else the one that needs least.

    Sharding costs traffic, which mostly overlaps with computing; checkpointing costs a second
    forward pass. So every stage is tried before checkpointing. The host's RAM has no say, since
    nodes differ in it and all must make the same choice.
    """
    tried = []
    for checkpointing in job.checkpointing_choices():
        options = [Option(job, zero, checkpointing) for zero in job.stages()]
        for option in options:
            # Stage 2 holds all that stage 3 does.
            if option.zero == 2 and option is not options[-1] and not options[-1].fits_device:
                continue
            if option.fits_device:
                return option
            tried.append(option)
    hopeful = [option for option in tried if not option.is_hopeless] or tried[-1:]
    return min(hopeful, key=lambda option: option.peak_bytes)


def leanest(job: Job) -> Option:
    """The last option of the search, which is enough to tell that a job fits."""
    return Option(job, job.stages()[-1], job.checkpointing_choices()[-1])


def largest_micro_batch(option: Option) -> tuple[Option, int]:
    """The option at the largest micro batch that fits and keeps the global batch.

    Beside it is the most that fit, divisor or not; 0 where that was not looked for.
    """
    job = option.job
    if job.pinned_micro_batch or not option.fits_device:
        return option, 0
    most = option.step.largest_micro_batch(job.machine.budget_bytes, most=job.per_rank)

    def at(micro_batch: int) -> Option:
        pinned = job._replace(batch=job.batch._replace(micro_batch=micro_batch))
        return Option(pinned, option.zero, option.checkpointing)

    # With no accumulation, no gradients are there during the forward pass, so more may fit.
    # That is not worth a trace.
    sizes = [job.per_rank] if job.model.method == "formula" else []
    sizes.append(largest_divisor(job.per_rank, max(most, 1)))
    return next((larger for larger in map(at, sizes) if larger.fits_device), option), most


def fewest_gpus(job: Job, least: int, most: int, *, step: int = 1) -> Option | None:
    """With the fewest GPUs that hold the job, of the multiples of `step` from `least` to `most`."""

    def with_steps(steps: int) -> Option:
        return leanest(job._replace(machine=job.machine.with_world(steps * step)))

    low, limit = -(-least // step), most // step
    if low > limit:
        return None
    # More GPUs can need more: one holds nothing for sharding, and many pad a few experts. So the
    # count goes up by powers of two, which pad least, and is then narrowed down.
    high = low
    while not (found := with_steps(high)).fits_device:
        if high == limit or found.is_beyond_sharding:
            return None
        low, high = high, min(1 << high.bit_length(), limit)
    while high - low > 1:
        middle = (low + high) // 2
        if (option := with_steps(middle)).fits_device:
            high, found = middle, option
        else:
            low = middle
    return found
