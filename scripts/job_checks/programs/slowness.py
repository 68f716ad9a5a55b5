"""Torch jobs that run slowly or stop making progress."""

import mmap
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from job_checks.programs import MIB
from job_checks.programs.plain import compute, write_file
from job_checks.programs.training import RANK, batch_loader, random_batch, train


def too_many_threads() -> None:
    torch.set_num_threads(8 * len(os.sched_getaffinity(0)))
    train(batch_loader())


def _train_with_slow_workers(prepare: Callable[[int], object]) -> None:
    def load(index: int) -> Any:
        prepare(index)
        return random_batch()

    torch.set_num_threads(1)
    train(batch_loader(load, workers=2))


def busy_workers() -> None:
    _train_with_slow_workers(lambda _index: compute(1.0))


def sleeping_workers() -> None:
    """The workers wait as they would for 40 requests to a network store."""

    def fetch(_index: int) -> None:
        for _ in range(40):
            time.sleep(0.05)

    _train_with_slow_workers(fetch)


def reading_workers() -> None:
    """The workers bypass the page cache, as if the dataset were much larger than memory."""
    shard, blocks = Path("shard"), 32
    write_file(shard, blocks * 8)
    descriptor = os.open(shard, os.O_RDONLY | os.O_DIRECT)
    block = mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE)  # O_DIRECT needs an aligned buffer

    def read(index: int) -> None:
        # Reading for a fixed time makes the job equally slow on any disk.
        end = time.monotonic() + 2
        while time.monotonic() < end:
            index += 7
            os.preadv(descriptor, [block], index % blocks * len(block))

    _train_with_slow_workers(read)


def straggler() -> None:
    def after_step(_trained: float, _model: Any) -> None:
        if RANK == 1:
            compute(0.6)

    train(batch_loader(), after_step=after_step)


def stalled() -> None:
    """Rank 1 waits for an event that never comes, so the others wait in their all-reduce."""

    def after_step(trained: float, _model: Any) -> None:
        if RANK == 1 and trained > 5:
            threading.Event().wait()

    train(batch_loader(), after_step=after_step)
