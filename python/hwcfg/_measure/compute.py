"""The probe of the CPU's peak arithmetic, in each number format."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from hwcfg import _core
from hwcfg._machine import host
from hwcfg._measure.cpus import CpuPicker
from hwcfg._measure.probes import checked_thread_count, run_burst
from hwcfg._measure.series import Series

BYTES_PER_ELEMENT = {"float32": 4, "bfloat16": 2, "int8": 1}
# The probe tries this many of a format's kernels. The rest are too narrow to be the fastest.
_CANDIDATES = 2
_BURSTS, _SAMPLES_PER_BURST, _SAMPLE_NS = 3, 3, 10_000_000


def key_of(dtype: str, *, all_cores: bool) -> str:
    """Returns a measurement's key in the report's `probes` section."""
    return f"compute_{dtype}{'_all_cores' if all_cores else ''}"


def peak_rate(dtype: str, cpus: Sequence[int], samples: int, sample_ns: int) -> Series:
    """Sets up a probe of multiply-adds with one thread on each of `cpus`.

    The series has an error from the start if no kernel can run here.
    """
    kernels, unmeasured = _core.compute_kernels(dtype)
    candidates = min(len(kernels), _CANDIDATES)
    arguments = _core.probe_compute, cpus, samples, sample_ns, dtype, 0, candidates
    setup: dict[str, Any] = {"unmeasured": unmeasured} if unmeasured else {}
    series = Series(
        partial(run_burst, *arguments, worst_case_ns=10**8),
        "GFLOP/s",
        "verified multiply-adds in registers",
        "max",
        threads=len(cpus),
        **setup,
    )
    if unmeasured:
        series.flags = ["below_peak"]
    if not kernels and unmeasured:
        series.error = f"this CPU computes {dtype} with {unmeasured}, which the probe cannot use"
    elif not kernels:
        series.error = f"this CPU has no {dtype} instructions"
    return series


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in BYTES_PER_ELEMENT:
        raise ValueError(f"dtype must be one of {', '.join(BYTES_PER_ELEMENT)}, not {dtype!r:.60}")
    return name


def probe_compute(dtype: object = "float32", *, threads: int = 1) -> float | None:
    """Measures the CPU's peak rate of arithmetic. It releases the GIL, and Ctrl-C stops it.

    It takes about 0.1 s, and checks every result. It cannot use SME, SVE or Apple's matrix unit, so
    on a CPU with one of those a library may be faster. The report flags such a rate `below_peak`.

    Args:
        dtype: "float32", "bfloat16" or "int8", or the `torch.dtype` of that name. Products of
            bfloat16 are summed in float32, and those of int8 in int32.
        threads: How many threads compute, each pinned to a CPU.

    Returns:
        The best rate over 10 ms in GFLOP/s, summed over the threads. A multiply-add counts as two
        operations, in int8 too. None if the CPU has no instructions for `dtype`.

    Raises:
        TypeError: `threads` is not a whole number.
        ValueError: `dtype` is none of the three, or `threads` is below 1 or above 8 per CPU.
        OSError: The system refused the threads, a result was wrong, or the CPU computes `dtype`
            only with instructions that the probe cannot use.

    Example:
        >>> from hwcfg import report
        >>> report.probe_compute("float32") > 0
        True
    """
    name, threads = _dtype_name(dtype), checked_thread_count(threads)
    if _core.compute_kernels(name) == ([], None):
        return None
    cpus = CpuPicker(host.placement()).spread_out(threads)
    series = peak_rate(name, cpus, _SAMPLES_PER_BURST, _SAMPLE_NS)
    if series.error:
        raise OSError(series.error)
    # Each burst chooses its kernel anew, so one disturbed trial does not decide the result.
    return max(float(series.measure()["value"]) for _ in range(_BURSTS))
