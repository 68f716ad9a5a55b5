"""The GPUs as JSON. `hwcfg check` runs this in a child, so it imports little."""

from hwcfg._base import no_fork
from hwcfg._gpu import Gpu, Survey, drivable, kernels, problems

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Named one by one, so that no identifier added to the records later can leak into a report.
_KEYS = (
    *("index", "vendor", "name", "arch", "compute_capability", "total_bytes", "free_bytes"),
    *("pci_bus_id", "numa_node", "bf16", "tf32", "fp8", "unified_memory", "mig"),
)


def described(gpu: Gpu, driver_version: str | None) -> "dict[str, Any]":
    facts = {key: getattr(gpu, key) for key in _KEYS}
    capability = gpu.compute_capability and list(gpu.compute_capability)
    return facts | {"compute_capability": capability, "driver_version": driver_version}


def sections(survey: Survey) -> "dict[str, Any]":
    """The report's `gpus` and `gpu_problems`."""
    with no_fork:
        return {
            "gpus": [described(gpu, survey.driver_version) for gpu in survey.gpus],
            "gpu_problems": list(problems.explain(survey)),
        }


def for_check() -> "dict[str, Any]":
    survey = Survey()
    usable = drivable(survey)
    return {
        "sections": sections(survey),
        "usable": len(usable),
        "kernels": [
            (package, gpu.name or gpu.arch, reason)
            for gpu in usable
            for package, reason in kernels.installed_but_unusable(gpu).items()
        ],
    }
