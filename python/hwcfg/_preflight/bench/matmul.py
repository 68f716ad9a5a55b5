"""Times a matrix product on each card, through torch in a child."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

from hwcfg._base import child
from hwcfg._measure.series import Measurement, measurement, spread_of

WRONG_RESULT = "wrong_result"
_SIDE = 8192
_SAMPLES = 7
_SAMPLE_SECONDS = 0.1
_METHOD = f"a product of two {_SIDE} x {_SIDE} matrices of 16-bit floats, median of {_SAMPLES}"


def key_of(gpu: int) -> str:
    return f"gpu{gpu}_matmul"


def measure(gpus: Sequence[int], seconds: float) -> dict[str, Measurement]:
    """Side by side under one deadline, so the cards also draw power as they would in a job."""
    calls = [
        child.Call(function=f"{__name__}:sample", arguments=(f"cuda:{g}", _SIDE)) for g in gpus
    ]
    answers = child.call_all(calls, timeout=seconds)
    return {key_of(gpu): _measurement(answer) for gpu, answer in zip(gpus, answers, strict=True)}


def _measurement(answer: dict[str, Any] | child.ChildError) -> Measurement:
    if isinstance(answer, child.ChildError):
        return measurement(None, "TFLOP/s", _METHOD, error=f"the measuring process {answer}")
    rates, flags = answer["tflops"], [] if answer["right"] else [WRONG_RESULT]
    median, spread = statistics.median(rates), spread_of(rates)
    return measurement(median, "TFLOP/s", _METHOD, spread=spread, flags=flags)


def sample(device: str, side: int) -> dict[str, Any]:
    """Rates in TFLOP/s, and whether the products were right. This starts CUDA."""
    import torch

    # Sums of -1, 0 and 1 stay whole and far below 2048, so float16 holds every one exactly.
    left, right = torch.randint(-1, 2, (2, side, side), dtype=torch.int8, device=device).half()
    product = torch.empty_like(left)

    def seconds_for(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(left, right, out=product)
        product[0, 0].item()  # waits for the card
        return time.perf_counter() - start

    seconds_for(1)
    repeats = max(round(_SAMPLE_SECONDS / seconds_for(1)), 1)
    rates = [2 * side**3 * repeats / seconds_for(repeats) / 1e12 for _ in range(_SAMPLES)]
    # The product's row sums are the left matrix times the right one's row sums.
    expected = (left.float() * right.float().sum(dim=1)).sum(dim=1)
    return {"tflops": rates, "right": bool(torch.equal(product.float().sum(dim=1), expected))}
