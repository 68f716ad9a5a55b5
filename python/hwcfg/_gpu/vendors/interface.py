"""The `Vendor` base class, through which the rest of hwcfg uses any vendor's GPUs."""

import os

from hwcfg import _core
from hwcfg._gpu.records import Gpu, Problem
from hwcfg._gpu.software import KERNEL_PACKAGES, find_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

    from hwcfg._gpu.card_health import CardHealth
    from hwcfg._gpu.software import TorchBuild
    from hwcfg._gpu.vendors.meter import Meter

    # What NVML, the CUDA driver or AMD's KFD reports about the machine. _core.pyi lists the keys.
    DriverListing = dict[str, Any]
    # One item of a listing's "gpus": a card, a MIG slice or an AMD partition.
    GpuEntry = dict[str, Any]

_TORCH_INSTALL_URL = "https://pytorch.org/get-started/locally/"
_MASK_ITEMS_SHOWN = 16


class Vendor:
    """One vendor's GPUs. Creating an instance queries the vendor's driver.

    Class attributes and class methods describe all of the vendor's GPUs and need no instance. A
    "mask" is an environment variable such as CUDA_VISIBLE_DEVICES. A `root` argument is a resolved
    sysroot (a capture or a folder to replay), or None for this machine.

    Attributes:
        name: The value of `Gpu.vendor`.
        device_type: torch's device type for these GPUs.
        toolkit: The toolkit that torch must be built with to use them, such as "CUDA".
        mask_variables: The masks that apply to these GPUs. Remedies recommend the first.
        supports_copies: Whether hwcfg.device can copy tensors to these GPUs.
        supports_ranks: Whether torch.distributed can give each rank one of these GPUs.
        has_health: Whether the driver is expected to report health readings.
        proof: The "module:function" that `hwcfg check` calls in a child process, with a GPU's
            index, to prove that the GPU works. None if the vendor has no such test.
        link_name: The topology matrix's label for a direct link between two of these GPUs.
        entries: Every card and slice that the driver lists, including masked and broken ones.
        visible: The entries that this process sees, in torch's order.
        gpus: A `Gpu` for each visible entry.
        reachable: Whether this process has permission to open any of the GPUs, ignoring masks.
        driver_version: The driver's version.
        limits_known: False if a per-process memory limit (`Gpu.limit_bytes`) may apply but could
            not be read.
    """

    name: str
    device_type = "cuda"
    toolkit = ""
    mask_variables: tuple[str, ...] = ()
    supports_copies = False
    supports_ranks = True
    has_health = False
    proof: str | None = None
    link_name = ""

    entries: "list[GpuEntry]"
    visible: "list[GpuEntry]"
    gpus: tuple[Gpu, ...]
    reachable = True
    driver_version: str | None = None
    limits_known = True

    # Detection

    @property
    def present(self) -> bool:
        """Whether the driver lists any GPU, visible or not."""
        return bool(self.entries or self.gpus)

    @classmethod
    def masks(cls) -> dict[str, str]:
        """The mask variables that are set, with their values, in the order that they apply."""
        return {name: os.environ[name] for name in cls.mask_variables if name in os.environ}

    @classmethod
    def apply_masks(cls, entries: "list[GpuEntry]") -> "list[GpuEntry]":
        """The entries that the masks leave visible. `entries` must be in torch's order."""
        for mask in cls.masks().values():
            entries = apply_mask(entries, mask)
        return entries

    @classmethod
    def masks_hide_all_gpus(cls) -> bool:
        """Whether a mask, such as "" or "-1", would hide every GPU on any machine."""
        return any(map(mask_selects_no_gpu, cls.masks().values()))

    @classmethod
    def is_integrated_graphics(cls, gpu: Gpu) -> bool:
        """Whether the GPU is built into a consumer CPU, whose owner may never train on it."""
        return False

    def problems(self) -> list[Problem]:
        """The reasons that cards are hidden or broken, whichever torch is installed."""
        return []

    @classmethod
    def problems_without_driver(cls) -> list[Problem]:
        """The problems when the driver is not installed, so that only the PCI bus shows cards."""
        return []

    def driver_obstacle(self) -> Problem | None:
        """A driver problem that stops every program from using the visible GPUs, or None."""
        return None

    @classmethod
    def specs(cls, number: int) -> "GpuEntry | None":
        """The entry of GPU `number`, extended with the keys of `_core.gpu_state`.

        `number` is the index that the vendor's own tool (nvidia-smi, amd-smi) shows. Returns an
        empty dict if there is no such GPU, and None if this vendor has no GPU at all.
        """
        return None

    @classmethod
    def peers(cls, root: object) -> list[tuple[str, str, int | None]] | None:
        """(PCI address, PCI address, number of links) for each pair of directly linked GPUs.

        Returns None if the links are unknown.
        """
        return None

    # Health. Subclasses implement these in separate modules, so that detection does not import
    # them.

    def read_health(self, thorough: "Collection[int] | None" = None) -> "list[CardHealth]":
        """The health of every card that responds, including cards that a mask hides.

        The slow tests run only on the GPUs whose indexes are in `thorough`, or on all visible GPUs
        if it is None.
        """
        return []

    @classmethod
    def read_health_again(cls, cards: "list[CardHealth]") -> "list[CardHealth]":
        """New readings for `cards`. This works in a process that has not listed the GPUs."""
        return []

    @classmethod
    def proof_failure(cls, answer: "dict[str, Any]") -> Problem | None:
        """The problem shown by the return value of the `proof` function, or None if it passed."""
        raise NotImplementedError

    @classmethod
    def meters(cls, *, masks: bool) -> "list[Meter]":
        """A meter for every GPU that responds, including GPUs that a mask hides.

        This process's masks apply only if `masks`. It starts neither CUDA nor a child process, so
        where only CUDA knows the order of the GPUs, their indexes are a best guess.

        Raises:
            OSError: The driver is loaded, but cannot be asked.
        """
        return []

    # Capturing and replaying a machine

    @classmethod
    def replay_health(cls, root: object) -> "list[CardHealth]":
        """The health of the cards in a sysroot. Raises ValueError if a capture is malformed."""
        return []

    def files_for_capture(self) -> dict[str, str]:
        """Extra files, as text by path, that a capture needs for `replay` or `replay_health`."""
        return {}

    @classmethod
    def replay(cls, root: object) -> "list[GpuEntry]":
        """The entries of the GPUs in a sysroot."""
        return []

    @classmethod
    def for_capture(cls, gpus: tuple[Gpu, ...]) -> "dict[str, Any]":
        """Extra top-level keys that a capture of a machine with `gpus` needs for `replay`."""
        return {}

    # Compatibility with torch and the attention kernels

    @classmethod
    def toolkit_version(cls, build: "TorchBuild") -> str | None:
        """The version of this vendor's toolkit that torch was built with."""
        return None

    def torch_obstacle(self, build: "TorchBuild", gpu: Gpu) -> Problem | None:
        """The reason that this build of torch cannot use the GPU, or None if none is known."""
        if not self.toolkit or self.toolkit_version(build):
            return None
        kind = "an XPU" if build.xpu else f"a {build.toolkit or 'CPU-only'}"
        return Problem(
            id="torch-wrong-build",
            message=f"torch {build.version} is {kind} build and cannot use {display_name(gpu)}",
            remedy=f"install a {self.toolkit} build of torch ({_TORCH_INSTALL_URL})",
        )

    @classmethod
    def kernel_modules(cls, kernel: str) -> tuple[str, ...]:
        """The modules that an attention kernel needs on these GPUs."""
        return (KERNEL_PACKAGES[kernel],)

    @classmethod
    def missing_module(cls, kernel: str) -> str | None:
        """The first of the kernel's modules that is not installed, or None."""
        return next((name for name in cls.kernel_modules(kernel) if not find_module(name)), None)

    @classmethod
    def kernel_obstacle(cls, kernel: str, gpu: Gpu) -> str | None:
        """The reason that the GPU cannot run an attention kernel even if it is installed.

        The reason is a clause such as "it needs ...". Returns None if the GPU can run the kernel.
        """
        return "it needs an NVIDIA or AMD GPU"


def display_name(gpu: Gpu) -> str:
    return gpu.name or gpu.arch or "the GPU"


def apply_mask(entries: "list[GpuEntry]", mask: str, *, rocr: bool = False) -> "list[GpuEntry]":
    """The entries that one mask leaves visible, in the mask's order.

    `rocr` selects the syntax of ROCR_VISIBLE_DEVICES instead of that of CUDA_VISIBLE_DEVICES.
    """
    uuids = tuple(entry.get("uuid") for entry in entries)
    return [entries[i] for i in _core.apply_gpu_mask(os.fsencode(mask), uuids, rocr)]


def is_uuid_mask(mask: str | None) -> bool:
    return mask is not None and mask.startswith(("GPU-", "MIG-"))


def mask_selects_no_gpu(mask: str) -> bool:
    """Whether the mask's first item is neither a UUID nor a number that could be a GPU's."""
    if is_uuid_mask(mask):
        return False
    return not _core.apply_gpu_mask(os.fsencode(mask), (None,) * 256, False)


def count_pci_devices(pci_vendor: int, classes: tuple[int, ...]) -> int | None:
    """The number of a vendor's devices in these PCI classes, or None if the bus is unreadable."""
    devices = _core.pci_devices(None, pci_vendor)
    return None if devices is None else sum(pci_class in classes for _, pci_class in devices)


def format_masks(masks: dict[str, str]) -> str:
    """Formats masks for a message. UUIDs are truncated, because people publish their reports."""

    def shortened(mask: str) -> str:
        items = [f"{item[:8]}..." if len(item) > 12 else item for item in mask.split(",")]
        if len(items) > _MASK_ITEMS_SHOWN:
            items[_MASK_ITEMS_SHOWN:] = ["..."]
        return ",".join(items)

    return " with ".join(f"{name}={shortened(mask)!r}" for name, mask in masks.items())


def all_gpus_hidden_problem(masks: dict[str, str]) -> Problem:
    return Problem(
        id="mask-hides-all",
        message=f"{format_masks(masks)} hides every GPU",
        remedy="unset it, or list GPUs that exist, once each, by number from 0 or by UUID",
    )


def driver_timeout_problem(driver: str, tool: str) -> Problem:
    return Problem(
        id="gpu-driver-unresponsive",
        message=f"The {driver} driver gave no answer in {_core.gpu_timeout():g} s "
        "(HWCFG_GPU_TIMEOUT sets the deadline), so none of its GPUs is listed",
        remedy=f"try {tool}, read the kernel's log, and reboot or drain the node",
    )
