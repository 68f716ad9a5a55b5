"""Runs one probe in C and turns its samples into a measurement."""

import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from hwcfg import _core, _facts
from hwcfg._base.arguments import finite_number, whole_number
from hwcfg._facts import host
from hwcfg._measure.cpus import Cpus

Measurement = dict[str, Any]
# Told what is about to be measured, and the fraction of the work done so far.
Progress = Callable[[str, float], None]

_BLOCK_BYTES = 256
_MOST_REPEATS = 10**12
_MOST_THREADS_PER_CPU = 8
_REP_NS = 10_000_000
_BUSY_BELOW_CPU_SHARE = 0.8
_NOISY_ABOVE_SPREAD = 0.2
# Windows adds to a thread's CPU time only at each clock tick.
_CPU_CLOCK_STEP_NS = 16_000_000 if sys.platform == "win32" else 0


def silent(label: str, done: float) -> None:
    pass


def measurement(
    value: float | None,
    unit: str,
    method: str,
    *,
    spread: float | None = None,
    flags: Sequence[str] = (),
    error: str | None = None,
    **setup: object,
) -> Measurement:
    """The one shape of everything under `probes`."""
    noisy = spread is not None and spread > _NOISY_ABOVE_SPREAD
    return {
        "value": None if value is None else round(value, 2 if unit == "GB/s" else 3),
        "unit": unit,
        "spread": None if spread is None else round(spread, 3),
        "method": method,
        "flags": sorted({*flags, *(["noisy"] if noisy else [])}),
        "error": error,
        "setup": setup,
    }


def spread_of(samples: Sequence[float]) -> float | None:
    """The interquartile range over the median."""
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median if median else None


def _run(
    probe: Callable[..., dict[str, Any]],
    cpus: Sequence[int],
    samples: int,
    sample_ns: int,
    *arguments: object,
    work_ns: float,
) -> dict[str, Any]:
    """`work_ns` is what a sample could take on a very slow machine; it sets the deadline."""
    timeout_ns = min(int(20e9 + (samples + 5) * (work_ns + 10 * sample_ns)), 2**62)
    on_main_thread = threading.current_thread() is threading.main_thread()
    throttled_before = host.throttled_ns()
    result = probe((tuple(cpus), samples, sample_ns, timeout_ns, on_main_thread), *arguments)
    throttled_after = host.throttled_ns()
    holds = {
        "busy": result["cpu_ns"] + _CPU_CLOCK_STEP_NS < _BUSY_BELOW_CPU_SHARE * result["wall_ns"],
        "throttled": (throttled_after or 0) > (throttled_before or 0),
        "unpinned": not result["pinned"],
    }
    return result | {"flags": [flag for flag, true in holds.items() if true]}


def bandwidth(size: int, cpus: Sequence[int], samples: int, sample_ns: int) -> Measurement:
    kernel = _core.read_kernels()[0]
    size = max(size, _BLOCK_BYTES * len(cpus))
    result = _run(_core.probe_bandwidth, cpus, samples, sample_ns, kernel, size, work_ns=20 * size)
    return measurement(
        result["most"],
        "GB/s",
        f"streaming read, best of {samples}",
        spread=spread_of(result["kept"]),
        flags=result["flags"],
        buffer_bytes=size,
        threads=len(cpus),
        kernel=kernel,
        streams=result["streams"],
    )


def latency(size: int, line: int, cpu: int, samples: int, sample_ns: int) -> Measurement:
    result = _run(_core.probe_latency, [cpu], samples, sample_ns, size, line, work_ns=10 * size)
    return measurement(
        result["least"],
        "ns",
        f"random pointer chase, best of {samples}",
        spread=spread_of(result["kept"]),
        flags=result["flags"],
        buffer_bytes=size,
        line_bytes=line,
    )


def round_trip(
    pair: Sequence[int], samples: int, sample_ns: int, *, spin: bool, rounds: int = _MOST_REPEATS
) -> Measurement:
    """A sample lasts `sample_ns`, or for `rounds` if that is 0."""
    work_ns = 0 if sample_ns else rounds * 1_000_000
    result = _run(_core.probe_ping_pong, pair, samples, sample_ns, spin, rounds, work_ns=work_ns)
    return measurement(
        statistics.median(result["kept"]),
        "us",
        f"ping-pong between {'spinning' if spin else 'sleeping'} threads, median of {samples}",
        spread=spread_of(result["kept"]),
        # Threads that sleep give up their CPUs by design.
        flags=[flag for flag in result["flags"] if spin or flag != "busy"],
        cpus=list(pair),
    )


def _repeats(name: str, value: object) -> int:
    count = whole_number(name, value, minimum=1)
    if count > _MOST_REPEATS:
        raise ValueError(f"{name} must be at most {_MOST_REPEATS:,}")
    return count


def probe_bandwidth(size_mb: float, reps: int = 5, *, threads: int = 1) -> float:
    """The best of `reps` read rates in GB/s, for a buffer of `size_mb` million bytes in all."""
    size = finite_number("size_mb", size_mb) * 1e6
    reps = _repeats("reps", reps)
    threads = whole_number("threads", threads, minimum=1)
    cpu, memory = _facts.cpu(), _facts.memory()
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
    return float(bandwidth(int(size), cpus, reps, _REP_NS)["value"])


def probe_thread_sync(rounds: int = 20000, *, mode: str = "block") -> float:
    """Microseconds per round trip between two threads that sleep ("block") or "spin"."""
    rounds = _repeats("rounds", rounds)
    if not isinstance(mode, str):
        raise TypeError(f"mode must be text, not {type(mode).__name__}")
    if mode not in ("block", "spin"):
        raise ValueError(f"mode must be 'block' or 'spin', not {mode!r}")
    if mode == "spin" and (_facts.cpu().usable or 1) < 2:
        raise ValueError("mode 'spin' needs two usable CPUs, and this process has one")
    pair = Cpus(host.placement()).neighbours()
    return float(round_trip(pair, 1, 0, spin=mode == "spin", rounds=rounds)["value"])
