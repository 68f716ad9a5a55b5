"""The one interface to a GPU vendor. Only the modules in this folder know which vendor is which."""

import os

from hwcfg import _core
from hwcfg._gpu.records import Gpu, Problem
from hwcfg._gpu.software import KERNEL_PACKAGES, find

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

    from hwcfg._gpu.card_health import CardHealth
    from hwcfg._gpu.software import TorchBuild

    # One source's answer, and one GPU in it; see _core.pyi.
    Listing = dict[str, Any]
    Entry = dict[str, Any]

_WHEELS = "https://pytorch.org/get-started/locally/"
_MASK_ITEMS_SHOWN = 16


class Vendor:
    """The class says what holds for all of a vendor's GPUs, and an instance asks its driver.

    Attributes:
        name: The value of `Gpu.vendor`.
        device_type: torch's name for these GPUs.
        toolkit: What torch must be built with to drive them.
        mask_variables: The variables that choose among them, the one to advise first.
        supports_copies: Whether hwcfg.device can copy to them.
        supports_ranks: Whether torch.distributed can give each rank one.
        has_health: Whether the cards tell of their health.
        proof: "module:function", which a child calls with a GPU's index to prove that it works.
        link_name: How a topology matrix labels the link between two of them.
        entries: Every card and slice that the driver lists, with no mask, broken ones too.
        visible: The entries that this process sees, in torch's order.
        gpus: A record of each of those.
        reachable: Whether this process may open any of them, whatever the masks say.
        driver_version: The driver's version.
        limits_known: False if something may set a `Gpu.limit_bytes` that could not be read.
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

    entries: "list[Entry]"
    visible: "list[Entry]"
    gpus: tuple[Gpu, ...]
    reachable = True
    driver_version: str | None = None
    limits_known = True

    # The machine

    @property
    def present(self) -> bool:
        """Whether the driver lists any GPU, visible or not."""
        return bool(self.entries or self.gpus)

    @classmethod
    def masks(cls) -> dict[str, str]:
        """The mask variables in force, in the order that they apply."""
        return {name: os.environ[name] for name in cls.mask_variables if name in os.environ}

    @classmethod
    def apply_masks(cls, entries: "list[Entry]") -> "list[Entry]":
        """What those leave of entries that are in torch's order."""
        for mask in cls.masks().values():
            entries = masked(entries, mask)
        return entries

    @classmethod
    def hides_all(cls) -> bool:
        """Whether a mask asks for no GPU at all, whatever the machine has."""
        return any(map(hides_any_machine, cls.masks().values()))

    @classmethod
    def is_integrated_graphics(cls, gpu: Gpu) -> bool:
        """Whether the GPU comes with an ordinary processor, whose owner may never train on it."""
        return False

    def shown_masks(self) -> str:
        return show_masks(self.masks())

    def problems(self) -> list[Problem]:
        """Why cards are hidden or broken, torch apart."""
        return []

    @classmethod
    def problems_without_driver(cls) -> list[Problem]:
        """The same where the driver is not installed, so that only the PCI bus shows cards."""
        return []

    def driver_obstacle(self) -> Problem | None:
        """Why no program could use the visible GPUs."""
        return None

    @classmethod
    def specs(cls, number: int) -> "Entry | None":
        """The entry of GPU `number` as the vendor's tool counts, with `_core.gpu_state`'s keys.

        Empty if there is no such GPU, and None if the vendor has none at all.
        """
        return None

    @classmethod
    def peers(cls, root: object) -> list[tuple[str, str, int | None]] | None:
        """The PCI addresses of each two GPUs with links of their own, and how many links.

        None if that is unknown. `root` is None for this machine, or a resolved sysroot.
        """
        return None

    # Health. The bodies are in modules of their own, which detection never imports.

    def read_health(self, thorough: "Collection[int] | None" = None) -> "list[CardHealth]":
        """Every card that answers, hidden too. Slow tests run on the GPUs `thorough`, or on all."""
        return []

    @classmethod
    def read_health_again(cls, cards: "list[CardHealth]") -> "list[CardHealth]":
        """Those cards as they are now, in a process that has not listed them."""
        return []

    @classmethod
    def proof_failure(cls, answer: "dict[str, Any]") -> Problem | None:
        """What an answer of `proof` says is wrong."""
        raise NotImplementedError

    # Other machines

    @classmethod
    def replay_health(cls, root: object) -> "list[CardHealth]":
        """The cards of a resolved sysroot. Raises ValueError if a capture is malformed."""
        return []

    def health_for_capture(self) -> dict[str, str]:
        """The files that `replay_health` needs beside the machine's own."""
        return {}

    @classmethod
    def replay(cls, root: object) -> "list[Entry]":
        """The GPUs that a resolved sysroot shows."""
        return []

    @classmethod
    def for_capture(cls, gpus: tuple[Gpu, ...]) -> "dict[str, Any]":
        """What `replay` needs beside a capture's files, given the machine's GPUs."""
        return {}

    # Software

    @classmethod
    def toolkit_of(cls, build: "TorchBuild") -> str | None:
        """The version of this vendor's toolkit that torch was built with."""
        return None

    def torch_obstacle(self, build: "TorchBuild", gpu: Gpu) -> Problem | None:
        """Why this torch cannot drive the GPU; None if nothing says that it cannot."""
        if not self.toolkit or self.toolkit_of(build):
            return None
        kind = "an XPU" if build.xpu else f"a {build.toolkit or 'CPU-only'}"
        return Problem(
            id="torch-wrong-build",
            message=f"torch {build.version} is {kind} build and cannot use {name_of(gpu)}",
            remedy=f"install a {self.toolkit} build of torch ({_WHEELS})",
        )

    @classmethod
    def kernel_modules(cls, kernel: str) -> tuple[str, ...]:
        """The modules that an attention kernel needs on these GPUs."""
        return (KERNEL_PACKAGES[kernel],)

    @classmethod
    def missing_module(cls, kernel: str) -> str | None:
        """The first of those that is not installed."""
        return next((name for name in cls.kernel_modules(kernel) if not find(name)), None)

    @classmethod
    def kernel_obstacle(cls, kernel: str, gpu: Gpu) -> str | None:
        """Why the GPU cannot run the kernel even with its modules, as a clause: "it needs ..."."""
        return "it needs an NVIDIA or AMD GPU"


def name_of(gpu: Gpu) -> str:
    return gpu.name or gpu.arch or "the GPU"


def masked(entries: "list[Entry]", mask: str, *, rocr: bool = False) -> "list[Entry]":
    """The entries that a mask leaves, in its order."""
    uuids = tuple(entry.get("uuid") for entry in entries)
    return [entries[i] for i in _core.apply_gpu_mask(os.fsencode(mask), uuids, rocr)]


def names_uuids(mask: str | None) -> bool:
    return mask is not None and mask.startswith(("GPU-", "MIG-"))


def hides_any_machine(mask: str) -> bool:
    """Whether the mask's first item is neither a UUID nor a number that could be a GPU's."""
    if names_uuids(mask):
        return False
    return not _core.apply_gpu_mask(os.fsencode(mask), (None,) * 256, False)


def count_on_bus(pci_vendor: int, classes: tuple[int, ...]) -> int | None:
    """A vendor's devices of these PCI classes; None if the bus cannot be listed."""
    devices = _core.pci_devices(None, pci_vendor)
    return None if devices is None else sum(kind in classes for _, kind in devices)


def show_masks(masks: dict[str, str]) -> str:
    """UUIDs are cut short, as problems go into reports that people publish."""

    def shortened(mask: str) -> str:
        items = [f"{item[:8]}..." if len(item) > 12 else item for item in mask.split(",")]
        return ",".join(items[:_MASK_ITEMS_SHOWN] + ["..."] * (len(items) > _MASK_ITEMS_SHOWN))

    return " with ".join(f"{name}={shortened(mask)!r}" for name, mask in masks.items())


def all_hidden(masks: dict[str, str]) -> Problem:
    return Problem(
        id="mask-hides-all",
        message=f"{show_masks(masks)} hides every GPU",
        remedy="unset it, or list GPUs that exist, once each, by number from 0 or by UUID",
    )


def unresponsive(driver: str, tool: str) -> Problem:
    return Problem(
        id="gpu-driver-unresponsive",
        message=f"The {driver} driver gave no answer in {_core.gpu_timeout():g} s "
        "(HWCFG_GPU_TIMEOUT sets the deadline), so none of its GPUs is listed",
        remedy=f"try {tool}, read the kernel's log, and reboot or drain the node",
    )
