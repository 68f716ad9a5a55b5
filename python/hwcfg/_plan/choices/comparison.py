"""The fewest of each known card that fit a job."""

from collections.abc import Iterator
from typing import Any

from hwcfg._base import Record
from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu.cards import CARDS, Card
from hwcfg._model.description import Model
from hwcfg._plan.choices.batch import Batch
from hwcfg._plan.choices.decision import Pins, kernel_obstacle, make_job
from hwcfg._plan.choices.remedies import MOST_GPUS
from hwcfg._plan.choices.search import Job, fewest_gpus, search
from hwcfg._plan.hardware.machine import describe_machine
from hwcfg._plan.hardware.node import Hardware


class CardCount(Record):
    """How a job runs on the fewest of one card. Only the first two are set where none is enough."""

    gpu: str
    total_bytes: int
    gpu_count: int | None = None
    precision: str | None = None
    zero: int | None = None
    checkpointing: bool | None = None
    peak_bytes: int | None = None  # at the least micro batch
    global_batch: int | None = None  # rounded up to divide among them


def compare_cards(
    model: Model, batch: Batch, pins: Pins, recipe: dict[str, Any]
) -> tuple[Job, list[CardCount]]:
    """The job on the largest card, which shows the defaults taken, and a row for each card."""

    def job_on(card: Card) -> Job:
        machine = describe_machine(Hardware(card=card), heed_launcher=False)
        return make_job(model, machine, batch, pins, recipe)

    def rows() -> Iterator[CardCount]:
        for card in CARDS:
            none = CardCount(gpu=card.name, total_bytes=card.total_mib << 20)
            try:
                job = job_on(card)
            except KeywordError:  # this card cannot run a pinned kernel
                yield none
                continue
            fewest = fewest_gpus(job, 2 if job.zero else 1, MOST_GPUS)
            if not fewest:
                yield none
                continue
            option, gpus = search(fewest.job), fewest.job.machine.world_size
            yield none._replace(
                gpu_count=gpus,
                precision=job.settings.precision,
                zero=option.zero,
                checkpointing=option.checkpointing,
                peak_bytes=option.peak_bytes,
                global_batch=option.job.per_rank * gpus,
            )

    kernel = str(pins.attn_implementation)
    largest = job_on([card for card in CARDS if not kernel_obstacle(kernel, card.as_gpu())][-1])
    batch.require_kept(largest.settings.seq_len, 1)
    if largest.too_long:
        raise KeywordError(
            "{seq_len} is past the model's {positions} positions, so no GPU can run it",
            positions=model.positions,
        )
    return largest, [*rows()]
