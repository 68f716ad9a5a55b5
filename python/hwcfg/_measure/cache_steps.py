"""Finds the steps in a latency curve and holds them against the caches that the machine claims."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from hwcfg._base.units import binary_size
from hwcfg._measure.buffers import LEVELS

# Latency is climbing where it grows at least as the 0.5th power of the size, and a climb is a step
# if it multiplies latency by 1.8; running out of TLB entries usually adds less.
_LEAST_SLOPE = 0.5
_LEAST_RISE = 1.8
# Replacement policies and exclusive levels blur a step by up to this factor.
_AGREES_WITHIN = 2.0
_DISTRUSTED = {"busy", "throttled"}


def find_steps(curve: Sequence[tuple[int, float]]) -> list[int]:
    """For each step of (size, latency) points, the last size before half of its climb."""
    sizes = [size for size, _ in curve]
    # Disturbances only add time, and a larger buffer is never quicker.
    floor = list(itertools.accumulate((ns for _, ns in reversed(curve)), min))[::-1]

    def climbing(i: int) -> bool:
        return math.log(floor[i + 1] / floor[i], sizes[i + 1] / sizes[i]) >= _LEAST_SLOPE

    steps = []
    for steep, group in itertools.groupby(range(len(curve) - 1), climbing):
        run = list(group)
        low, high = floor[run[0]], floor[run[-1] + 1]
        if steep and high / low >= _LEAST_RISE:
            steps.append(max(sizes[i] for i in run if floor[i] <= math.sqrt(low * high)))
    return steps


def _match(claims: dict[str, list[int]], steps: list[int]) -> dict[str, int]:
    """Pairs levels with steps, in order, so that the pairs lie as close as they can."""

    def distance(pairs: dict[str, int]) -> float:
        return sum(_distance(claims[level], step) for level, step in pairs.items())

    count = min(len(claims), len(steps))
    choices = itertools.product(
        itertools.combinations(claims, count), itertools.combinations(steps, count)
    )
    return min((dict(zip(*choice, strict=True)) for choice in choices), key=distance)


def _distance(sizes: list[int], step: int) -> float:
    return min(abs(math.log2(step / size)) for size in sizes)


def check_caches(points: Sequence[dict[str, Any]], report: dict[str, Any]) -> list[dict[str, Any]]:
    """An entry for each claimed level. `agrees` is None where the sweep cannot tell."""
    measured = [(p["buffer_bytes"], p["latency"]) for p in points if p["latency"]["value"]]
    steps = find_steps([(size, latency["value"]) for size, latency in measured])
    claims = {
        level: sizes
        for kind, level in LEVELS.items()
        if (sizes := [c["size_bytes"] for c in report["cpu"]["caches"] if c["kind"] == kind])
    }
    matched = _match(claims, steps)
    reached = max((size for size, _ in measured), default=0)
    disturbed = sum(not _DISTRUSTED.isdisjoint(latency["flags"]) for _, latency in measured)
    guest = report["virtualization"]["detected"] is not None

    checks = []
    for level, sizes in claims.items():
        step, claimed, name = matched.get(level), max(sizes), level.upper()
        claim = f"{name} is reported as {binary_size(claimed)}"
        agrees: bool | None = False
        if step and _distance(sizes, step) <= math.log2(_AGREES_WITHIN):
            agrees, note = True, f"{claim}, and latency steps up after {binary_size(step)}."
        elif disturbed > len(measured) / 4:
            agrees, note = None, f"{claim}; the machine was too busy to check that."
        elif reached < _AGREES_WITHIN * claimed and not step:
            agrees, note = None, f"{claim}; memory is too limited to check that."
        elif not step:
            note = f"{claim}, but latency shows no step of its own there."
        else:
            note = f"{claim}, but latency steps up after {binary_size(step)}"
            if step < claimed and level not in ("l1", "l2"):
                note += f": other {'tenants' if guest else 'programs'} may hold the rest"
            elif guest:
                note += ": a hypervisor can describe another CPU than the real one"
            note += "."
        checks.append(
            {
                "level": level,
                "reported_bytes": claimed,
                "measured_bytes": step,
                "agrees": agrees,
                "note": note,
            }
        )
    return checks
