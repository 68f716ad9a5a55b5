"""The long measurement: across buffer sizes, thread counts and pairs of cores."""

import itertools
import math
from typing import Any

from hwcfg._base.units import binary_size, counted
from hwcfg._measure.buffers import Buffer
from hwcfg._measure.cache_steps import check_caches
from hwcfg._measure.probes import Progress
from hwcfg._measure.suite import Bench

_SMALLEST_BYTES = 4096
_MOST_PAIRED_CPUS = 16


def buffer_sizes(largest: Buffer) -> list[Buffer]:
    """4 KiB, 6 KiB, 8 KiB, 12 KiB and so on, which most caches' own sizes are among."""
    powers = (_SMALLEST_BYTES << shift for shift in range(largest.size.bit_length()))
    sizes = (size for power in powers for size in (power, power * 3 // 2))
    return [*(Buffer(size) for size in sizes if size * 1.2 < largest.size), largest]


def thread_counts(usable: int) -> list[int]:
    steps = {round(2 ** (half / 2)) for half in range(int(2 * math.log2(usable)) + 1)}
    return sorted(steps | {usable})


def run(report: dict[str, Any], *, fast: bool, progress: Progress) -> dict[str, Any]:
    """The `sweep` section, for the machine that `report` describes."""
    quick, careful = Bench(fast=True), Bench(fast=fast)
    buffers, counts = buffer_sizes(careful.buffers.ram()), thread_counts(careful.usable)
    cpus = careful.cpus.sample(_MOST_PAIRED_CPUS) if careful.usable > 1 else []
    pairs = [list(pair) for pair in itertools.combinations(cpus, 2)]
    # Short passes, seconds apart: a disturbance rarely hits the same size in each.
    passes = 1 if fast else 3
    total, done = passes * len(buffers) + len(counts) + len(pairs), itertools.count()

    points = [(buffer.size, quick.bandwidth(buffer), quick.latency(buffer)) for buffer in buffers]
    for _ in range(passes):
        for size, rate, latency in points:
            progress(f"a buffer of {binary_size(size)}", next(done) / total)
            rate.try_burst()
            latency.try_burst()
    sizes = [
        {"buffer_bytes": size, "bandwidth": rate.result(), "latency": latency.result()}
        for size, rate, latency in points
    ]

    threads = []
    for count in counts:
        progress(f"RAM bandwidth on {counted(count, 'thread')}", next(done) / total)
        result = careful.bandwidth(careful.buffers.ram(count), count).try_burst().result()
        threads.append({"threads": count, "bandwidth": result})

    trips = []
    for pair in pairs:
        progress(f"CPUs {pair[0]} and {pair[1]}", next(done) / total)
        result = careful.round_trip(pair, spin=True).try_burst().result()
        trips.append({"cpus": pair, "round_trip": result})

    caches = check_caches(sizes, report)
    return {"sizes": sizes, "threads": threads, "pairs": trips, "caches": caches}
