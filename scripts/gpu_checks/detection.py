"""Compares GPU detection with torch and the CUDA driver. Only child processes start CUDA."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import Any

import hwcfg
from bench._fresh import result_of, seconds
from bench.detection import FACTS, TORCH
from bench.harness import Row, milliseconds
from gpu_checks._runner import Checks, require
from hwcfg._base import child
from hwcfg._gpu.vendors.nvidia import ask_nvml
from support import masks

MIB = 1 << 20
TOTALS_MIB = 2  # the tolerance that docs/platforms.md states
TORCH_GPUS = """
    import torch
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    result = [(card.name, (card.major, card.minor), card.total_memory) for card in cards]
"""
FORK = f"""
    {FACTS}; hwcfg.HardwareConfig(1, 1), hwcfg.detect_hardware(), hwcfg.device.cuda_available()
    import ctypes, os
    if not (child := os.fork()):
        os._exit(len(hwcfg.gpus()) == 0 or ctypes.CDLL("libcuda.so.1").cuInit(0) != 0)
    result = os.waitpid(child, 0)[1]
"""
START_UP = """
    import ctypes, time
    nvml, cuda = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.CDLL("libcuda.so.1")
    out, result = ctypes.byref(ctypes.c_void_p()), {}
    for call, arguments in (
        (nvml.nvmlInit_v2, ()), (nvml.nvmlDeviceGetHandleByIndex_v2, (0, out)),
        (cuda.cuInit, (0,)), (cuda.cuDevicePrimaryCtxRetain, (out, 0)),
    ):
        start = time.perf_counter()
        assert call(*arguments) == 0
        result[call.__name__] = time.perf_counter() - start
"""


def _equal_row(measure: str, ours: object, peer: object, name: str) -> Row:
    return Row(measure, str(ours), f"{name} {peer}", "", "equal", ours == peer)


def _close_row(measure: str, ours: int | None, peer: int, name: str) -> Row:
    difference = "" if ours is None else f"{(ours - peer) / MIB:+.2f} MiB"
    met = ours is not None and abs(ours - peer) <= TOTALS_MIB * MIB
    return Row(measure, str(ours), f"{name} {peer}", difference, f"within {TOTALS_MIB} MiB", met)


def _drivers_gpus(**env: str) -> list[dict[str, Any]]:
    listing = child.call("hwcfg._core:cuda_driver_gpus", env=env)
    return [] if listing["fault"] else list(listing["gpus"])


def machine() -> Iterator[Row]:
    """Reports the software and hardware that the other rows are measured on."""
    yield Row("Python", platform.python_version(), "", "", "", None)
    for name in ("torch", "transformers", "accelerate", "peft"):
        for package in importlib.metadata.distributions(name=name):
            yield Row(name, package.version, "", "", "", None)
    yield Row("CPU", f"{hwcfg.cpu().name}, {len(os.sched_getaffinity(0))} usable", "", "", "", None)
    for gpu in hwcfg.require_gpus():
        yield Row(f"GPU {gpu.index}", str(gpu), "", "", "", None)


def totals() -> Iterator[Row]:
    """Checks that NVML's total minus reserved is CUDA's total, which NVIDIA does not promise."""
    by_nvml = {entry["uuid"]: entry["total_bytes"] for entry in ask_nvml()["gpus"]}
    for index, gpu in enumerate(_drivers_gpus()):
        measure = f"GPU {index}: NVML's total less reserved"
        yield _close_row(measure, by_nvml.get(gpu["uuid"]), gpu["total_bytes"], "cuDeviceTotalMem")


def under_masks() -> Iterator[Row]:
    uuids = [gpu.uuid or "" for gpu in hwcfg.require_gpus()]
    listing = "import hwcfg; result = [gpu.uuid for gpu in hwcfg.gpus()]"
    for mask in masks.NUMBERED | masks.by_uuid(uuids[0], uuids[-1]):
        ours = result_of(listing, {**os.environ, "CUDA_VISIBLE_DEVICES": mask})
        theirs = [gpu["uuid"] for gpu in _drivers_gpus(CUDA_VISIBLE_DEVICES=mask)]
        counts = str(len(ours)), f"driver {len(theirs)}"
        yield Row(f"GPUs under the mask `{mask}`", *counts, "", "the same GPUs", ours == theirs)


def against_torch() -> Iterator[Row]:
    require("torch")
    gpus, theirs = hwcfg.require_gpus(), result_of(TORCH_GPUS)
    yield _equal_row("GPU count", len(gpus), len(theirs), "torch")
    for gpu, (name, capability, total) in zip(gpus, theirs, strict=False):
        yield _equal_row(f"GPU {gpu.index}: name", gpu.name, name, "torch")
        yield _equal_row(
            f"GPU {gpu.index}: capability", gpu.compute_capability, tuple(capability), "torch"
        )
        yield _close_row(f"GPU {gpu.index}: total memory", gpu.total_bytes, total, "torch")


def fork() -> Iterator[Row]:
    started = result_of(FORK) == 0
    yield Row("CUDA in a child forked after detection", "", "", "", "starts", started)


def start_up() -> Iterator[Row]:
    for name, spent in result_of(START_UP).items():
        yield Row(f"First {name}", "", milliseconds(spent), "", "", None)
    require("torch")
    ours, peer = seconds(FACTS), seconds(TORCH)
    times = milliseconds(ours), f"torch {milliseconds(peer)}"
    yield Row("Cold detection", *times, f"{peer / ours:.0f}x", "", None)


def checks() -> Checks:
    rows = (machine, totals, against_torch, fork, under_masks, start_up)
    return {row.__name__: row for row in rows}
