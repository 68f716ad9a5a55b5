"""AMD's GPUs, from the kernel's KFD files, as a ROCm build of torch sees them."""

import os

from hwcfg import _core
from hwcfg._gpu.records import Gpu, Problem, numbered
from hwcfg._gpu.software import (
    FLASH2_EXTENSION,
    KERNEL_PACKAGES,
    constants,
    find,
    torch_build,
    version_numbers,
)
from hwcfg._gpu.vendors import Vendor, all_hidden, masked, show_masks, unresponsive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.vendors import Entry, Listing

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

# From setup.py of Dao-AILab/flash-attention, August 2026.
_FLASH_CDNA = ("gfx90a", "gfx942", "gfx950")
_FLASH_RDNA = ("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201")


class Amd(Vendor):
    name = "amd"
    toolkit = "ROCm"
    mask_variables = (HIP, ROCR, CUDA)

    def __init__(self) -> None:
        self._kfd = _core.amd_gpus(None)
        self.entries = self._kfd["gpus"]
        self.driver_version = self._kfd["driver_version"]
        self.reachable = bool(accessible(self._kfd))
        masks = self.masks()
        self.visible = [] if _torch_refuses(masks) else accessible(self._kfd)
        for name, mask in masks.items():
            self.visible = masked(self.visible, mask, rocr=name == ROCR)
        self.gpus = numbered(self.name, self.visible)

    def masks(self) -> dict[str, str]:
        """Either of ROCm's variables displaces CUDA's."""
        names = [name for name in (ROCR, HIP) if name in os.environ] or [CUDA]
        return {name: os.environ[name] for name in names if name in os.environ}

    def problems(self) -> list[Problem]:
        if self._kfd["fault"]:
            return [unresponsive("amdgpu", "amd-smi")]
        if not self.entries:
            return self.problems_without_driver()
        # Only when all are out of reach: containers and jobs are commonly given a few.
        problem = self._mask_problem() if self.reachable else _out_of_reach(self.entries)
        return [problem] if problem else []

    @classmethod
    def problems_without_driver(cls) -> list[Problem]:
        problem = Problem(
            id="driver-not-loaded",
            message="An AMD GPU is on the PCI bus but the kernel offers no compute device for it",
            remedy="install or load the amdgpu driver",
        )
        return [problem] if _core.pci_gpus(None)["amd"] else []

    def _mask_problem(self) -> Problem | None:
        masks = self.masks()
        if _torch_refuses(masks):
            message = f"{HIP} lists more GPUs than {ROCR}, which torch refuses"
            return Problem(id="masks-conflict", message=message, remedy="set only one of them")
        if not self.gpus and len(masks) == 2:
            message = (
                f"{show_masks(masks)} hides every GPU, as the second counts from 0 among those "
                "that the first leaves"
            )
            return Problem(id="mask-hides-all", message=message, remedy="set only one of them")
        if not self.gpus:
            return all_hidden(masks)
        ignored = os.environ.get(CUDA) if list(masks) == [ROCR] else None
        if ignored and masked(self.visible, ignored) != self.visible:
            message = (
                f"torch counts the GPUs in {ROCR}, but ROCm's runtime then applies "
                f"{show_masks({CUDA: ignored})} to them and shows others or fewer"
            )
            return Problem(id="masks-conflict", message=message, remedy="set only one of the two")
        return None

    @classmethod
    def specs(cls, number: int, root: object = None) -> "Entry | None":
        nodes = sorted(accessible(_core.amd_gpus(root)), key=lambda node: node["pci_bus_id"] or "")
        if number >= len(nodes):
            return {} if nodes else None
        entry = nodes[number]
        # Of a card's partitions, only the first has the card's files.
        address = entry["pci_bus_id"]
        first = next((node for node in nodes if address and node["pci_bus_id"] == address), entry)
        return entry | _core.gpu_state(root, True, first["number"] or -1)

    @classmethod
    def replay(cls, root: object) -> tuple[Gpu, ...]:
        return numbered(cls.name, accessible(_core.amd_gpus(root)))

    @classmethod
    def toolkit_of(cls, build: torch_build.Build) -> str | None:
        return build.hip

    @classmethod
    def kernel_modules(cls, kernel: str) -> tuple[str, ...]:
        return (KERNEL_PACKAGES[kernel], *["aiter"] * (kernel == "flash_attn3"))

    @classmethod
    def kernel_obstacle(cls, kernel: str, gpu: Gpu) -> str | None:
        if kernel == "block_sparse":
            return "it is written for NVIDIA GPUs only"
        if gpu.arch not in _FLASH_CDNA + _FLASH_RDNA:
            return f"it does not support {gpu.arch or 'this architecture'}"
        if kernel == "triton_block_sparse":
            build = torch_build.installed()
            if build and () < version_numbers(build.hip) < (6, 2):
                return f"it needs ROCm 6.2 or later, and torch is built for {build.hip}"
        # The Triton backend has no compiled extension, and covers RDNA in every release.
        if kernel == "flash_attn2" and gpu.arch in _FLASH_RDNA and find(FLASH2_EXTENSION):
            spec = find(KERNEL_PACKAGES[kernel])
            version = constants(spec.origin).get("__version__") if spec and spec.origin else None
            if version_numbers(version) <= (2, 8, 3):
                return f"on {gpu.arch} it needs a release after 2.8.3, or its Triton backend"
        return None


def accessible(kfd: "Listing") -> "list[Entry]":
    return [entry for entry in kfd["gpus"] if not entry["fault"]]


def _torch_refuses(masks: dict[str, str]) -> bool:
    return len(masks) == 2 and masks[HIP].count(",") > masks[ROCR].count(",")


def _out_of_reach(entries: "list[Entry]") -> Problem:
    if all(entry["fault"] == "no-device" for entry in entries):
        return Problem(
            id="device-files-absent",
            message="The AMD GPUs' device files are absent",
            remedy="start the container with '--device /dev/kfd --device /dev/dri'",
        )
    return Problem(
        id="gpu-forbidden",
        message="This process has no permission to use /dev/kfd or the AMD GPUs' render nodes",
        remedy="join the render and video groups, or ask the scheduler or container for GPUs",
    )
