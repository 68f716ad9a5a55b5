"""Measures copy rates for each combination of the ring's settings. See docs/gpu-tuning.md.

SWEEP_THREADS, SWEEP_CHUNK_KIB and SWEEP_DEPTH list the values to try, separated by spaces.
"""

import itertools
import os
from collections.abc import Iterator
from functools import partial

from bench.harness import Row
from gpu_checks._runner import Checks, require
from gpu_checks._transfers import download, large_array, rate, upload, weights
from hwcfg import _tensor
from hwcfg.device import _settings

DEFAULTS = {"THREADS": "2 4 8 12 16", "CHUNK_KIB": "1024 4096 16384", "DEPTH": "2 4"}


def ring(threads: int, chunk_kib: int, depth: int) -> Iterator[Row]:
    require("torch")
    one = [large_array()]
    on_gpu = [upload(one[0])]
    _tensor.configure(threads, chunk_kib << 10, depth, _settings.for_copies().pool_keep_bytes)
    rate(upload, one, one)  # allocates the new ring, and verifies a copy through it
    jobs = {"up": (upload, one), "down": (download, on_gpu), "weights": (upload, weights())}
    best = (f"{name} {max(rate(*job), rate(*job)):.1f}" for name, job in jobs.items())
    yield Row("GB/s", ", ".join(best), "", "", "", None)


def checks() -> Checks:
    lists = (os.environ.get(f"SWEEP_{name}", text).split() for name, text in DEFAULTS.items())
    grid = itertools.product(*(map(int, values) for values in lists))
    return {"threads={},chunk_kib={},depth={}".format(*at): partial(ring, *at) for at in grid}
