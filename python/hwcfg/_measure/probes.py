"""The probes in C, each set up as a series of samples."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from hwcfg import _core
from hwcfg._base.arguments import finite_number, whole_number
from hwcfg._machine import facts, host
from hwcfg._measure.cpus import Cpus
from hwcfg._measure.series import Burst, Series

# Told what is about to be measured, and the fraction of the work done so far.
Progress = Callable[[str, float], None]

_BLOCK_BYTES = 256
_MOST_REPEATS = 10**12
_MOST_THREADS_PER_CPU = 8
_REP_NS = 10_000_000
# About the time of the 4 MiB that the probe reads between two looks at the clock.
_SHORTEST_SAMPLE_NS = 30_000
_TYPICAL_BYTES_PER_NS = 25


def silent(label: str, done: float) -> None:
    pass


def _run(
    probe: Callable[..., Burst],
    cpus: Sequence[int],
    samples: int,
    sample_ns: int,
    *arguments: object,
    work_ns: float,
) -> Burst:
    """`work_ns` is what a sample could take on a very slow machine; it sets the deadline."""
    timeout_ns = min(int(20e9 + (samples + 5) * (work_ns + 10 * sample_ns)), 2**62)
    on_main_thread = threading.current_thread() is threading.main_thread()
    throttled_before = host.throttled_ns()
    burst = probe((tuple(cpus), samples, sample_ns, timeout_ns, on_main_thread), *arguments)
    throttled = (host.throttled_ns() or 0) > (throttled_before or 0)
    return burst | {"count": samples, "throttled": throttled}


def bandwidth(size: int, cpus: Sequence[int], samples: int, sample_ns: int) -> Series:
    kernel = _core.read_kernels()[0]
    size = max(size, _BLOCK_BYTES * len(cpus))
    arguments = _core.probe_bandwidth, cpus, samples, sample_ns, kernel, size
    return Series(
        partial(_run, *arguments, work_ns=20 * max(size, 2**22)),
        "GB/s",
        "streaming read",
        "most",
        buffer_bytes=size,
        threads=len(cpus),
        kernel=kernel,
    )


def split_reading(size: int, threads: int, ns: int) -> tuple[int, int]:
    """How many samples of how many nanoseconds to cut `ns` of reading into.

    On a shared host another tenant runs on the core's other hardware thread, and takes up to half
    of its cache bandwidth for seconds at a time. It pauses for microseconds, so only a sample that
    short shows the core's own rate. Several threads need long samples, to overlap.
    """
    sample_ns = max(size // _TYPICAL_BYTES_PER_NS, _SHORTEST_SAMPLE_NS) if threads == 1 else ns
    return max(ns // sample_ns, 1), min(sample_ns, ns)


def latency(size: int, line: int, cpu: int, samples: int, sample_ns: int) -> Series:
    arguments = _core.probe_latency, [cpu], samples, sample_ns, size, line
    take = partial(_run, *arguments, work_ns=10 * size)
    return Series(take, "ns", "random pointer chase", "least", buffer_bytes=size, line_bytes=line)


def round_trip(
    pair: Sequence[int], samples: int, sample_ns: int, *, spin: bool, rounds: int = _MOST_REPEATS
) -> Series:
    """A sample lasts `sample_ns`, or for `rounds` if that is 0."""
    arguments = _core.probe_ping_pong, pair, samples, sample_ns, spin, rounds
    take = partial(_run, *arguments, work_ns=0 if sample_ns else rounds * 1_000_000)
    method = f"ping-pong between {'spinning' if spin else 'sleeping'} threads"
    return Series(take, "us", method, "median", sleeps=not spin, cpus=list(pair))


def _repeats(name: str, value: object) -> int:
    count = whole_number(name, value, minimum=1)
    if count > _MOST_REPEATS:
        raise ValueError(f"{name} must be at most {_MOST_REPEATS:,}")
    return count


def probe_bandwidth(size_mb: float, reps: int = 5, *, threads: int = 1) -> float:
    """Measures how fast a buffer is read. It releases the GIL, and Ctrl-C stops it.

    Args:
        size_mb: The buffer's size in millions of bytes, over all threads.
        reps: How often to read it. Each time takes 10 ms, or one pass if that is longer.
        threads: How many threads read, each pinned to a CPU and with its own part of the buffer.

    Returns:
        The best rate in GB/s.

    Raises:
        TypeError: An argument is not a number.
        ValueError: An argument is not above zero, the buffer is past 90% of the usable memory that
            is free, or there are more than 8 threads for each CPU.
        MemoryError, OSError: The system refused the memory or the threads.

    Example:
        >>> from hwcfg import report
        >>> report.probe_bandwidth(1, reps=1) > 0
        True
    """
    size = finite_number("size_mb", size_mb) * 1e6
    reps = _repeats("reps", reps)
    threads = whole_number("threads", threads, minimum=1)
    cpu, memory = facts.cpu(), facts.memory()
    most_threads = _MOST_THREADS_PER_CPU * (len(cpu.affinity or ()) or cpu.usable or 1)
    if threads > most_threads:
        raise ValueError(
            f"threads must be at most {most_threads} here, {_MOST_THREADS_PER_CPU} a CPU"
        )
    known = [n for n in (memory.usable_available_bytes, memory.usable_bytes) if n is not None]
    # Taking the last of it would wake the out-of-memory killer, not raise an error.
    room = 0.9 * min(known, default=sys.maxsize)
    if size > room:
        raise ValueError(
            f"size_mb is {size_mb:g}, past the {room / 1e6:.0f} MB of usable memory that is free"
        )
    cpus = Cpus(host.placement()).spread(threads)
    samples, sample_ns = split_reading(int(size), threads, _REP_NS)
    return float(bandwidth(int(size), cpus, reps * samples, sample_ns).measure()["value"])


def probe_thread_sync(rounds: int = 20000, *, mode: Literal["block", "spin"] = "block") -> float:
    """Measures a round trip between two native threads. It releases the GIL, and Ctrl-C stops it.

    Args:
        rounds: How many round trips to time.
        mode: Whether a waiting thread sleeps ("block") or busy-waits ("spin").

    Returns:
        Microseconds per round trip.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `rounds` is below 1, `mode` is unknown, or it is "spin" with one usable CPU.
        OSError: The system refused the threads.

    Example:
        >>> from hwcfg import report
        >>> report.probe_thread_sync(100) > 0
        True
    """
    rounds = _repeats("rounds", rounds)
    if not isinstance(mode, str):
        raise TypeError(f"mode must be text, not {type(mode).__name__}")
    if mode not in ("block", "spin"):
        raise ValueError(f"mode must be 'block' or 'spin', not {mode!r}")
    if mode == "spin" and (facts.cpu().usable or 1) < 2:
        raise ValueError("mode 'spin' needs two usable CPUs, and this process has one")
    pair = Cpus(host.placement()).neighbours()
    return float(round_trip(pair, 1, 0, spin=mode == "spin", rounds=rounds).measure()["value"])
