"""Times and verifies a matmul on each GPU, using torch in a child process."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base import child
from hwcfg._base.stored import from_json, to_json
from hwcfg._measure.series import Measurement, measurement, spread_of

WRONG_RESULT = "wrong_result"
_MATRIX_SIZE = 8192
_SAMPLES = 7
_SAMPLE_SECONDS = 0.1
_METHOD = (
    f"a product of two {_MATRIX_SIZE} x {_MATRIX_SIZE} matrices of 16-bit floats, "
    f"median of {_SAMPLES}"
)


class MatmulSamples(NamedTuple):
    tflops: list[float]
    is_correct: bool


def probe_name(gpu: int) -> str:
    return f"gpu{gpu}_matmul"


def measure(gpus: Sequence[int], seconds: float) -> dict[str, Measurement]:
    """Measures all GPUs at once with one timeout, so they draw power as they would in a job."""
    calls = [
        child.Call(function=f"{__name__}:sample", arguments=(f"cuda:{g}", _MATRIX_SIZE))
        for g in gpus
    ]
    answers = child.call_all(calls, timeout=seconds)
    return {
        probe_name(gpu): _measurement(answer) for gpu, answer in zip(gpus, answers, strict=True)
    }


def _measurement(answer: dict[str, Any] | child.ChildError) -> Measurement:
    if isinstance(answer, child.ChildError):
        return measurement(None, "TFLOP/s", _METHOD, error=f"the measuring process {answer}")
    samples = from_json(MatmulSamples, answer)
    flags = [] if samples.is_correct else [WRONG_RESULT]
    median, spread = statistics.median(samples.tflops), spread_of(samples.tflops)
    return measurement(median, "TFLOP/s", _METHOD, spread=spread, flags=flags)


def sample(device: str, size: int) -> Any:
    """Runs in the child, because it starts CUDA. Returns `MatmulSamples` as JSON data."""
    import torch

    # Sums of -1, 0 and 1 are integers far below 2048, so float16 represents each one exactly.
    left, right = torch.randint(-1, 2, (2, size, size), dtype=torch.int8, device=device).half()
    product = torch.empty_like(left)

    def seconds_for(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(left, right, out=product)
        product[0, 0].item()  # Reading an element waits for the GPU.
        return time.perf_counter() - start

    seconds_for(1)
    repeats = max(round(_SAMPLE_SECONDS / seconds_for(1)), 1)
    rates = [2 * size**3 * repeats / seconds_for(repeats) / 1e12 for _ in range(_SAMPLES)]
    # The product's row sums are the left matrix times the right one's row sums.
    expected = (left.float() * right.float().sum(dim=1)).sum(dim=1)
    return to_json(MatmulSamples(rates, bool(torch.equal(product.float().sum(dim=1), expected))))
