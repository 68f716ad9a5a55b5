"""Reduces a probe's samples to one value, with its spread and any warning flags."""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

from hwcfg._base.stored import number_at, value_at

# One entry of the report's `probes` section. See measurement().
Measurement = dict[str, Any]
# The result of one call into a C probe: the fields of hw_samples (csrc/probe/team.h), and
# "streams", "kernel", "count" and "throttled".
Burst = dict[str, Any]

# The flags that put a measurement in doubt, each with its reason. The report marks such a
# measurement, and draws no conclusion from it.
DOUBTS = {
    "busy": "other programs were using the CPU",
    "throttled": "the CPU quota throttled the probe",
    "noisy": "the samples varied widely",
    "memory_capped": "there was too little memory for a full-sized buffer",
    "assumed_cache": "the cache's size is not reported, so a typical size was assumed",
    "shared_cores": "the virtual CPUs seem to have shared the host's cores",
    "below_peak": "the CPU has instructions that may be faster than those measured",
}
_BUSY_BELOW_CPU_SHARE = 0.8
_NOISY_ABOVE_SPREAD = 0.2
# Windows adds to a thread's CPU time only at each clock tick.
_CPU_CLOCK_STEP_NS = 16_000_000 if sys.platform == "win32" else 0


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
    """Builds an entry of the report's `probes` section, flagged "noisy" if its spread is wide."""
    all_flags = set(flags)
    if spread is not None and spread > _NOISY_ABOVE_SPREAD:
        all_flags.add("noisy")
    return {
        "value": None if value is None else round(value, 2 if unit in ("GB/s", "GFLOP/s") else 3),
        "unit": unit,
        "spread": None if spread is None else round(spread, 3),
        "method": method,
        "flags": sorted(all_flags),
        "error": error,
        "setup": setup,
    }


def is_doubtful(result: object) -> bool:
    """Returns whether a measurement, which may have been read from a file, has a flag of doubt."""
    flags = value_at(result, "flags")
    return isinstance(flags, list) and any(flag in flags for flag in DOUBTS)


def trusted_value(result: object) -> float | None:
    """Returns a measurement's value, or None if it has none or is doubtful."""
    return None if is_doubtful(result) else number_at(result, "value")


def spread_of(samples: Sequence[float], value: float | None = None) -> float | None:
    """Returns the samples' interquartile range divided by their median.

    If the reported `value` is the best sample, most samples can agree with each other and still be
    far from it. So the spread is widened until `value` ± half of the spread includes the median.
    """
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    if not median:
        return None
    return max((high - low) / median, 2 * abs(1 - median / value) if value else 0)


class Series:
    """The samples of one measurement, collected in bursts that may be far apart in time.

    Args:
        run_probe: Runs the probe once and returns that burst of samples.
        unit: The samples' unit.
        method: A description of what the probe does.
        statistic: How the samples are reduced to one value.
        threads_sleep: Whether the probe's threads sleep by design. If they do, low CPU time is no
            sign of a busy machine.
        setup: Copied into the measurement's `setup`.
    """

    def __init__(
        self,
        run_probe: Callable[[], Burst],
        unit: str,
        method: str,
        statistic: Literal["max", "min", "median"],
        *,
        threads_sleep: bool = False,
        **setup: object,
    ) -> None:
        self._run_probe = run_probe
        self._unit = unit
        self._method = method
        self._statistic = statistic
        self._threads_sleep = threads_sleep
        self._setup = setup
        self._bursts: list[Burst] = []
        self.flags: Sequence[str] = ()
        self.error: str | None = None

    def measure(self) -> Measurement:
        """Runs one more burst and returns the result. A failure raises MemoryError or OSError."""
        self._bursts.append(self._run_probe())
        return self.result()

    def try_burst(self) -> "Series":
        """Runs one more burst. A failure is stored in `error`, so the other probes can go on."""
        try:
            if not self.error:
                self._bursts.append(self._run_probe())
        except (MemoryError, OSError) as error:
            self.error = str(error) or type(error).__name__
        return self

    def _total(self, key: str) -> int:
        return sum(burst[key] for burst in self._bursts)

    def _all_flags(self) -> list[str]:
        flags = list(self.flags)
        cpu_ns = self._total("cpu_ns") + _CPU_CLOCK_STEP_NS * len(self._bursts)
        if not self._threads_sleep and cpu_ns < _BUSY_BELOW_CPU_SHARE * self._total("wall_ns"):
            flags.append("busy")
        if self._total("throttled") > 0:
            flags.append("throttled")
        if self._total("pinned") < len(self._bursts):
            flags.append("unpinned")
        return flags

    def result(self) -> Measurement:
        """Returns the measurement over all bursts so far."""
        if self.error:
            return measurement(None, self._unit, self._method, error=self.error)
        samples = [sample for burst in self._bursts for sample in burst["kept"]]
        setup: dict[str, Any] = self._setup | {"bursts": len(self._bursts)}
        if self._statistic == "median":
            value, label = statistics.median(samples), "median"
        else:
            # A burst keeps only its first samples, but "most" and "least" cover all of them.
            choose, key = (max, "most") if self._statistic == "max" else (min, "least")
            best = choose(self._bursts, key=lambda burst: burst[key])
            value, label = best[key], "best"
            setup |= {key: best[key] for key in ("streams", "kernel") if best.get(key)}
        method = f"{self._method}, {label} of {self._total('count')}"
        spread, flags = spread_of(samples, value), self._all_flags()
        return measurement(value, self._unit, method, spread=spread, flags=flags, **setup)
