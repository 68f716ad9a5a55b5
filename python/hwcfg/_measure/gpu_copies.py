"""Copy rates to, from and within a GPU, measured in a child, where starting CUDA harms nobody."""

import statistics

from hwcfg._base import child
from hwcfg._measure.series import Measurement, measurement, spread_of

# In the order of _tensor.measure.
DIRECTIONS = {"host_to_device": "upload", "device_to_host": "download", "on_device": "on-GPU copy"}


def key_of(gpu: int, direction: str) -> str:
    return f"gpu{gpu}_{direction}"


def measure(gpu: int, *, fast: bool) -> dict[str, Measurement]:
    # Both sizes are well beyond any GPU's L2 cache, given that a copy has two ends.
    mib, rounds = (128, 3) if fast else (256, 7)
    method = f"verified copies with pinned host memory, median of {rounds}"
    try:
        samples = child.call("hwcfg.device._cuda_runtime:measure_copies", gpu, mib, rounds)
    except child.ChildError as error:
        failed = f"the measuring process {error}"
        return {key_of(gpu, d): measurement(None, "GB/s", method, error=failed) for d in DIRECTIONS}
    return {
        key_of(gpu, direction): measurement(
            statistics.median(rates),
            "GB/s",
            method,
            spread=spread_of(rates),
            buffer_bytes=mib << 20,
        )
        for direction, rates in zip(DIRECTIONS, zip(*samples, strict=True), strict=True)
    }
