"""Turns a probe's samples into one figure, with its spread and the reasons to doubt it."""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

Measurement = dict[str, Any]
# One call of a probe: the fields of hw_samples (csrc/probe/team.h), "count" and "throttled".
Burst = dict[str, Any]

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


def spread_of(samples: Sequence[float], value: float | None = None) -> float | None:
    """The interquartile range over the median.

    Where the figure `value` is not the median, the spread is at least so wide that half of it
    reaches from there to the median. Samples that agree only with each other are not precise.
    """
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    if not median:
        return None
    return max((high - low) / median, 2 * abs(1 - median / value) if value else 0)


class Series:
    """One figure's samples, taken in bursts that may lie far apart in time.

    Args:
        take: Runs the probe once.
        unit: The samples' unit.
        method: What the probe does.
        figure: Which of the samples stands for all.
        sleeps: Whether the probe's threads give up their CPUs by design.
        setup: Goes into the measurement as it is.
    """

    def __init__(
        self,
        take: Callable[[], Burst],
        unit: str,
        method: str,
        figure: Literal["most", "least", "median"],
        *,
        sleeps: bool = False,
        **setup: object,
    ) -> None:
        self._take, self._unit, self._method, self._figure = take, unit, method, figure
        self._sleeps, self._setup = sleeps, setup
        self._bursts: list[Burst] = []
        self.flags: Sequence[str] = ()
        self.error: str | None = None

    def measure(self) -> Measurement:
        """The figure after one more burst. Raises MemoryError or OSError if the system refuses."""
        self._bursts.append(self._take())
        return self.result()

    def try_burst(self) -> "Series":
        """A refusal costs this figure alone, and becomes its `error`."""
        try:
            if not self.error:
                self._bursts.append(self._take())
        except (MemoryError, OSError) as error:
            self.error = str(error) or type(error).__name__
        return self

    def _total(self, key: str) -> int:
        return sum(burst[key] for burst in self._bursts)

    def _doubts(self) -> list[str]:
        cpu_ns = self._total("cpu_ns") + _CPU_CLOCK_STEP_NS * len(self._bursts)
        holds = {
            "busy": not self._sleeps and cpu_ns < _BUSY_BELOW_CPU_SHARE * self._total("wall_ns"),
            "throttled": self._total("throttled") > 0,
            "unpinned": self._total("pinned") < len(self._bursts),
        }
        return [*self.flags, *(flag for flag, true in holds.items() if true)]

    def result(self) -> Measurement:
        if self.error:
            return measurement(None, self._unit, self._method, error=self.error)
        samples = [sample for burst in self._bursts for sample in burst["kept"]]
        setup: dict[str, Any] = self._setup | {"bursts": len(self._bursts)}
        if self._figure == "median":
            value, which = statistics.median(samples), "median"
        else:
            choose = max if self._figure == "most" else min
            best = choose(self._bursts, key=lambda burst: burst[self._figure])
            value, which = best[self._figure], "best"
            setup |= {"streams": best["streams"]} if best["streams"] else {}
        method = f"{self._method}, {which} of {self._total('count')}"
        spread = spread_of(samples, value)
        return measurement(value, self._unit, method, spread=spread, flags=self._doubts(), **setup)
