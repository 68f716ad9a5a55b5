"""Finds the fewest of each known card that fit a job, and their time, for `--compare-gpus`."""

from typing import NamedTuple

from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu.cards import CARDS, Card
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.remedies import MOST_GPUS
from hwcfg._plan.choices.search import Option, choose_micro_batch, fewest_gpus, search
from hwcfg._plan.choices.settings import kernel_obstacle, make_job
from hwcfg._plan.hardware.keywords import GivenHardware
from hwcfg._plan.hardware.machine import describe_machine
from hwcfg._plan.request import Request
from hwcfg._plan.timing import Range, time_step
from hwcfg._plan.wording.timing import OBSTACLES

_PARTS_OF_A_NODE = (1, 2, 4)
_GUESSED_TOTAL = "the card has well under its advertised memory, since its real total is not known"


class CardResult(NamedTuple):
    """How a job runs on the fewest of one card. If no number is enough, only two fields are set."""

    gpu: str
    total_bytes: int
    gpu_count: int | None = None
    precision: str | None = None
    zero: int | None = None
    checkpointing: bool | None = None
    peak_bytes: int | None = None  # at the smallest micro batch
    global_batch: int | None = None  # rounded up to divide among the GPUs
    generation_batch_size: int | None = None  # GRPO's, rounded up to one that TRL takes
    node_gpus: int | None = None  # how many of the GPUs are in each node
    step_seconds: float | None = None  # at the micro batch that a plan would choose
    step_seconds_range: Range = (None, None)
    run_seconds_range: Range = (None, None)
    why_not_predicted: str | None = None
    assumptions: tuple[str, ...] = ()  # about this card, beyond those of the whole job


def compare_gpus(request: Request) -> tuple[Job, list[CardResult]]:
    """Returns the job on the largest card, which shows the defaults, and each card's result."""
    kernel = str(request.pins.attn_implementation)
    capable = [card for card in CARDS if not kernel_obstacle(kernel, card.as_gpu())]
    largest = _job_on(capable[-1], request)
    request.batch._replace(group=1).require_exact(largest.workload.seq_len, 1)
    if largest.too_long:
        raise KeywordError(
            "{seq_len} is past the model's {positions} positions, so no GPU can run it",
            positions=request.model.max_positions,
        )
    return largest, [_result_for(card, request) for card in CARDS]


def _job_on(card: Card, request: Request) -> Job:
    machine = describe_machine(GivenHardware(card=card), use_launcher=False)
    return make_job(request, machine._replace(node_gpus=card.node_gpus))[0]


def _fewest_to_rent(job: Job, node_gpus: int) -> Option | None:
    """Clouds rent out 1, 2 or 4 GPUs of a node, and beyond that whole nodes."""
    least = 2 if job.zero else 1
    for count in (count for count in _PARTS_OF_A_NODE if least <= count < node_gpus):
        if fewest := fewest_gpus(job, count, count):
            return fewest
    return fewest_gpus(job, max(least, node_gpus), MOST_GPUS, multiple=node_gpus)


def _result_for(card: Card, request: Request) -> CardResult:
    no_fit = CardResult(card.name, card.total_mib << 20)
    try:
        job = _job_on(card, request)
    except KeywordError:  # This card cannot run what is pinned, such as an attention kernel.
        return no_fit
    fewest = _fewest_to_rent(job, card.node_gpus)
    if not fewest:
        return no_fit
    option, machine = search(fewest.job), fewest.job.machine
    timing = time_step(choose_micro_batch(option)[0], request.tokens)
    return no_fit._replace(
        gpu_count=machine.world_size,
        node_gpus=machine.local_ranks,
        precision=job.workload.precision,
        zero=option.zero,
        checkpointing=option.checkpointing,
        peak_bytes=option.needed_bytes,
        global_batch=option.job.per_rank * machine.world_size,
        generation_batch_size=option.job.generation_batch if option.workload.completions else None,
        step_seconds=timing.step_seconds,
        step_seconds_range=timing.step_seconds_range,
        run_seconds_range=timing.run_seconds_range,
        why_not_predicted=OBSTACLES[timing.obstacle] if timing.obstacle else None,
        assumptions=timing.link_assumptions + ((_GUESSED_TOTAL,) if card.total_is_guessed else ()),
    )
