"""Describes the GPUs as JSON. `hwcfg check` runs this in a child process, so it imports little."""

from hwcfg._gpu import diagnosis, topology
from hwcfg._gpu.records import Gpu, shareable
from hwcfg._gpu.software import KERNEL_PACKAGES
from hwcfg._gpu.survey import Survey, vendor_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REPORTED_DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8")


def gpu_as_json(gpu: Gpu, driver_version: str | None) -> "dict[str, Any]":
    """One item of the report's `gpus` list."""
    return shareable(gpu) | {
        "compute_units": gpu.compute_units,
        "memory_bandwidth": gpu.memory_bandwidth,
        "peak_flops": {dtype: gpu.peak_flops(dtype) for dtype in _REPORTED_DTYPES},
        "driver_version": driver_version,
    }


def sections(survey: Survey) -> "dict[str, Any]":
    """The report's `gpus`, `gpu_problems` and `topology` sections."""
    return {
        "gpus": [gpu_as_json(gpu, survey.driver_version) for gpu in survey.gpus],
        "gpu_problems": list(diagnosis.problem_messages(survey)),
        "topology": topology.section(survey.gpus),
    }


def unusable_kernels(gpu: Gpu) -> dict[str, str]:
    """Maps each installed attention package that the GPU cannot run to the reason."""
    vendor = vendor_named(gpu.vendor)
    return {
        package: reason
        for kernel, package in KERNEL_PACKAGES.items()
        if not vendor.missing_module(kernel) and (reason := vendor.kernel_obstacle(kernel, gpu))
    }
