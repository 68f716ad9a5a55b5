"""Places whole layers on the GPUs in order, and any that are left in RAM."""

import bisect
from collections.abc import Sequence

from hwcfg._cost.inference.generate import GenerateMemory, Share

_BALANCING_STEPS = 8


def _shares(stops: list[int], offloaded: range) -> list[Share]:
    first, *later = map(range, [0, *stops], stops)
    return [Share(first, True, offloaded), *map(Share, later)]


def without_offloading(
    memory: GenerateMemory, budgets: Sequence[float], batch: int
) -> list[Share] | None:
    """Returns each device's share, or None if the devices have no room for all the layers."""
    count = memory.layer_count
    stops = memory.fill(budgets, batch, range(count, count))
    return _shares(stops, range(0)) if stops and stops[-1] == count else None


def with_offloading(
    memory: GenerateMemory, budgets: Sequence[int], batch: int
) -> list[Share] | None:
    """Offloads the last layers. Each of them adds to the first GPU, so more may have to follow."""
    offloaded = range(memory.layer_count, memory.layer_count)
    while stops := memory.fill(budgets, batch, offloaded):
        if stops[-1] == offloaded.start:
            return _shares(stops, offloaded)
        offloaded = range(stops[-1], offloaded.stop)
    return None


def balanced(memory: GenerateMemory, budgets: Sequence[int], batch: int) -> list[Share]:
    """Spreads all the layers so that the fullest device uses the least share of its budget."""
    budgets = [max(budget, 1) for budget in budgets]
    best = [Share(range(memory.layer_count), is_first=True)]
    if len(budgets) == 1:
        return best
    most = memory.peak_bytes(best[0], batch) / budgets[0]
    if shares := without_offloading(memory, budgets, batch):
        best, most = shares, min(most, 1)
    least = 0.0
    for _ in range(_BALANCING_STEPS):
        scale = (least + most) / 2
        if shares := without_offloading(memory, [scale * size for size in budgets], batch):
            best, most = shares, scale
        else:
            least = scale
    return best


def largest_batch(memory: GenerateMemory, placed: Sequence[tuple[Share, int]]) -> int:
    """Returns the most sequences that these shares can run, each within its budget."""

    def overflows(batch: int) -> bool:
        return any(memory.peak_bytes(share, batch) > budget for share, budget in placed)

    if overflows(1):
        return 0
    most = min(
        (budget - memory.weight_bytes(share)) // cache_bytes
        for share, budget in placed
        if (cache_bytes := memory.cache_bytes(share, 1))
    )
    return bisect.bisect_left(range(1, most + 1), True, key=overflows)
