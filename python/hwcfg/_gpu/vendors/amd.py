"""AMD's GPUs as a ROCm build of torch sees them, read from the kernel's KFD files in sysfs."""

import os

from hwcfg import _core
from hwcfg._gpu.records import Gpu, Problem, make_gpus
from hwcfg._gpu.software import (
    FLASH2_EXTENSION,
    KERNEL_PACKAGES,
    TorchBuild,
    find_module,
    installed_torch,
    read_constants,
    version_numbers,
)
from hwcfg._gpu.vendors.interface import (
    Vendor,
    all_gpus_hidden_problem,
    apply_mask,
    count_pci_devices,
    display_name,
    driver_timeout_problem,
    format_masks,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from hwcfg._gpu.card_health import CardHealth
    from hwcfg._gpu.vendors.interface import DriverListing, GpuEntry
    from hwcfg._gpu.vendors.meter import Meter

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

_PCI_VENDOR = 0x1002
_COMPUTE_CLASSES, _VGA_CLASS = (0x0380, 0x1200), 0x0300

_ARCH_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_FLASH_TRITON_VARIABLE = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
_LAST_FLASH_WITH_OWN_TRITON = (2, 8, 3)

# Maps each generic compile target to the prefixes of the architectures that it covers. From LLVM
# 20's AMDGPUUsage (March 2025).
_GENERIC_TARGETS = {
    "gfx9-generic": ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"),
    "gfx9-4-generic": ("gfx94", "gfx950"),
    "gfx10-1-generic": ("gfx101",),
    "gfx10-3-generic": ("gfx103",),
    "gfx11-generic": ("gfx110", "gfx115"),
    "gfx12-generic": ("gfx120",),
    "amdgcnspirv": ("gfx",),
}
# The architectures that FlashAttention supports, from setup.py of Dao-AILab/flash-attention (August
# 2026).
_FLASH_CDNA = ("gfx90a", "gfx942", "gfx950")
_FLASH_RDNA = ("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201")


class Amd(Vendor):
    name = "amd"
    toolkit = "ROCm"
    mask_variables = (HIP, ROCR, CUDA)
    has_health = True
    link_name = "XGMI"

    def __init__(self) -> None:
        self._kfd = _core.amd_gpus(None)
        self.entries = self._kfd["gpus"]
        self.driver_version = self._kfd["driver_version"]
        self.reachable = bool(_accessible_entries(self._kfd))
        self.visible = self.apply_masks(_accessible_entries(self._kfd))
        self.gpus = make_gpus(self.name, self.visible)

    @classmethod
    def masks(cls) -> dict[str, str]:
        """CUDA_VISIBLE_DEVICES applies only when neither of ROCm's own variables is set."""
        names = [name for name in (ROCR, HIP) if name in os.environ] or [CUDA]
        return {name: os.environ[name] for name in names if name in os.environ}

    @classmethod
    def apply_masks(cls, entries: "list[GpuEntry]") -> "list[GpuEntry]":
        masks = cls.masks()
        for name, mask in masks.items():
            entries = apply_mask(entries, mask, rocr=name == ROCR)
        return [] if _torch_rejects_masks(masks) else entries

    def problems(self) -> list[Problem]:
        if self._kfd["fault"]:
            return [driver_timeout_problem("amdgpu", "amd-smi")]
        if not self.entries:
            return self.problems_without_driver()
        # Inaccessible GPUs are a problem only if all of them are, because containers and jobs are
        # often given just a few.
        problem = self._mask_problem() if self.reachable else _no_access_problem(self.entries)
        return [problem] if problem else []

    @classmethod
    def problems_without_driver(cls) -> list[Problem]:
        problem = Problem(
            id="driver-not-loaded",
            message="An AMD GPU is on the PCI bus but the kernel offers no compute device for it",
            remedy="install or load the amdgpu driver",
        )
        # The VGA class contains Radeons but also servers' console chips, so it counts only when
        # torch is a ROCm build.
        build = installed_torch(with_archs=False)
        classes = (*_COMPUTE_CLASSES, _VGA_CLASS) if build and build.hip else _COMPUTE_CLASSES
        return [problem] if count_pci_devices(_PCI_VENDOR, classes) else []

    @classmethod
    def is_integrated_graphics(cls, gpu: Gpu) -> bool:
        return bool(gpu.unified_memory)

    def _mask_problem(self) -> Problem | None:
        masks = self.masks()
        if _torch_rejects_masks(masks):
            message = f"{HIP} lists more GPUs than {ROCR}, which torch refuses"
            return Problem(id="masks-conflict", message=message, remedy="set only one of them")
        if not self.gpus and len(masks) == 2:
            message = (
                f"{format_masks(masks)} hides every GPU, because the second variable indexes "
                "into the GPUs that the first one selects"
            )
            return Problem(id="mask-hides-all", message=message, remedy="set only one of them")
        if not self.gpus:
            return all_gpus_hidden_problem(masks)
        ignored = os.environ.get(CUDA) if list(masks) == [ROCR] else None
        if ignored and apply_mask(self.visible, ignored) != self.visible:
            message = (
                f"torch counts the GPUs in {ROCR}, but ROCm's runtime then applies "
                f"{format_masks({CUDA: ignored})} to them, and so shows different or fewer GPUs"
            )
            return Problem(id="masks-conflict", message=message, remedy="set only one of the two")
        return None

    @classmethod
    def specs(cls, number: int, root: object = None) -> "GpuEntry | None":
        nodes = sorted(
            _accessible_entries(_core.amd_gpus(root)), key=lambda node: node["pci_bus_id"] or ""
        )
        if number >= len(nodes):
            return {} if nodes else None
        entry = nodes[number]
        # Of a card's partitions, only the first has the card's files.
        address = entry["pci_bus_id"]
        first = next((node for node in nodes if address and node["pci_bus_id"] == address), entry)
        return entry | _core.gpu_state(root, True, first["number"] or -1)

    @classmethod
    def peers(cls, root: object) -> list[tuple[str, str, int | None]] | None:
        return _core.xgmi_peers(root)

    def read_health(self, thorough: "Collection[int] | None" = None) -> "list[CardHealth]":
        from hwcfg._gpu.vendors import amd_health

        return amd_health.read(self.entries, self.visible, None)

    @classmethod
    def read_health_again(cls, cards: "list[CardHealth]") -> "list[CardHealth]":
        from hwcfg._gpu.vendors import amd_health

        return amd_health.read_again(cards)

    @classmethod
    def meters(cls, *, masks: bool, root: object = None) -> "list[Meter]":
        from hwcfg._gpu.vendors import amd_usage

        entries = _accessible_entries(_core.amd_gpus(root))
        return amd_usage.meters(entries, cls.apply_masks(entries) if masks else entries, root)

    @classmethod
    def replay_health(cls, root: object) -> "list[CardHealth]":
        from hwcfg._gpu.vendors import amd_health

        entries = [entry for entry in _core.amd_gpus(root)["gpus"] if not entry["fault"]]
        return amd_health.read(entries, entries, root)

    @classmethod
    def replay(cls, root: object) -> "list[GpuEntry]":
        return _accessible_entries(_core.amd_gpus(root))

    @classmethod
    def toolkit_version(cls, build: TorchBuild) -> str | None:
        return build.hip

    def torch_obstacle(self, build: TorchBuild, gpu: Gpu) -> Problem | None:
        if not (build.hip and build.archs):
            return super().torch_obstacle(build, gpu)
        arch = _arch_from_override(_ARCH_OVERRIDE) or gpu.arch
        # hwcfg cannot know which card ROCm matches to each HSA_OVERRIDE_GFX_VERSION_N, so it
        # assumes that any of them may apply.
        per_card = [
            _arch_from_override(name)
            for name in os.environ
            if name.startswith(f"{_ARCH_OVERRIDE}_")
        ]
        if arch is None or any(_has_kernels(build.archs, one) for one in (arch, *per_card) if one):
            return None
        card = f"{display_name(gpu)} ({arch})"
        remedy = (
            f"install a torch built for {arch}, or set {_ARCH_OVERRIDE} to a listed architecture "
            "of the same family (10.3.0 means gfx1030)"
        )
        if arch != gpu.arch:
            card = f"{display_name(gpu)} (set to {arch} by {_ARCH_OVERRIDE})"
            remedy = (
                f"unset {_ARCH_OVERRIDE}, or set it to a listed architecture of the card's family"
            )
        message = f"torch {build.version} has no kernels for {card}, only for "
        return Problem(
            id="torch-lacks-kernels", message=message + " ".join(build.archs), remedy=remedy
        )

    @classmethod
    def kernel_modules(cls, kernel: str) -> tuple[str, ...]:
        """FlashAttention 3, and version 2 after 2.8.3, get their Triton backend from aiter."""
        needs_aiter = kernel == "flash_attn3" or (
            kernel == "flash_attn2"
            and _flash_version() > _LAST_FLASH_WITH_OWN_TRITON
            and (_triton_backend_enabled() or not find_module(FLASH2_EXTENSION))
        )
        package = KERNEL_PACKAGES[kernel]
        return (package, "aiter") if needs_aiter else (package,)

    @classmethod
    def kernel_obstacle(cls, kernel: str, gpu: Gpu) -> str | None:
        arch = _arch_from_override(_ARCH_OVERRIDE) or gpu.arch
        if kernel == "block_sparse":
            return "it is written for NVIDIA GPUs only"
        if arch not in _FLASH_CDNA + _FLASH_RDNA:
            return f"it does not support {arch or 'this architecture'}"
        if kernel == "triton_block_sparse":
            build = installed_torch()
            if build and () < version_numbers(build.hip) < (6, 2):
                return f"it needs ROCm 6.2 or later, and torch is built for {build.hip}"
        if (
            kernel != "flash_attn2"
            or _triton_backend_enabled()
            or not find_module(KERNEL_PACKAGES[kernel])
        ):
            return None
        # Later releases fall back to Triton by themselves, and their extension covers RDNA.
        if _flash_version() > _LAST_FLASH_WITH_OWN_TRITON:
            return None
        if not find_module(FLASH2_EXTENSION):
            return (
                f"without its extension {FLASH2_EXTENSION} it needs {_FLASH_TRITON_VARIABLE}=TRUE"
            )
        if arch in _FLASH_RDNA:
            return f"on {arch} it needs a release after 2.8.3, or {_FLASH_TRITON_VARIABLE}=TRUE"
        return None


def _arch_from_override(variable: str) -> str | None:
    """The architecture that an override variable names: "gfx90a" for "9.0.10". None if unset."""
    numbers = version_numbers(os.environ.get(variable, "").strip())
    return "gfx{}{:x}{:x}".format(*numbers) if len(numbers) == 3 else None


def _has_kernels(targets: tuple[str, ...], arch: str) -> bool:
    names = [target.partition(":")[0] for target in targets]
    return any(name == arch or arch.startswith(_GENERIC_TARGETS.get(name, ())) for name in names)


def _triton_backend_enabled() -> bool:
    return os.environ.get(_FLASH_TRITON_VARIABLE) == "TRUE"  # the only value FlashAttention accepts


def _flash_version() -> tuple[int, ...]:
    spec = find_module(KERNEL_PACKAGES["flash_attn2"])
    source = read_constants(spec.origin) if spec and spec.origin else {}
    return version_numbers(source.get("__version__"))


def _accessible_entries(kfd: "DriverListing") -> "list[GpuEntry]":
    return [entry for entry in kfd["gpus"] if not entry["fault"]]


def _torch_rejects_masks(masks: dict[str, str]) -> bool:
    """torch raises if HIP_VISIBLE_DEVICES lists more GPUs than ROCR_VISIBLE_DEVICES."""
    return len(masks) == 2 and masks[HIP].count(",") > masks[ROCR].count(",")


def _no_access_problem(entries: "list[GpuEntry]") -> Problem:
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
