"""Predicts how long a step's work takes on a card, from its rates and four fitted constants."""

from typing import NamedTuple

from hwcfg._cost.step_work import StepWork
from hwcfg._cost.training_rates import TrainingRates
from hwcfg._model.work import Work


class Efficiency(NamedTuple):
    """How near real training comes to a card's rates. The same values hold for every card.

    Attributes:
        matmul: The share of the card's best matrix product that a model's products reach.
        attention: The share of its rate for attention that a fused kernel reaches.
        bandwidth: The share of the memory's bandwidth, and of a link's, that is reached.
        launch_seconds: The time that Python and torch take to launch one kernel.
    """

    matmul: float
    attention: float
    bandwidth: float
    launch_seconds: float


# scripts/check_step_times.py fits these to the published runs, and a test keeps them equal.
FITTED = Efficiency(matmul=0.88, attention=0.58, bandwidth=0.58, launch_seconds=37e-6)
# A real step is expected to take between these multiples of the prediction.
RANGE = 0.7, 1.7
_BACKWARD_SHARE = 2 / 3  # of a micro batch's time, during which DDP's all-reduce can hide
# GPUs in one node are joined by at least one lane of PCIe 3, which has this many bytes a second.
_SLOWEST_LINK_IN_A_NODE = 1e9
_NEGLIGIBLE_SHARE = 0.1


def step_seconds(
    work: StepWork, rates: TrainingRates, link_bandwidth: float | None, fit: Efficiency = FITTED
) -> float:
    """Returns the time of one optimizer step.

    `link_bandwidth` is the bytes a second that a rank can send. If it is None, sending is free.
    """
    per_byte_sent = 1 / (fit.bandwidth * link_bandwidth) if link_bandwidth else 0
    # FSDP gathers the next layer while this one computes, so the slower of the two sets the pace.
    micro_batch = max(
        _seconds(work.micro_batch, rates, fit), work.sent_per_micro_batch * per_byte_sent
    )
    all_reduce = max(work.sent_per_step * per_byte_sent - _BACKWARD_SHARE * micro_batch, 0)
    return (
        work.micro_batches * micro_batch
        + all_reduce
        + _seconds(work.update, rates, fit)
        + work.decoding_passes * _seconds(work.decoding, rates, fit)
    )


def links_in_a_node_matter(work: StepWork, rates: TrainingRates) -> bool:
    """Whether the step would be noticeably longer with the slowest links that a node can have."""
    slowest, free = (step_seconds(work, rates, link) for link in (_SLOWEST_LINK_IN_A_NODE, None))
    return slowest > (1 + _NEGLIGIBLE_SHARE) * free


def _seconds(work: Work, rates: TrainingRates, fit: Efficiency) -> float:
    """The CPU launches kernels while the GPU runs earlier ones, so only the slower one counts."""
    matmuls = (
        work.flops_16bit / rates.matmul_16bit
        + work.flops_tf32 / rates.matmul_tf32
        + work.flops_float32 / rates.matmul_float32
    )
    on_gpu = (
        matmuls / fit.matmul
        + work.attention_flops / (fit.attention * rates.attention)
        + work.moved_bytes / (fit.bandwidth * rates.memory_bandwidth)
    )
    return max(on_gpu, work.kernels * fit.launch_seconds)
