"""The model, data and training loop that the torch programs share."""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from job_checks.programs import STARTED

FEATURES = 256
BATCH = 512
RANK = int(os.environ.get("RANK", "0"))
_DISTRIBUTED = int(os.environ.get("WORLD_SIZE", "1")) > 1
# A longer step was suspended or did other work, and counts for only this much of the duration.
_LONGEST_STEP_SECONDS = 2.0

around_step: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class Samples:
    """A dataset whose samples come from a function of the index."""

    def __init__(self, load: Callable[[int], Any], count: int = 1_000_000) -> None:
        self._load, self._count = load, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return self._load(index)


def random_batch(_index: int = 0) -> Any:
    return torch.randn(BATCH, FEATURES)


def batch_loader(load: Callable[[int], Any] = random_batch, workers: int = 0) -> Any:
    """Returns a DataLoader for which `load` makes a whole batch."""
    return torch.utils.data.DataLoader(Samples(load), batch_size=None, num_workers=workers)


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def _agreed(seconds: float) -> float:
    """Returns rank 0's value, so that every rank stops after the same step."""
    shared = torch.tensor(seconds, dtype=torch.float64)
    if _DISTRIBUTED:
        dist.broadcast(shared, 0)
    return float(shared)


def _new_model() -> Any:
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    model = torch.nn.Sequential(
        linear(FEATURES, 1024), relu(), linear(1024, 1024), relu(), linear(1024, FEATURES)
    )
    return torch.nn.parallel.DistributedDataParallel(model) if _DISTRIBUTED else model


def _steps(loader: Iterable[Any], seconds: float) -> Iterator[tuple[float, Any]]:
    """Trains an autoencoder, and yields the seconds trained and the model after each step.

    Under torchrun with several ranks it uses DistributedDataParallel over gloo.
    """
    if _DISTRIBUTED:
        dist.init_process_group("gloo")
    model = _new_model()
    optimizer = torch.optim.AdamW(model.parameters())
    STARTED.touch()
    trained, count, before = 0.0, 0, time.monotonic()
    for batch in _epochs(loader):
        with around_step(model):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
        now = time.monotonic()
        trained = _agreed(trained + min(now - before, _LONGEST_STEP_SECONDS))
        count, before = count + 1, now
        if trained >= seconds:
            break
        yield trained, model
    print(f"rank {RANK} trained for {count} steps", file=sys.stderr)


def train(
    loader: Iterable[Any],
    seconds: float = 25,
    after_step: Callable[[float, Any], object] | None = None,
) -> None:
    """Trains for `seconds`. `after_step` gets the seconds trained so far and the model."""
    for trained, model in _steps(loader, seconds):
        if after_step:
            after_step(trained, model)
    if _DISTRIBUTED:
        # DistributedDataParallel can deadlock at exit if it outlives its process group.
        model = None
        gc.collect()
        dist.destroy_process_group()
