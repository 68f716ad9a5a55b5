"""Queries each vendor's driver, picks the GPUs that torch would see, and checks each of them."""

from hwcfg import _core
from hwcfg._core import no_fork
from hwcfg._gpu.records import Gpu, Problem, make_gpus
from hwcfg._gpu.software import installed_torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hwcfg._gpu.vendors.interface import Vendor

# In order of preference. An AMD GPU beside an NVIDIA one is nearly always integrated graphics.
VENDORS = ("nvidia", "amd", "apple")


def vendor_named(name: str) -> "type[Vendor]":
    """Imports and returns the Vendor subclass for a value of `Gpu.vendor`."""
    with no_fork:
        if name == "nvidia":
            from hwcfg._gpu.vendors.nvidia import Nvidia

            return Nvidia
        if name == "amd":
            from hwcfg._gpu.vendors.amd import Amd

            return Amd
        from hwcfg._gpu.vendors.apple import Apple

        return Apple


class Survey:
    """The GPUs that the drivers report right now. torch's files are read only when needed.

    Attributes:
        asked: Each vendor whose driver is installed, keyed by name.
        vendor: The vendor whose GPUs torch would see, or None if none has any.
        gpus: Those GPUs, with masks applied.
        driver_version: That vendor's driver's version.
    """

    def __init__(self) -> None:
        with no_fork:
            self.asked = {name: vendor_named(name)() for name in _core.gpu_vendors()}
            self.vendor = _choose_vendor(
                [vendor for vendor in self.asked.values() if vendor.present]
            )
        self.gpus = self.vendor.gpus if self.vendor else ()
        self.driver_version = self.vendor.driver_version if self.vendor else None
        self._obstacles: dict[int, Problem] | None = None

    @property
    def obstacles(self) -> dict[int, Problem]:
        """Maps the index of each visible GPU that torch cannot use to the reason."""
        if self._obstacles is None:
            with no_fork:
                self._obstacles = _find_obstacles(self.vendor) if self.vendor and self.gpus else {}
        return self._obstacles

    @property
    def usable(self) -> tuple[Gpu, ...]:
        """The visible GPUs that torch can use."""
        if not self.obstacles:
            return self.gpus
        return tuple(gpu for gpu in self.gpus if gpu.index not in self.obstacles)

    @property
    def device_type(self) -> str:
        """torch's name for the usable GPUs, "cuda" or "mps"; "cpu" if there is none."""
        return self.vendor.device_type if self.vendor and self.usable else "cpu"

    @property
    def default_device(self) -> str:
        """The device type for a program that gives no index, and therefore runs on GPU 0."""
        return "cpu" if 0 in self.obstacles else self.device_type

    @property
    def copy_targets(self) -> tuple[Gpu, ...]:
        """The visible GPUs that hwcfg.device can copy to, whatever torch is installed."""
        with no_fork:
            can_copy = (
                self.vendor and self.vendor.supports_copies and not self.vendor.driver_obstacle()
            )
        return self.gpus if can_copy else ()


def _choose_vendor(vendors: "list[Vendor]") -> "Vendor | None":
    """A torch build supports one vendor, so the build decides if there are GPUs of several."""
    if len(vendors) > 1 and (build := installed_torch()):
        vendors = [v for v in vendors if v.toolkit_version(build) and v.reachable] or vendors
    return vendors[0] if vendors else None


def _find_obstacles(vendor: "Vendor") -> dict[int, Problem]:
    if problem := vendor.driver_obstacle():
        return {gpu.index: problem for gpu in vendor.gpus}
    build = installed_torch()
    if build is None:
        return {}
    # A node's GPUs are nearly always identical, so each model is checked only once.
    designs = {(gpu.name, gpu.arch): gpu for gpu in vendor.gpus}
    verdicts = {design: vendor.torch_obstacle(build, gpu) for design, gpu in designs.items()}
    found = {
        gpu.index: problem._replace(gpu=gpu.index)
        for gpu in vendor.gpus
        if (problem := verdicts[gpu.name, gpu.arch])
    }
    if len(found) == len(vendor.gpus):
        return found
    return {
        index: problem._replace(
            remedy=f"{problem.remedy}, or leave cuda:{index} out of {vendor.mask_variables[0]}"
        )
        for index, problem in found.items()
    }


def replay(root: object, *, masks: bool = False) -> tuple[Gpu, ...]:
    """Returns a resolved sysroot's GPUs. This process's mask variables apply only if `masks`."""
    for vendor in map(vendor_named, VENDORS):
        if entries := vendor.replay(root):
            return make_gpus(vendor.name, vendor.apply_masks(entries) if masks else entries)
    return ()


def specs_of(number: int) -> "dict[str, Any]":
    """Returns `Vendor.specs` for GPU `number`, numbered as in nvidia-smi or amd-smi, unmasked."""
    with no_fork:
        answers = (vendor_named(name).specs(number) for name in _core.gpu_vendors())
        return next((answer for answer in answers if answer is not None), {})


def can_run_kernel(kernel: str, gpu: Gpu) -> bool:
    """Whether an attention kernel is installed and the GPU can run it."""
    vendor = vendor_named(gpu.vendor)
    with no_fork:
        return not vendor.missing_module(kernel) and not vendor.kernel_obstacle(kernel, gpu)
