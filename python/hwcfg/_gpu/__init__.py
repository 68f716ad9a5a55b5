"""The GPUs of this process, numbered as torch numbers them.

Every job runs this module, so it holds only what a machine with no GPU needs. The rest is imported
when a vendor turns up.
"""

import os
import sys

from hwcfg import _core
from hwcfg._base import Record, no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # One source's answer, and one GPU in it; see _core.pyi.
    Listing = dict[str, Any]
    Entry = dict[str, Any]

NO_LIBRARY = -1

# Under WSL2 a distribution's own NVML can shadow the one that works.
NVML_LIBRARIES = {"linux": ["libnvidia-ml.so.1", "/usr/lib/wsl/lib/libnvidia-ml.so.1"]}
NVML_LIBRARIES["win32"] = ["nvml.dll"]
if os.environ.get("PROGRAMW6432"):
    NVML_LIBRARIES["win32"].append(
        rf"{os.environ['PROGRAMW6432']}\NVIDIA Corporation\NVSMI\nvml.dll"
    )


class Gpu(Record):
    """A GPU, an AMD partition or a MIG slice. A fact that is unknown is None."""

    __module__ = "hwcfg"

    index: int
    vendor: str
    name: str | None = None
    uuid: str | None = None
    pci_bus_id: str | None = None
    numa_node: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    arch: str | None = None
    bf16: bool | None = None
    tf32: bool | None = None
    fp8: bool | None = None
    unified_memory: bool | None = None
    mig: bool


def records(vendor: str, entries: "list[Entry]") -> tuple[Gpu, ...]:
    return tuple(
        Gpu(**{name: entry.get(name) for name in Gpu._fields} | {"index": index, "vendor": vendor})
        for index, entry in enumerate(entries)
    )


def ask_nvml() -> "Listing":
    """From the first library that starts; failing that, the first error."""
    failure = {"code": NO_LIBRARY, "gpus": [], "driver_version": None, "cuda_version": None}
    for library in NVML_LIBRARIES.get(sys.platform, ()):
        listing = _core.nvml_gpus(os.fsencode(library))
        if listing["code"] == 0:
            return listing
        if failure["code"] == NO_LIBRARY:
            failure = listing
    return failure


class Survey:
    """What each source says now, and the GPUs that follow from it."""

    def __init__(self) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.driver_version: str | None = None
        self.cuda_version: int | None = None
        self.driver: Listing | None = None  # the CUDA driver's answer, if it was asked
        with no_fork:
            self.nvml = ask_nvml()
            self.kfd = _core.amd_gpus(None)
            if self.nvml["gpus"] or (self.nvml["code"] and _core.cuda_driver_present()):
                self._take_nvidia()
            if self.kfd["gpus"]:
                self._take_amd()
            if sys.platform == "darwin":
                from hwcfg._gpu import apple

                self.gpus = records("apple", apple.visible())

    def _take_nvidia(self) -> None:
        from hwcfg._gpu import nvidia

        entries, self.driver = nvidia.visible(self.nvml)
        self.gpus = records("nvidia", entries)
        self.driver_version = self.nvml["driver_version"]
        self.cuda_version = self.nvml["cuda_version"] or (self.driver or {}).get("cuda_version")

    def _take_amd(self) -> None:
        from hwcfg._gpu import amd, torch_build

        # One torch drives one vendor. Unless it is ROCm's, an NVIDIA card beats an AMD one, which
        # beside it is nearly always the processor's own graphics.
        if self.gpus or self.nvml["gpus"]:
            build = torch_build.installed()
            if not (build and build.hip and amd.accessible(self.kfd)):
                return
        self.gpus = records("amd", amd.visible(self.kfd))
        self.driver_version = self.kfd["driver_version"]
        self.cuda_version = None


def replay(root: object) -> tuple[Gpu, ...]:
    """A folder shows AMD's GPUs, and a capture NVIDIA's too. This process's masks do not apply."""
    if nvidia := getattr(root, "nvidia_gpus", None):
        return records("nvidia", nvidia)
    return records("amd", [entry for entry in _core.amd_gpus(root)["gpus"] if not entry["error"]])


def gpus(*, sysroot: str | os.PathLike[str] | None = None) -> tuple[Gpu, ...]:
    """The GPUs that this process can see, where `gpus()[N]` is torch's `cuda:N`."""
    if sysroot is None:
        return Survey().gpus
    with no_fork:
        from hwcfg._facts.sysroot import resolve

    return replay(resolve(sysroot))


def usable(survey: Survey | None = None) -> tuple[str, tuple[Gpu, ...]]:
    """What torch would train on ("cuda", "mps" or "cpu"), and the visible GPUs unless "cpu"."""
    survey = survey or Survey()
    if not survey.gpus:
        return "cpu", ()
    if survey.gpus[0].vendor == "apple":
        return "mps", survey.gpus
    with no_fork:
        from hwcfg._gpu import torch_build

        obstacle = torch_build.obstacle(torch_build.installed(), survey.gpus[0], survey)
    return ("cpu", ()) if obstacle else ("cuda", survey.gpus)


def drivable(survey: Survey) -> tuple[Gpu, ...]:
    """Those of the usable GPUs that the installed torch has kernels for."""
    from hwcfg._gpu import torch_build

    build = torch_build.installed()
    return tuple(gpu for gpu in usable(survey)[1] if not torch_build.obstacle(build, gpu, survey))


def gpu_problems() -> tuple[str, ...]:
    """A sentence, with its remedy, for each reason that a GPU here is hidden or unusable."""
    with no_fork:
        from hwcfg._gpu import problems

        return problems.explain(Survey())


def require_gpus(n: int = 1) -> tuple[Gpu, ...]:
    """The GPUs that torch can use. Raises DeviceError, with the reasons, if there are under `n`."""
    with no_fork:
        from hwcfg._gpu import problems

        return problems.require(n)
