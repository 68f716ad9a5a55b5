"""Torch jobs that use up memory, shared memory, a disk or their file descriptors."""

from collections.abc import Iterator
from typing import Any

import torch

from job_checks.programs import CHECKPOINTS, MIB
from job_checks.programs.training import BATCH, FEATURES, Samples, batch_loader, train

# These jobs end with an error long before this.
_UNTIL_IT_FAILS = 200


def copy_on_write() -> None:
    """Reading a string changes its reference count, so each worker copies the string's page."""
    texts = [f"{number:08} " * 220 for number in range(250_000)]

    def load(index: int) -> Any:
        text = "".join(texts[(index + 62_501 * part) % len(texts)][:64] for part in range(4))
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8) / 255

    torch.set_num_threads(1)
    train(torch.utils.data.DataLoader(Samples(load, len(texts)), BATCH, True, num_workers=4))


def large_batches(batch_mib: int, workers: int) -> None:
    """Each worker keeps two batches ready in /dev/shm.

    When one does not fit, torch 2.13 raises an error. It leaves /dev/shm/torch_PID_* behind with
    the batch's size and no blocks, and /dev/shm may never look full from outside.
    """
    samples = Samples(lambda _index: torch.ones(batch_mib * MIB // BATCH // 4))
    loader = torch.utils.data.DataLoader(samples, BATCH, num_workers=workers)
    train(batch[:, :FEATURES] for batch in loader)


def checkpoints() -> None:
    """Saves a checkpoint of 6 MiB every two seconds, and deletes none."""

    def save(trained: float, model: Any) -> None:
        path = CHECKPOINTS / f"{int(trained / 2)}.pt"
        if not path.exists():
            torch.save(model.state_dict(), path)

    train(batch_loader(), _UNTIL_IT_FAILS, save)


def kept_batches() -> None:
    """Each tensor from a worker holds a file descriptor for as long as it is kept."""
    kept = []

    def keeping() -> Iterator[Any]:
        for batch in batch_loader(workers=2):
            kept.append(batch)
            yield batch

    torch.set_num_threads(1)
    train(keeping(), _UNTIL_IT_FAILS)
