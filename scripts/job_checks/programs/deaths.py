"""Torch jobs in which one process dies after a few seconds of training."""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import torch

from job_checks.programs import STARTED
from job_checks.programs.training import RANK, batch_loader, random_batch, train

_SECONDS_BEFORE_DEATH = 4


def _kill_this_process() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _train_until_rank_1_does(fault: Callable[[], object]) -> None:
    def after_step(trained: float, _model: Any) -> None:
        if RANK == 1 and trained > _SECONDS_BEFORE_DEATH:
            fault()

    train(batch_loader(), after_step=after_step)


def killed_rank() -> None:
    _train_until_rank_1_does(_kill_this_process)


def segfault() -> None:
    _train_until_rank_1_does(lambda: ctypes.string_at(0))


def exception() -> None:
    _train_until_rank_1_does(lambda: torch.ones(2, 3) @ torch.ones(2, 3))


def killed_worker() -> None:
    def load(_index: int) -> Any:
        is_due = time.time() - STARTED.stat().st_mtime > _SECONDS_BEFORE_DEATH
        if is_due and torch.utils.data.get_worker_info().id == 1:
            _kill_this_process()
        return random_batch()

    train(batch_loader(load, workers=2))
