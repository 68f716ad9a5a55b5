"""Python wrappers for the probes in csrc/probe/: bandwidth, latency and thread round trips."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from hwcfg import _core
from hwcfg._base.arguments import finite_number, whole_number
from hwcfg._machine import facts, host
from hwcfg._measure.cpus import CpuPicker
from hwcfg._measure.series import Burst, Series

# A callback that receives what is about to be measured and the fraction of the work done so far.
Progress = Callable[[str, float], None]

_BLOCK_BYTES = 256  # HW_READ_BLOCK in csrc/probe/kernel.h
_MAX_REPEATS = 10**12
_MAX_THREADS_PER_CPU = 8
_NS_PER_REP = 10_000_000
# The bandwidth probe checks the clock after every 4 MiB, which takes about this long from a cache.
_MIN_SAMPLE_NS = 30_000
_TYPICAL_BYTES_PER_NS = 25


def no_progress(label: str, done: float) -> None:
    """A Progress callback that shows nothing."""


def run_burst(
    probe: Callable[..., Burst],
    cpus: Sequence[int],
    samples: int,
    sample_ns: int,
    *probe_arguments: object,
    worst_case_ns: float,
) -> Burst:
    """Calls a C probe once, with one thread on each of `cpus`.

    `worst_case_ns` is how long one sample could take on a very slow machine. It sets the timeout.
    """
    timeout_ns = min(int(20e9 + (samples + 5) * (worst_case_ns + 10 * sample_ns)), 2**62)
    on_main_thread = threading.current_thread() is threading.main_thread()
    throttled_before = host.throttled_ns()
    burst = probe((tuple(cpus), samples, sample_ns, timeout_ns, on_main_thread), *probe_arguments)
    throttled = (host.throttled_ns() or 0) > (throttled_before or 0)
    return burst | {"count": samples, "throttled": throttled}


def bandwidth(size: int, cpus: Sequence[int], samples: int, sample_ns: int) -> Series:
    """Sets up a probe of read bandwidth, in which the threads divide `size` bytes between them."""
    kernel = _core.read_kernels()[0]
    size = max(size, _BLOCK_BYTES * len(cpus))
    arguments = _core.probe_bandwidth, cpus, samples, sample_ns, kernel, size
    return Series(
        partial(run_burst, *arguments, worst_case_ns=20 * max(size, 2**22)),
        "GB/s",
        "streaming read",
        "max",
        buffer_bytes=size,
        threads=len(cpus),
        kernel=kernel,
    )


def split_into_samples(size: int, threads: int, total_ns: int) -> tuple[int, int]:
    """Divides `total_ns` of reading into samples, and returns their count and their length in ns.

    On a shared host, another tenant runs on the core's other hardware thread and takes up to half
    of its cache bandwidth for seconds at a time. That tenant pauses only for microseconds, so only
    a sample that short shows the core's full bandwidth. A probe with several threads takes one
    long sample instead, so that the threads' reads overlap.
    """
    sample_ns = max(size // _TYPICAL_BYTES_PER_NS, _MIN_SAMPLE_NS) if threads == 1 else total_ns
    return max(total_ns // sample_ns, 1), min(sample_ns, total_ns)


def latency(size: int, line_bytes: int, cpu: int, samples: int, sample_ns: int) -> Series:
    """Sets up a probe of load latency in a buffer of `size` bytes."""
    arguments = _core.probe_latency, [cpu], samples, sample_ns, size, line_bytes
    run_probe = partial(run_burst, *arguments, worst_case_ns=10 * size)
    method = "random pointer chase"
    return Series(run_probe, "ns", method, "min", buffer_bytes=size, line_bytes=line_bytes)


def round_trip(
    pair: Sequence[int], samples: int, sample_ns: int, *, spin: bool, rounds: int = _MAX_REPEATS
) -> Series:
    """Sets up a probe of the round-trip time between two threads on the CPUs in `pair`.

    Each sample lasts `sample_ns`. If that is 0, each sample lasts for `rounds` round trips.
    """
    arguments = _core.probe_ping_pong, pair, samples, sample_ns, spin, rounds
    worst_case_ns = 0 if sample_ns else rounds * 1_000_000
    run_probe = partial(run_burst, *arguments, worst_case_ns=worst_case_ns)
    method = f"ping-pong between {'spinning' if spin else 'sleeping'} threads"
    return Series(run_probe, "us", method, "median", threads_sleep=not spin, cpus=list(pair))


def _checked_repeat_count(name: str, value: object) -> int:
    count = whole_number(name, value, minimum=1)
    if count > _MAX_REPEATS:
        raise ValueError(f"{name} must be at most {_MAX_REPEATS:,}")
    return count


def checked_thread_count(value: object) -> int:
    threads, cpu = whole_number("threads", value, minimum=1), facts.cpu()
    max_threads = _MAX_THREADS_PER_CPU * (len(cpu.affinity or ()) or cpu.usable or 1)
    if threads > max_threads:
        raise ValueError(
            f"threads must be at most {max_threads} here, which is {_MAX_THREADS_PER_CPU} per CPU, "
            f"not {threads}"
        )
    return threads


def probe_bandwidth(size_mb: float, reps: int = 5, *, threads: int = 1) -> float:
    """Measures how fast a buffer is read. It releases the GIL, and Ctrl-C stops it.

    Args:
        size_mb: The buffer's size in millions of bytes, over all threads.
        reps: How many times to measure. Each takes 10 ms, or one pass over the buffer if longer.
        threads: How many threads read, each pinned to a CPU and with its own part of the buffer.

    Returns:
        The best rate in GB/s.

    Raises:
        TypeError: An argument is not a number.
        ValueError: An argument is not above zero, the buffer would take more than 90% of the free
            memory that this process may use, or there are more than 8 threads per CPU.
        MemoryError, OSError: The system refused the memory or the threads.

    Example:
        >>> from hwcfg import report
        >>> report.probe_bandwidth(1, reps=1) > 0
        True
    """
    size = finite_number("size_mb", size_mb) * 1e6
    reps = _checked_repeat_count("reps", reps)
    threads, memory = checked_thread_count(threads), facts.memory()
    known = [n for n in (memory.usable_available_bytes, memory.usable_bytes) if n is not None]
    # Using all the free memory would trigger the out-of-memory killer rather than raise an error.
    max_bytes = 0.9 * min(known, default=sys.maxsize)
    if size > max_bytes:
        raise ValueError(
            f"size_mb is {size_mb:g}, but a probe may take only {max_bytes / 1e6:.0f} MB of the "
            "usable memory that is free"
        )
    cpus = CpuPicker(host.placement()).spread_out(threads)
    samples, sample_ns = split_into_samples(int(size), threads, _NS_PER_REP)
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
    rounds = _checked_repeat_count("rounds", rounds)
    if not isinstance(mode, str):
        raise TypeError(f"mode must be text, not {type(mode).__name__}")
    if mode not in ("block", "spin"):
        raise ValueError(f"mode must be 'block' or 'spin', not {mode!r}")
    if mode == "spin" and (facts.cpu().usable or 1) < 2:
        raise ValueError("mode 'spin' needs two usable CPUs, and this process has one")
    pair = CpuPicker(host.placement()).adjacent_pair()
    return float(round_trip(pair, 1, 0, spin=mode == "spin", rounds=rounds).measure()["value"])
