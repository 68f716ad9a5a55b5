"""The measurements of --sweep: across buffer sizes, thread counts and pairs of cores."""

import itertools
import math
from typing import Any

from hwcfg._base.units import binary_size, counted
from hwcfg._measure.buffers import Buffer
from hwcfg._measure.cache_steps import check_caches
from hwcfg._measure.probes import Progress
from hwcfg._measure.suite import ProbeFactory

_SMALLEST_BYTES = 4096
_MAX_PAIRED_CPUS = 16


def buffer_sizes(largest: Buffer) -> list[Buffer]:
    """Returns buffers of 4, 6, 8, 12, 16 KiB and so on, which includes most real cache sizes."""
    powers = (_SMALLEST_BYTES << shift for shift in range(largest.size.bit_length()))
    sizes = (size for power in powers for size in (power, power * 3 // 2))
    return [*(Buffer(size) for size in sizes if size * 1.2 < largest.size), largest]


def thread_counts(usable_cpus: int) -> list[int]:
    """Returns counts from 1 to `usable_cpus`, each about 1.4 times the one before."""
    counts = {round(2 ** (half / 2)) for half in range(int(2 * math.log2(usable_cpus)) + 1)}
    return sorted(counts | {usable_cpus})


def run(report: dict[str, Any], *, fast: bool, progress: Progress) -> dict[str, Any]:
    """Measures this machine, which `report` describes, and returns the `sweep` section."""
    factory, fast_factory = ProbeFactory(fast=fast), ProbeFactory(fast=True)
    buffers, counts = buffer_sizes(factory.buffers.for_ram()), thread_counts(factory.usable_cpus)
    cpus = factory.cpus.sample_cores(_MAX_PAIRED_CPUS) if factory.usable_cpus > 1 else []
    pairs = [list(pair) for pair in itertools.combinations(cpus, 2)]
    # The sizes are measured in short passes that are seconds apart, because a disturbance rarely
    # hits the same size in every pass.
    passes = 1 if fast else 3
    total_steps, steps_done = passes * len(buffers) + len(counts) + len(pairs), itertools.count()

    def announce(label: str) -> None:
        progress(label, next(steps_done) / total_steps)

    points = [(b.size, fast_factory.bandwidth(b), fast_factory.latency(b)) for b in buffers]
    for _ in range(passes):
        for size, bandwidth, latency in points:
            announce(f"a buffer of {binary_size(size)}")
            bandwidth.try_burst()
            latency.try_burst()
    by_size = [
        {"buffer_bytes": size, "bandwidth": bandwidth.result(), "latency": latency.result()}
        for size, bandwidth, latency in points
    ]

    by_threads = []
    for count in counts:
        announce(f"RAM bandwidth on {counted(count, 'thread')}")
        result = factory.bandwidth(factory.buffers.for_ram(count), count).try_burst().result()
        by_threads.append({"threads": count, "bandwidth": result})

    by_pair = []
    for pair in pairs:
        announce(f"CPUs {pair[0]} and {pair[1]}")
        result = factory.round_trip(pair, spin=True).try_burst().result()
        by_pair.append({"cpus": pair, "round_trip": result})

    caches = check_caches(by_size, report)
    return {"sizes": by_size, "threads": by_threads, "pairs": by_pair, "caches": caches}
