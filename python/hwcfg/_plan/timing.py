"""The work of a planned step, and how long the step and the whole run would take."""

from typing import Literal, NamedTuple

from hwcfg._cost.step_time import RANGE, links_in_a_node_matter, step_seconds
from hwcfg._cost.step_work import StepWork, step_work
from hwcfg._cost.training_rates import training_rates
from hwcfg._gpu.cards import card_of
from hwcfg._plan.choices.search import Option
from hwcfg._plan.hardware.links import Link, slowest_link

Range = tuple[float | None, float | None]
# With the first kind there is no time at all. With the second there is only a best case.
Obstacle = (
    Literal["no gpu", "unknown card", "emulated", "rnn"]
    | Literal["shared", "vendor", "network", "pcie", "other", "grpo"]
)
_UNPREDICTABLE_LINKS: tuple[Obstacle, ...] = ("network", "pcie", "other")


class Timing(NamedTuple):
    """A step's work and time. Whatever cannot be predicted is None.

    Attributes:
        step_flops, peak_flops, step_seconds, step_seconds_range, tokens: As in Plan.
        obstacle: What keeps the time from being predicted.
        steps: The steps that the run's tokens take, if those were given.
        link_assumptions: What the time takes for granted about the links between the GPUs.
    """

    step_flops: int
    obstacle: Obstacle | None
    tokens: int | None
    steps: int | None
    peak_flops: float | None = None
    step_seconds: float | None = None
    step_seconds_range: Range = (None, None)
    link_assumptions: tuple[str, ...] = ()

    @property
    def run_seconds_range(self) -> Range:
        return scaled(self.step_seconds_range, self.steps)


def scaled(span: Range, factor: float | None) -> Range:
    low, high = (end * factor if end and factor else None for end in span)
    return low, high


def time_step(option: Option, tokens: int | None) -> Timing:
    job, machine = option.job, option.job.machine
    work = step_work(option.step, option.micro_batch, job.per_rank // option.micro_batch)
    steps = -(-tokens // job.step_tokens) if tokens and job.step_tokens else None
    unknown = Timing(work.model_flops * machine.world_size, "no gpu", tokens, steps)
    return _on_gpus(option, work, unknown) if machine.device == "cuda" else unknown


def _on_gpus(option: Option, work: StepWork, unknown: Timing) -> Timing:
    machine = option.job.machine
    times, links, peaks = [], [], {}
    for model, gpu in {(gpu.name, gpu.total_bytes): gpu for gpu in machine.cards}.items():
        card = card_of(gpu)
        if not (card and gpu.memory_bandwidth):
            return unknown._replace(obstacle="unknown card")
        rates = training_rates(gpu, option.workload, machine.versions)
        if not rates:
            return unknown._replace(obstacle="emulated")
        link = slowest_link(machine, card)
        if link.kind in ("pcie", "other") and not links_in_a_node_matter(work, rates):
            link = Link("none")
        links.append(link)
        times.append(step_seconds(work, rates, link.bandwidth))
        peaks[model] = rates.peak

    obstacle: Obstacle | None = None
    kinds = {link.kind for link in links}
    if machine.ranks_per_card > 1:
        obstacle = "shared"
    elif machine.cards[0].vendor != "nvidia":
        obstacle = "vendor"
    elif unpredictable := [kind for kind in _UNPREDICTABLE_LINKS if kind in kinds]:
        obstacle = unpredictable[0]
    elif work.decoding_passes:
        obstacle = "grpo"
    seconds, (low, high) = max(times), RANGE  # Every rank waits for the slowest.
    mean_peak = sum(peaks[gpu.name, gpu.total_bytes] for gpu in machine.cards) / len(machine.cards)
    gpus_per_rank = len(machine.cards) / machine.local_ranks if obstacle == "shared" else 1
    unknown = unknown._replace(peak_flops=mean_peak * gpus_per_rank * machine.world_size)
    if option.job.model.has_torch_rnn:
        return unknown._replace(obstacle="rnn")
    return unknown._replace(
        obstacle=obstacle,
        step_seconds=None if obstacle else seconds,
        step_seconds_range=(low * seconds, None if obstacle else high * seconds),
        link_assumptions=tuple(sorted({link.assumption for link in links if link.assumption})),
    )
