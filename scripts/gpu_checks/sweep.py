"""Copy rates for each ring in SWEEP_THREADS, SWEEP_CHUNK_KIB and SWEEP_DEPTH."""

import itertools
import os
from collections.abc import Iterator

from bench.harness import Row
from gpu_checks._transfers import download, large_array, rate, upload, weights
from hwcfg import _tensor
from hwcfg.device import _settings

DEFAULTS = {"THREADS": "2 4 8 12 16", "CHUNK_KIB": "1024 4096 16384", "DEPTH": "2 4"}


def rows() -> Iterator[Row]:
    one, many = [large_array()], weights()
    on_gpu, usual = [upload(one[0])], _settings.for_copies()
    lists = (os.environ.get(f"SWEEP_{name}", text).split() for name, text in DEFAULTS.items())
    for threads, chunk_kib, depth in itertools.product(*(map(int, values) for values in lists)):
        _tensor.configure(threads, chunk_kib << 10, depth, usual.pool_keep_bytes)
        rate(upload, one, one)  # pins the new ring, and proves it
        jobs = {"up": (upload, one), "down": (download, on_gpu), "weights": (upload, many)}
        best = (f"{name} {max(rate(*job), rate(*job)):.1f}" for name, job in jobs.items())
        settings = f"{threads} threads, chunks of {chunk_kib} KiB, depth {depth}"
        yield Row(settings, f"{', '.join(best)} GB/s", "", "", "", None)
    _tensor.configure(*usual)
