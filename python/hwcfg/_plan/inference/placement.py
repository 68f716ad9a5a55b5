"""Places whole layers on the GPUs in order, and any that are left in RAM."""

import bisect
from collections.abc import Sequence

from hwcfg._cost.inference.generate import GenerateMemory, Portion

_BALANCING_STEPS = 8


def _portions(stops: list[int], offloaded: range) -> list[Portion]:
    first, *later = map(range, [0, *stops], stops)
    return [Portion(first, True, offloaded), *map(Portion, later)]


def without_offloading(
    memory: GenerateMemory, budgets: Sequence[float], batch: int
) -> list[Portion] | None:
    """Returns each device's portion, or None if the devices have no room for all the layers."""
    count = memory.layer_count
    stops = memory.fill(budgets, batch, range(count, count))
    return _portions(stops, range(0)) if stops and stops[-1] == count else None


def with_offloading(
    memory: GenerateMemory, budgets: Sequence[int], batch: int
) -> list[Portion] | None:
    """Offloads the last layers. Each of them adds to the first GPU, so more may have to follow."""
    offloaded = range(memory.layer_count, memory.layer_count)
    while stops := memory.fill(budgets, batch, offloaded):
        if stops[-1] == offloaded.start:
            return _portions(stops, offloaded)
        offloaded = range(stops[-1], offloaded.stop)
    return None


def balanced(memory: GenerateMemory, budgets: Sequence[int], batch: int) -> list[Portion]:
    """Spreads all the layers so that the fullest device uses the least share of its budget."""
    budgets = [max(budget, 1) for budget in budgets]
    best = [Portion(range(memory.layer_count), is_first=True)]
    if len(budgets) == 1:
        return best
    most = memory.peak_bytes(best[0], batch) / budgets[0]
    if portions := without_offloading(memory, budgets, batch):
        best, most = portions, min(most, 1)
    least = 0.0
    for _ in range(_BALANCING_STEPS):
        scale = (least + most) / 2
        if portions := without_offloading(memory, [scale * size for size in budgets], batch):
            best, most = portions, scale
        else:
            least = scale
    return best


def largest_batch(memory: GenerateMemory, placed: Sequence[tuple[Portion, int]]) -> int:
    """Returns the most sequences that these portions can run, each within its budget."""

    def overflows(batch: int) -> bool:
        return any(memory.peak_bytes(portion, batch) > budget for portion, budget in placed)

    if overflows(1):
        return 0
    most = min(
        (budget - memory.weight_bytes(portion)) // cache_bytes
        for portion, budget in placed
        if (cache_bytes := memory.cache_bytes(portion, 1))
    )
    return bisect.bisect_left(range(1, most + 1), True, key=overflows)
