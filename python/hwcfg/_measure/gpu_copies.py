"""Copy rates to, from and within a GPU, measured in a child, where starting CUDA harms nobody."""

import statistics
from collections.abc import Sequence

from hwcfg._base import child
from hwcfg._measure.series import Measurement, measurement, spread_of

# In the order of _tensor.measure.
DIRECTIONS = {"host_to_device": "upload", "device_to_host": "download", "on_device": "on-GPU copy"}


def key_of(gpu: int, direction: str) -> str:
    return f"gpu{gpu}_{direction}"


def measure_all(gpus: Sequence[int], *, fast: bool) -> dict[str, Measurement]:
    """Side by side under one deadline, so cards that hang cost no more than one does."""
    # Both sizes are well beyond any GPU's L2 cache, given that a copy has two ends.
    mib, rounds = (128, 3) if fast else (256, 7)
    method = f"verified copies with pinned host memory, median of {rounds}"
    method += f", on {len(gpus)} GPUs at once" if len(gpus) > 1 else ""
    function = "hwcfg.device._cuda_runtime:measure_copies"
    calls = [child.Call(function=function, arguments=(gpu, mib, rounds)) for gpu in gpus]
    results = {}
    for gpu, samples in zip(gpus, child.call_all(calls), strict=True):
        for column, direction in enumerate(DIRECTIONS):
            if isinstance(samples, child.ChildError):
                result = measurement(None, "GB/s", method, error=f"the measuring process {samples}")
            else:
                rates = [sample[column] for sample in samples]
                value, spread = statistics.median(rates), spread_of(rates)
                result = measurement(value, "GB/s", method, spread=spread, buffer_bytes=mib << 20)
            results[key_of(gpu, direction)] = result
    return results
