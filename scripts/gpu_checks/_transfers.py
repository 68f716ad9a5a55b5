"""Test data and timing code for GPU copies, shared by copies.py and sweep.py."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hwcfg.device import ensure_on

GIB = 1 << 30


@functools.cache
def large_array() -> Any:
    return np.random.default_rng(0).integers(0, 256, GIB, np.uint8)


@functools.cache
def weights() -> list[Any]:
    """Returns 1,000 arrays of 4 kB to 64 MB, with log-spaced sizes in random order."""
    draw = np.random.default_rng(0)
    sizes = draw.permutation(np.geomspace(4e3, 64e6, 1000).astype(int))
    return [np.frombuffer(bytearray(draw.bytes(size)), np.uint8) for size in sizes]


def rate(move: Callable[[Any], Any], sources: Sequence[Any], expected: Sequence[Any] = ()) -> float:
    """Returns the GB/s of `move`, and then compares its results with `expected` if given."""
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    moved = [move(source) for source in sources]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    for result, original in zip(moved, expected, strict=False):
        if not np.array_equal(torch.from_dlpack(result).cpu().numpy(), original):
            raise RuntimeError("a copy changed the bytes")
    return float(sum(source.nbytes for source in sources) / seconds / 1e9)


def upload(array: Any) -> Any:
    return ensure_on(array, "cuda")


def download(tensor: Any) -> Any:
    return ensure_on(tensor, "cpu")
