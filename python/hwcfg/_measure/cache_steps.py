"""Checks the reported cache sizes against a curve of latency by buffer size.

Latency steps up when the buffer outgrows a cache, so each step shows that cache's real size.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from hwcfg._base.units import binary_size
from hwcfg._measure.buffers import LEVEL_OF_CACHE_KIND
from hwcfg._measure.series import is_doubtful

# The curve is steep where latency grows at least as fast as this power of the buffer size.
_MIN_LOG_SLOPE = 0.5
# A steep stretch is a step if it multiplies latency by this much. TLB misses usually add less.
_MIN_STEP_FACTOR = 1.8
# Replacement policies and exclusive caches shift a step from the cache's size by up to this factor.
_SIZE_TOLERANCE_FACTOR = 2.0


def find_steps(curve: Sequence[tuple[int, float]]) -> list[int]:
    """Returns the buffer size at each step in a curve of (size, latency) points.

    That is the last size before latency is halfway up the step, on a log scale.
    """
    sizes = [size for size, _ in curve]
    # Noise only adds time, and a larger buffer is never faster. So spikes are removed by replacing
    # each latency with the lowest one measured at that size or above.
    latencies = list(itertools.accumulate((ns for _, ns in reversed(curve)), min))[::-1]

    def is_steep(i: int) -> bool:
        return math.log(latencies[i + 1] / latencies[i], sizes[i + 1] / sizes[i]) >= _MIN_LOG_SLOPE

    steps = []
    for steep, group in itertools.groupby(range(len(curve) - 1), is_steep):
        indices = list(group)
        low, high = latencies[indices[0]], latencies[indices[-1] + 1]
        if steep and high / low >= _MIN_STEP_FACTOR:
            halfway = math.sqrt(low * high)
            steps.append(max(sizes[i] for i in indices if latencies[i] <= halfway))
    return steps


def _log2_distance(cache_sizes: list[int], step: int) -> float:
    """Returns how many doublings lie between a step and the nearest of the cache sizes."""
    return min(abs(math.log2(step / size)) for size in cache_sizes)


def _may_hide_step(doubtful: list[int], cache_sizes: list[int], step: int | None) -> bool:
    """Returns whether a doubtful buffer size lies near the cache's size, or just after `step`."""
    return any(
        _is_near(cache_sizes, size) or (step and step < size <= step * _SIZE_TOLERANCE_FACTOR)
        for size in doubtful
    )


def _is_near(cache_sizes: list[int], size: int) -> bool:
    return _log2_distance(cache_sizes, size) <= math.log2(_SIZE_TOLERANCE_FACTOR)


def _match_steps_to_levels(reported: dict[str, list[int]], steps: list[int]) -> dict[str, int]:
    """Assigns steps to cache levels, keeping their order and minimizing the total distance."""

    def total_distance(assignment: dict[str, int]) -> float:
        return sum(_log2_distance(reported[level], step) for level, step in assignment.items())

    count = min(len(reported), len(steps))
    choices = itertools.product(
        itertools.combinations(reported, count), itertools.combinations(steps, count)
    )
    return min((dict(zip(*choice, strict=True)) for choice in choices), key=total_distance)


def check_caches(points: Sequence[dict[str, Any]], report: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the sweep's `caches` list, which has an entry for each reported cache level.

    Only latencies that are not in doubt count. An entry's `agrees` is None if the sweep was too
    disturbed or too short to check that level.
    """
    measured = [(p["buffer_bytes"], p["latency"]) for p in points if p["latency"]["value"]]
    doubtful = [size for size, latency in measured if is_doubtful(latency)]
    steps = find_steps([(size, ns["value"]) for size, ns in measured if size not in doubtful])
    reported = {
        level: sizes
        for kind, level in LEVEL_OF_CACHE_KIND.items()
        if (sizes := [c["size_bytes"] for c in report["cpu"]["caches"] if c["kind"] == kind])
    }
    step_of_level = _match_steps_to_levels(reported, steps)
    largest_buffer = max((size for size, _ in measured), default=0)
    virtualized = report["virtualization"]["detected"] is not None

    checks = []
    for level, sizes in reported.items():
        step, reported_bytes = step_of_level.get(level), max(sizes)
        claim = f"{level.upper()} is reported as {binary_size(reported_bytes)}"
        agrees: bool | None = False
        if step and _is_near(sizes, step):
            agrees, note = True, f"{claim}, and latency steps up after {binary_size(step)}."
        elif len(doubtful) > len(measured) / 4 or _may_hide_step(doubtful, sizes, step):
            step, agrees = None, None
            note = f"{claim}; the measurements were too disturbed to check that."
        elif largest_buffer < _SIZE_TOLERANCE_FACTOR * reported_bytes and not step:
            agrees, note = None, f"{claim}; there is too little memory to check that."
        elif not step:
            note = f"{claim}, but the latency curve has no step for it."
        else:
            note = f"{claim}, but latency steps up after {binary_size(step)}"
            if step < reported_bytes and level not in ("l1", "l2"):
                note += f": other {'tenants' if virtualized else 'programs'} may be using the rest"
            elif virtualized:
                note += ": a hypervisor can report a different CPU from the real one"
            note += "."
        checks.append(
            {
                "level": level,
                "reported_bytes": reported_bytes,
                "measured_bytes": step,
                "agrees": agrees,
                "note": note,
            }
        )
    return checks
