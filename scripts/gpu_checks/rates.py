"""Compares each GPU's units and rates with torch's count, a real product and a real copy."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import hwcfg
from bench.harness import Row
from gpu_checks._runner import Checks, require

# Published products of this size lie between 35% of the rated speed (an L4 in float32) and 116% (an
# RTX 5090, by its boost). In 16 bits they reach 58% or more, except on the two cards with a limit
# of about 70 W. So the second range also catches a sparse rate in the table, which is double.
PRODUCT_SHARES, SHARES_IN_16_BITS = (0.3, 1.25), (0.55, 1.25)
_LOW_POWER_CARDS = ("Tesla T4", "NVIDIA L4")
COPY_SHARES = (0.5, 1.02)
MATRIX_SIZE = 8192
COPY_BYTES = 1 << 30  # far more than any GPU's cache holds
_REPEATS = 10


def _seconds(work: Callable[[], object], device: str) -> float:
    """Returns the time of one call, from the quickest of three batches after a warm-up."""
    import torch

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(_REPEATS):
            work()
        torch.ones(1, device=device).item()  # Reading an element waits for the GPU.
        return (time.perf_counter() - start) / _REPEATS

    batch()
    return min(batch() for _ in range(3))


def product_flops(device: str, dtype: str) -> float:
    import torch

    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    stored = getattr(torch, "float32" if dtype == "tf32" else dtype)
    left, right, out = torch.randn(3, MATRIX_SIZE, MATRIX_SIZE, dtype=stored, device=device)
    return 2 * MATRIX_SIZE**3 / _seconds(partial(torch.mm, left, right, out=out), device)


def copy_bandwidth(device: str) -> float:
    """A copy within the GPU's memory both reads and writes each byte."""
    import torch

    source, target = torch.ones(2, COPY_BYTES // 4, dtype=torch.float32, device=device)
    return 2 * COPY_BYTES / _seconds(partial(target.copy_, source), device)


def _share_row(
    measure: str, rated: float, measured: float, unit: str, shares: tuple[float, float]
) -> Row:
    (least, most), share = shares, measured / rated
    ours, theirs = f"{rated / 1e12:.4g} {unit}", f"measured {measured / 1e12:.4g} {unit}"
    target = f"{least:.0%} to {most:.0%}"
    return Row(measure, ours, theirs, f"{share:.0%}", target, least <= share <= most)


def _unknown_row(measure: str, gpu: hwcfg.Gpu) -> Row:
    return Row(measure, f"none for {gpu.name} (PCI id {gpu.device_id or 0:#06x})", "", "", "", None)


def units() -> Iterator[Row]:
    """Checks the table's count, and the driver's, which stands in for it on an unknown card."""
    require("torch")
    import torch

    for gpu in hwcfg.require_gpus():
        theirs = torch.cuda.get_device_properties(gpu.index).multi_processor_count
        for name in ("compute_units", "reported_units"):
            ours = getattr(gpu, name)
            met = None if ours is None else ours == theirs
            yield Row(f"GPU {gpu.index}: {name}", str(ours), f"torch {theirs}", "", "equal", met)


def products() -> Iterator[Row]:
    require("torch")
    for gpu in hwcfg.require_gpus():
        for dtype in ("bfloat16", "float16", "tf32", "float32"):
            measure = f"GPU {gpu.index}: peak_flops({dtype!r})"
            if peak := gpu.peak_flops(dtype):
                measured = product_flops(f"cuda:{gpu.index}", dtype)
                is_strict = dtype.endswith("16") and gpu.name not in _LOW_POWER_CARDS
                shares = SHARES_IN_16_BITS if is_strict else PRODUCT_SHARES
                yield _share_row(measure, peak, measured, "TFLOP/s", shares)
            else:
                yield _unknown_row(measure, gpu)


def bandwidth() -> Iterator[Row]:
    require("torch")
    for gpu in hwcfg.require_gpus():
        measure = f"GPU {gpu.index}: memory_bandwidth"
        if rated := gpu.memory_bandwidth:
            measured = copy_bandwidth(f"cuda:{gpu.index}")
            yield _share_row(measure, rated, measured, "TB/s", COPY_SHARES)
        else:
            yield _unknown_row(measure, gpu)


def checks() -> Checks:
    return {row.__name__: row for row in (units, products, bandwidth)}
