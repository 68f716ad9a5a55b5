"""Finds the cheapest sharding and checkpointing that fit, and then the largest micro batch."""

from collections.abc import Callable

from hwcfg._base.lazy import lazy_attribute
from hwcfg._base.units import counted
from hwcfg._cost import evaluation, terms
from hwcfg._cost.host_ram import HostRam, host_ram
from hwcfg._cost.step import TrainingStep
from hwcfg._plan.batch import largest_divisor
from hwcfg._plan.choice import Choice
from hwcfg._plan.choices.job import Job

_WHY_THIS_STAGE = {
    0: "a full copy of the model fits on each GPU",
    2: "the lowest stage that fits; it shards the optimizer's state and the gradients",
    3: "the lowest stage that fits; it shards the optimizer's state, gradients and weights",
}
_NOTHING_FITS = "nothing fits, and this needs the least memory"


class Option:
    """A job with one choice of sharding and checkpointing.

    Unless a micro batch is given or pinned, the option has the smallest one.
    """

    def __init__(self, job: Job, zero: int, checkpointing: bool, micro_batch: int = 0) -> None:
        self.job, self.zero, self.checkpointing = job, zero, checkpointing
        forced = job.forced_micro_batch()
        self.micro_batch: int = micro_batch or (forced.value if forced else 1)
        accumulates = self.micro_batch < job.per_rank
        self.workload = job.workload_with(zero, checkpointing, accumulates=accumulates)

    @lazy_attribute
    def step(self) -> TrainingStep:
        return TrainingStep(self.job.model, self.workload)

    @lazy_attribute
    def peak_bytes(self) -> int:
        return self.step.peak_bytes(self.micro_batch)

    def evaluation_bytes(self, batch: int) -> int:
        sequences = batch * self.step.sequences_per_sample
        return terms.peak_bytes(evaluation.phases(self.step, sequences), sequences)

    @lazy_attribute
    def _forced_evaluation_bytes(self) -> int:
        """GRPO's smallest evaluation can have more completions than a micro batch does."""
        least = self.job.smallest_eval_batch
        return self.evaluation_bytes(least) if least > self.micro_batch else 0

    @property
    def needed_bytes(self) -> int:
        return max(self.peak_bytes, self._forced_evaluation_bytes)

    @lazy_attribute
    def is_plainly_too_large(self) -> bool:
        """Whether the model states exceed the budget, alone or with GRPO's generation.

        This is quick to find out, and needs no trace of a training pass.
        """
        budget = self.job.machine.budget_bytes
        # Many options differ only in their passes, and so they have the same lower bound.
        key = "lower bound", self.workload.without_pass_settings()
        least = self.job.model.memoized(key, lambda: self.step.lower_bound_bytes())
        return least > budget or bool(
            self.workload.completions and self.step.extras.least_generation_bytes() > budget
        )

    @property
    def more_gpus_cannot_help(self) -> bool:
        """Whether the option is sharded, and its activations alone exceed the budget."""
        # With grad_accum pinned, more GPUs would also shrink the micro batch.
        if not self.zero or self.is_plainly_too_large or self.job.batch.grad_accum:
            return False
        return self.step.unshardable_bytes(self.micro_batch) > self.job.machine.budget_bytes

    @lazy_attribute
    def training_fits(self) -> bool:
        budget = self.job.machine.budget_bytes
        return not self.is_plainly_too_large and self.step.fits(self.micro_batch, budget)

    @property
    def fits_device(self) -> bool:
        return self.training_fits and self._forced_evaluation_bytes <= self.job.machine.budget_bytes

    @lazy_attribute
    def host_ram(self) -> HostRam:
        """The RAM that loading and saving take. It is zero if training itself runs in RAM."""
        machine = self.job.machine
        if machine.in_ram:
            return HostRam(0, 0)
        return host_ram(self.step, machine.local_ranks, machine.versions)

    @property
    def exceeds_node_ram(self) -> bool:
        limit = self.job.machine.host_budget_bytes
        return bool(limit and self.host_ram.node_bytes > limit)

    @property
    def exceeds_ulimit(self) -> bool:
        limit = self.job.machine.ram.own_bytes
        return bool(limit and self.host_ram.rank_bytes > limit)

    @property
    def fits_host(self) -> bool:
        return not (self.exceeds_node_ram or self.exceeds_ulimit)

    @property
    def fits(self) -> bool:
        return self.fits_host and self.fits_device

    def zero_choice(self) -> Choice:
        reason = _WHY_THIS_STAGE.get(self.zero, "") if self.fits_device else _NOTHING_FITS
        return self.job.forced_zero() or Choice(self.zero, reason)

    def checkpointing_choice(self) -> Choice:
        if not self.fits_device:
            reason = _NOTHING_FITS
        elif self.checkpointing:
            reason = "nothing fits without it; it costs a second forward pass"
        else:
            reason = "the activations fit without it"
        return self.job.forced_checkpointing() or Choice(self.checkpointing, reason)


def search(job: Job, prefer: Callable[[Option], bool] | None = None) -> Option:
    """Returns the first option that fits the device, or else the one that needs the least.

    Among those that fit, one that meets `prefer` comes before all that do not.

    Sharding costs traffic, which mostly overlaps with computing, while checkpointing costs a second
    forward pass. So every stage is tried before checkpointing is. The host's RAM is ignored here,
    because it may differ between nodes, and all of them must make the same choice.
    """
    tried = []
    for checkpointing in job.checkpointing_candidates():
        options = [Option(job, zero, checkpointing) for zero in job.zero_candidates()]
        for option in options:
            # Stage 2 holds everything that stage 3 does, so it cannot fit if stage 3 does not.
            if option.zero == 2 and option is not options[-1] and not options[-1].fits_device:
                continue
            if option.fits_device and (not prefer or prefer(option)):
                return option
            tried.append(option)
    if fitting := next((option for option in tried if option.fits_device), None):
        return fitting
    plausible = [option for option in tried if not option.is_plainly_too_large] or tried[-1:]
    return min(plausible, key=lambda option: option.peak_bytes)


def leanest_option(job: Job) -> Option:
    """Returns the last option that search() would try. If that one fits, the job fits."""
    return Option(job, job.zero_candidates()[-1], job.checkpointing_candidates()[-1])


def choose_micro_batch(option: Option) -> tuple[Option, Choice]:
    """Returns the option at the largest micro batch that fits and divides a rank's share."""
    job, per_rank, whole = option.job, option.job.per_rank, option.job.largest_micro_batch
    if forced := job.forced_micro_batch():
        return option, forced
    if not option.fits_device:
        return option, Choice(1, _NOTHING_FITS)
    most = option.step.largest_micro_batch(job.machine.budget_bytes, most=whole)

    # Without accumulation there are no gradients during the forward pass, so a rank's whole share
    # may fit even if `most` is smaller. It is tried only if that needs no new trace.
    sizes = [largest_divisor(whole, most)]
    sequences = whole * option.step.sequences_per_sample
    if job.model.is_profile_cheap(option.step.states.settings, sequences):
        sizes.insert(0, whole)
    larger = (Option(job, option.zero, option.checkpointing, size) for size in sizes)
    chosen = next((candidate for candidate in larger if candidate.fits_device), option)

    size, noun = chosen.micro_batch, job.sample_noun
    if size == per_rank:
        return chosen, Choice(size, "a rank's whole share of the global batch fits at once")
    if size == whole:
        return chosen, Choice(size, "the largest that divides both a step and a generation")
    reason = f"only {counted(most, noun)} {'fits' if most == 1 else 'fit'} at a time"
    if size < most:
        reason += f", but the micro batch must divide a rank's {whole:,}"
    return chosen, Choice(size, reason)


def fewest_gpus(job: Job, least: int, most: int, *, multiple: int = 1) -> Option | None:
    """Returns the leanest option on the fewest GPUs that fit, from `least` to `most` of them."""

    def on_gpus(multiples: int) -> Option:
        machine = job.machine.with_world_size(multiples * multiple)
        return leanest_option(job._replace(machine=machine))

    low, limit = -(-least // multiple), most // multiple
    if low > limit:
        return None
    # More GPUs can need more memory each: a single GPU has no buffers for sharding, and many GPUs
    # pad a few experts. So the count first goes up by powers of two, which pad the least.
    high = low
    while not (found := on_gpus(high)).fits_device:
        if high == limit or found.more_gpus_cannot_help:
            return None
        low, high = high, min(1 << high.bit_length(), limit)
    while high - low > 1:
        middle = (low + high) // 2
        if (option := on_gpus(middle)).fits_device:
            high, found = middle, option
        else:
            low = middle
    return found
