"""Measures the bandwidth of copies to, from and within each GPU.

The copies run in child processes, because starting CUDA would break the caller's later forks.
"""

import statistics
from collections.abc import Sequence

from hwcfg._base import child
from hwcfg._measure.series import Measurement, measurement, spread_of

# Each direction's key and label, in the order in which _tensor.measure returns the rates.
DIRECTIONS = {"host_to_device": "upload", "device_to_host": "download", "on_device": "on-GPU copy"}


def key_of(gpu: int, direction: str) -> str:
    """Returns the measurement's key in the report's `probes` section."""
    return f"gpu{gpu}_{direction}"


def measure_all(gpus: Sequence[int], *, fast: bool) -> dict[str, Measurement]:
    """Measures all GPUs at once under one deadline, so several hung GPUs cost only one timeout."""
    # With either size, a copy's source and destination together far exceed any GPU's L2 cache.
    mib, rounds = (128, 3) if fast else (256, 7)
    method = f"verified copies with pinned host memory, median of {rounds}"
    if len(gpus) > 1:
        method += f", on {len(gpus)} GPUs at once"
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
