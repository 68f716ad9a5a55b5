"""NVIDIA's GPUs as CUDA would list them.

NVML is enough when it determines CUDA's list for certain. Otherwise a child process asks the CUDA
driver.
"""

import os

from hwcfg import _core
from hwcfg._gpu.records import Gpu, Problem, from_shareable, make_gpus, shareable
from hwcfg._gpu.software import FLASH2_EXTENSION, KERNEL_PACKAGES, version_numbers
from hwcfg._gpu.vendors.interface import Vendor, apply_mask, display_name, is_uuid_mask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

    from hwcfg._gpu.card_health import CardHealth
    from hwcfg._gpu.software import TorchBuild
    from hwcfg._gpu.vendors.interface import DriverListing, GpuEntry
    from hwcfg._gpu.vendors.meter import Meter

MASK = "CUDA_VISIBLE_DEVICES"
NVML_LIBRARIES = _core.nvml_libraries()
_NO_NVML: "DriverListing" = {
    "fault": "no-library",
    "gpus": [],
    "driver_version": None,
    "cuda_version": None,
}

# For each major version of CUDA: the oldest driver that runs it, and the oldest compute capability
# that it compiles for. From the CUDA Toolkit's release notes up to 13.0 (August 2025).
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_OLDEST_CARD = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
# For each major compute capability, the first CUDA version that compiles for it.
_FIRST_CUDA = {8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}
# A Jetson runs only binaries built for it, and no other card runs those. The exception is that from
# CUDA 13.2 on, Xavier and Orin also run other cards' binaries. From DEVICE_REQUIREMENT in torch
# 2.14.1 (September 2026).
_JETSONS = (53, 62, 72, 87, 110)
_JETSONS_SINCE_CUDA_13_2 = (53, 62, 110)
_RENAMED_ARCHS = {101: 110}


class Nvidia(Vendor):
    name = "nvidia"
    toolkit = "CUDA"
    mask_variables = (MASK,)
    supports_copies = True
    has_health = True
    proof = "hwcfg._core:cuda_prove"
    link_name = "NV"

    def __init__(self) -> None:
        self._nvml = ask_nvml()
        self._driver: DriverListing | None = None  # the CUDA driver's answer, if it was asked
        self.entries = self._nvml["gpus"]
        self.driver_version = self._nvml["driver_version"]
        self.visible = [_with_host_memory(entry) for entry in self._visible_in_cuda_order()]
        self.gpus = self._with_mps_limits(make_gpus(self.name, self.visible))

    def _with_mps_limits(self, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        setting = os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "")
        path = f"{os.environ.get('CUDA_MPS_PIPE_DIRECTORY') or '/tmp/nvidia-mps'}/control"
        pipe = path if os.path.exists(path) else None
        if not (gpus and (setting or pipe)):
            return gpus
        from hwcfg._gpu.vendors import mps

        self.limits_known = not pipe or all(mps.daemon_answers(pipe, gpu) for gpu in gpus)
        return tuple(mps.with_memory_limit(gpu, setting, pipe) for gpu in gpus)

    def _visible_in_cuda_order(self) -> "list[GpuEntry]":
        mask = os.environ.get(MASK)
        nvml_is_enough = self.masks_hide_all_gpus() or _nvml_suffices(self._nvml, mask)
        if not nvml_is_enough and _core.cuda_driver_fault() is None:
            from hwcfg._gpu.vendors import cuda_driver

            self._driver = cuda_driver.list_gpus(self._nvml)
            if not self._driver["failure"]:
                return [
                    cuda_driver.merge_with_nvml(entry, self.entries)
                    for entry in self._driver["gpus"]
                ]
        return _predict_cuda_listing(self._nvml, mask)

    def problems(self) -> list[Problem]:
        from hwcfg._gpu.vendors import nvidia_problems

        return nvidia_problems.find(self._nvml, self._driver, len(self.gpus), self.masks())

    @classmethod
    def problems_without_driver(cls) -> list[Problem]:
        from hwcfg._gpu.vendors import nvidia_problems

        return nvidia_problems.empty_listing_problems(_NO_NVML)

    def driver_obstacle(self) -> Problem | None:
        answer = self._driver or {"fault": _core.cuda_driver_fault()}
        if answer["fault"] in (None, "not-asked"):
            return None
        from hwcfg._gpu.vendors import nvidia_problems

        return nvidia_problems.cuda_driver_problem(answer)

    @classmethod
    def specs(cls, number: int) -> "GpuEntry | None":
        cards = _working_cards(ask_nvml())
        for card in cards:
            if card["number"] == number:
                return _with_host_memory(card) | _core.gpu_state(None, False, number)
        return {} if cards else None

    @classmethod
    def peers(cls, root: object) -> list[tuple[str, str, int | None]] | None:
        return _core.nvlink_peers() if root is None else getattr(root, "nvlinks", None)

    def read_health(self, thorough: "Collection[int] | None" = None) -> "list[CardHealth]":
        from hwcfg._gpu.vendors import nvidia_health

        return nvidia_health.read(self, thorough) if self.entries else []

    @classmethod
    def read_health_again(cls, cards: "list[CardHealth]") -> "list[CardHealth]":
        from hwcfg._gpu.vendors import nvidia_health

        return nvidia_health.read_again(cards, nvml_works=not ask_nvml()["fault"])

    @classmethod
    def proof_failure(cls, answer: "dict[str, Any]") -> Problem | None:
        from hwcfg._gpu.vendors import nvidia_health

        return nvidia_health.proof_problem(answer)

    @classmethod
    def meters(cls, *, masks: bool) -> "list[Meter]":
        from hwcfg._gpu.vendors import nvidia_usage

        nvml = ask_nvml()
        if nvml["fault"] not in (None, "no-library", "no-driver", "forbidden"):
            raise OSError(f"NVML did not start (error {nvml['code']}, {nvml['fault']})")
        visible = _predict_cuda_listing(nvml, os.environ.get(MASK) if masks else None)
        return nvidia_usage.meters(nvml["gpus"], visible)

    @classmethod
    def replay_health(cls, root: object) -> "list[CardHealth]":
        from hwcfg._gpu.vendors import nvidia_health

        return nvidia_health.replay(root)

    def files_for_capture(self) -> dict[str, str]:
        from hwcfg._gpu.vendors import nvidia_health

        return nvidia_health.for_capture(self.read_health())

    @classmethod
    def replay(cls, root: object) -> "list[GpuEntry]":
        stored = getattr(root, "nvidia_gpus", ())
        try:
            return [from_shareable(gpu) for gpu in stored]
        except ValueError as error:
            raise ValueError(f"sysroot is not a file from 'hwcfg capture': {error}") from None

    @classmethod
    def for_capture(cls, gpus: tuple[Gpu, ...]) -> "dict[str, Any]":
        """These GPUs are read from libraries rather than files, so a capture stores the results."""
        own = [shareable(gpu) for gpu in gpus if gpu.vendor == cls.name]
        return {"nvidia_gpus": own, "nvlinks": cls.peers(None)}

    @classmethod
    def toolkit_version(cls, build: "TorchBuild") -> str | None:
        return build.cuda

    def torch_obstacle(self, build: "TorchBuild", gpu: Gpu) -> Problem | None:
        cuda = version_numbers(build.cuda)
        if len(cuda) < 2:
            return super().torch_obstacle(build, gpu)
        if self._driver_too_old(cuda[0]):
            oldest = _OLDEST_DRIVER.get(cuda[0])
            wanted = f"{oldest} or later" if oldest else "a newer one"
            return self._old_driver_problem(build, wanted)
        capability = gpu.compute_capability
        if capability is None:
            return None
        if build.archs is None:
            return None if _toolkit_covers(cuda, capability) else _no_kernels_problem(build, gpu)
        runnable = [arch for arch in build.archs if runs_code(capability, arch, cuda)]
        if not runnable:
            return _no_kernels_problem(build, gpu)
        # A driver runs the binaries of a later minor version of CUDA, but cannot compile its PTX.
        only_ptx = all(arch.startswith("compute_") for arch in runnable)
        if only_ptx and 0 < self._driver_cuda_version() < 1000 * cuda[0] + 10 * cuda[1]:
            return self._old_driver_problem(build, f"one for CUDA {build.cuda}")
        return None

    def _driver_cuda_version(self) -> int:
        """The newest CUDA that the driver runs, as 1000 * major + 10 * minor, or 0 if unknown.

        This is the version that the driver itself reports, so it accounts for cuda-compat.
        """
        return self._nvml["cuda_version"] or (self._driver or {}).get("cuda_version") or 0

    def _old_driver_problem(self, build: "TorchBuild", wanted: str) -> Problem:
        return Problem(
            id="driver-too-old",
            message=f"torch {build.version} is built for CUDA {build.cuda}, which is too new for "
            f"the NVIDIA driver {self.driver_version or 'in use'}",
            remedy=f"update the driver to {wanted}, or install a torch built for an older CUDA",
        )

    def _driver_too_old(self, cuda_major: int) -> bool:
        """Only major versions are compared: a driver runs every minor version of its CUDA."""
        if newest := self._driver_cuda_version():
            return newest // 1000 < cuda_major
        driver = version_numbers(self.driver_version)
        return bool(driver) and driver[0] < _OLDEST_DRIVER.get(cuda_major, 0)

    @classmethod
    def kernel_modules(cls, kernel: str) -> tuple[str, ...]:
        package = KERNEL_PACKAGES[kernel]
        return (package, FLASH2_EXTENSION) if kernel == "flash_attn2" else (package,)

    @classmethod
    def kernel_obstacle(cls, kernel: str, gpu: Gpu) -> str | None:
        capability = gpu.compute_capability or (0, 0)
        if kernel == "flash_attn3":
            runs, needed = (8, 0) <= capability <= (9, 0), "8.x or 9.0"
        else:
            runs, needed = capability >= (8, 0), "8.0 or later"
        if runs:
            return None
        if gpu.compute_capability is None:
            return f"it needs compute capability {needed}, and this GPU's is unknown"
        major, minor = capability
        return f"it needs compute capability {needed}, and this GPU has {major}.{minor}"


def runs_code(capability: tuple[int, int], arch: str, cuda: tuple[int, ...]) -> bool:
    """Whether a card can run code compiled for `arch`, such as "sm_90a" or "compute_120"."""
    kind, _, target = arch.partition("_")
    digits = target.rstrip("af")
    if not digits.isdecimal():
        return False
    card, code = 10 * capability[0] + capability[1], int(digits)
    card, code = _RENAMED_ARCHS.get(card, card), _RENAMED_ARCHS.get(code, code)
    if card == code or target.endswith("a"):
        return card == code
    if kind == "compute" and not target.endswith("f"):
        return card > code
    jetsons = _JETSONS_SINCE_CUDA_13_2 if cuda >= (13, 2) else _JETSONS
    return card // 10 == code // 10 and card > code and card not in jetsons and code not in _JETSONS


def _oldest_card(cuda: tuple[int, ...]) -> tuple[int, int]:
    return _OLDEST_CARD.get(min(cuda[0], max(_OLDEST_CARD)), (0, 0))


def _first_cuda(capability: tuple[int, int]) -> tuple[int, int]:
    return _FIRST_CUDA.get(min(capability[0], max(_FIRST_CUDA)), (0, 0))


def _toolkit_covers(cuda: tuple[int, ...], capability: tuple[int, int]) -> bool:
    return capability >= _oldest_card(cuda) and cuda >= _first_cuda(capability)


def _no_kernels_problem(build: "TorchBuild", gpu: Gpu) -> Problem:
    cuda, capability = version_numbers(build.cuda), gpu.compute_capability or (0, 0)
    card, first = f"{display_name(gpu)} ({gpu.arch})", _first_cuda(capability)
    wanted = f"a torch built for {gpu.arch}, or build one with that in TORCH_CUDA_ARCH_LIST"
    if 10 * capability[0] + capability[1] in _JETSONS:
        wanted = "the torch that NVIDIA builds for this Jetson's JetPack"
    elif cuda < first:
        wanted = f"a torch built for CUDA {first[0]}.{first[1]} or later"
    elif capability < _OLDEST_CARD[13] and (cuda > (12, 6) or capability < _oldest_card(cuda)):
        card = f"a card as old as {card}"
        wanted = f"a torch built for CUDA {'12.6' if capability >= _OLDEST_CARD[12] else '10.2'}"
    only = f", only for {' '.join(build.archs)}" if build.archs else ""
    return Problem(
        id="torch-lacks-kernels",
        message=f"torch {build.version} is built for CUDA {build.cuda} and has no kernels for "
        f"{card}{only}",
        remedy=f"install {wanted}",
    )


def ask_nvml() -> "DriverListing":
    """The listing from the first NVML library that starts or hangs, or else the first error."""
    failure = _NO_NVML
    for library in NVML_LIBRARIES:
        listing = _core.nvml_gpus(library)
        if listing["fault"] in (None, "timed-out"):
            return listing
        if failure["fault"] == "no-library":
            failure = listing
    return failure


def _working_cards(nvml: "DriverListing") -> "list[GpuEntry]":
    """The physical cards that respond, without their MIG slices."""
    return [entry for entry in nvml["gpus"] if not entry["fault"] and not entry["mig"]]


def _ordered_by_pci_bus() -> bool:
    return os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"


def _nvml_suffices(nvml: "DriverListing", mask: str | None) -> bool:
    """Whether NVML's listing determines which GPUs CUDA would show, and in which order."""
    if nvml["fault"]:
        # If the kernel module is missing, mismatched or hung, CUDA would fail in the same way.
        return nvml["fault"] in ("no-driver", "version-mismatch", "timed-out")
    for entry in nvml["gpus"]:
        # CUDA always skips a card that the process may not open. With a lost card, it may either
        # skip the card or fail altogether.
        if entry["fault"] not in (None, "forbidden") or entry["mig_mode"]:
            return False
    cards = _working_cards(nvml)
    for card in cards:
        if not card["arch"] or not (card["unified_memory"] or card["total_bytes"]):
            return False
    if mask is not None and is_uuid_mask(mask):
        return mask.startswith("GPU-") and all(card["uuid"] for card in cards)
    models = {(card["name"], card["arch"], card["device_id"]) for card in cards}
    return len(models) < 2 or _ordered_by_pci_bus()


def _predict_cuda_listing(nvml: "DriverListing", mask: str | None) -> "list[GpuEntry]":
    """The entries that CUDA would show, worked out from NVML's listing.

    This is exact if `_nvml_suffices`. Otherwise it is a best guess, for when the CUDA driver gave
    no answer.
    """
    entries = _working_cards(nvml)
    if all(card["pci_bus_id"] for card in entries):
        entries.sort(key=lambda card: card["pci_bus_id"].zfill(16))
    if not _ordered_by_pci_bus() and len({card["name"] for card in entries}) > 1:
        entries.sort(key=_likely_speed, reverse=True)
    slices = [entry for entry in nvml["gpus"] if entry["mig"]]
    if mask is not None:
        entries = apply_mask(slices if mask.startswith("MIG-") else entries, mask)
    # Every driver version exposes the first MIG slice, and most expose no other device with it.
    for entry in entries:
        for mig_slice in slices:
            if mig_slice is entry or (entry["mig_mode"] and mig_slice["number"] == entry["number"]):
                return [mig_slice]
    return [entry for entry in entries if not entry["mig_mode"]]


def _likely_speed(card: "GpuEntry") -> tuple[tuple[int, int], int]:
    return card["compute_capability"] or (0, 0), card["total_bytes"] or 0


def _with_host_memory(entry: "GpuEntry") -> "GpuEntry":
    """Gives an integrated GPU the host's RAM as its memory, and leaves other entries unchanged."""
    # A GPU for which NVML reports no memory is assumed to be integrated, unless the CUDA driver
    # has said that it is not.
    if entry["unified_memory"] or (entry["unified_memory"] is None and not entry["total_bytes"]):
        host = _core.memory(None)
        sizes = {"total_bytes": host.total_bytes, "free_bytes": host.available_bytes}
        return {**entry, **sizes, "unified_memory": True}
    return entry
