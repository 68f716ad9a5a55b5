"""Turns errors from NVML and the CUDA driver into problems. A healthy job never imports this."""

import os

from hwcfg import _core
from hwcfg._gpu.records import Problem
from hwcfg._gpu.vendors.interface import (
    all_gpus_hidden_problem,
    count_pci_devices,
    driver_timeout_problem,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import DriverListing, GpuEntry

_PCI_VENDOR = 0x10DE
_GPU_CLASSES = (0x0300, 0x0302)  # VGA and 3D controllers
_CHECK_DRIVER_REMEDY = "check the driver with nvidia-smi and the kernel's log"

_MISMATCH = Problem(
    id="driver-mismatch",
    message="The NVIDIA kernel driver and its libraries are of different versions (driver/library "
    "version mismatch), as after an update",
    remedy="reboot, or reload the nvidia kernel modules",
)
_NO_DRIVER = Problem(
    id="driver-not-loaded",
    message="This machine has an NVIDIA GPU but its driver is not loaded",
    remedy="install the driver or run 'modprobe nvidia', and under WSL2 remove the distribution's "
    "NVIDIA driver packages",
)
_CUDA_FAULTS = {
    "version-mismatch": _MISMATCH,
    "no-library": Problem(
        id="cuda-library-missing",
        message="NVML lists the GPUs, but the CUDA driver's library (libcuda.so.1, or nvcuda.dll) "
        "is not found",
        remedy="give the container the 'compute' capability "
        "(NVIDIA_DRIVER_CAPABILITIES=compute,utility), or install the driver's CUDA library",
    ),
    "stub-library": Problem(
        id="cuda-library-stub",
        message="libcuda.so.1 is the toolkit's stub",
        remedy="take its stubs folder off the library path",
    ),
    "not-ready": Problem(
        id="cuda-not-ready",
        message="CUDA cannot start because the system is not ready (error {code})",
        remedy="on a machine with NVSwitch, start the fabric manager (the nvidia-fabricmanager "
        "service) of the driver's version",
    ),
    "compat-unsupported": Problem(
        id="cuda-compat-unsupported",
        message="CUDA cannot start because a forward-compatibility library is loaded on a GPU that "
        "does not support it (error {code})",
        remedy="take cuda-compat off the library path, or update the driver",
    ),
    "no-device": Problem(
        id="cuda-finds-no-gpu",
        message="The CUDA driver finds none of the GPUs that NVML lists",
        remedy="check that the nvidia_uvm module is loaded and that /dev/nvidia-uvm may be opened",
    ),
    "no-answer": Problem(
        id="gpu-driver-unresponsive",
        message="The child process that asks the CUDA driver for its GPUs {failure}, so no GPU "
        "can be used",
        remedy=_CHECK_DRIVER_REMEDY,
    ),
    "not-asked": Problem(
        id="gpu-order-unconfirmed",
        message="The child process that asks the CUDA driver for its GPUs {failure}, so their "
        "number and order are unconfirmed",
        remedy="let this program start Python, or set CUDA_DEVICE_ORDER=PCI_BUS_ID, which makes "
        "the child process unnecessary unless MIG is on",
    ),
    "other": Problem(
        id="cuda-cannot-start",
        message="CUDA cannot start (error {code})",
        remedy=f"{_CHECK_DRIVER_REMEDY}, and reboot if a GPU has failed",
    ),
}


def cuda_driver_problem(answer: "DriverListing") -> Problem:
    """The problem for a result from the CUDA driver whose "fault" is set."""
    problem = _CUDA_FAULTS[answer["fault"]]
    return problem._replace(message=problem.message.format_map(answer))


def find(
    nvml: "DriverListing", driver: "DriverListing | None", visible_count: int, masks: dict[str, str]
) -> list[Problem]:
    """Every reason that NVIDIA's cards are hidden or broken.

    `driver` is the CUDA driver's listing, or None if the driver was not asked. `visible_count` is
    the number of GPUs that this process sees.
    """
    entries = nvml["gpus"]
    found = [_broken_card_problem(entry) for entry in entries if entry["fault"]]
    fault = driver and driver["fault"]
    # Build machines have the stub library and no GPU, and "no-device" usually just means that a
    # mask hides the GPUs.
    harmless = ("no-device",) if entries else ("no-device", "stub-library", "no-library")
    if driver and fault and fault not in harmless:
        return [*found, cuda_driver_problem(driver)]
    if entries:
        return found + _hidden_card_problems(entries, visible_count, masks)
    if visible_count:
        return []
    if nvml["fault"] == "no-library" and masks and not _core.cuda_driver_fault():
        return [] if fault == "stub-library" else [all_gpus_hidden_problem(masks)]
    return empty_listing_problems(nvml)


def _broken_card_problem(entry: "GpuEntry") -> Problem:
    card = f"NVIDIA GPU {entry['number']} (nvidia-smi's index)"
    if entry["fault"] == "forbidden":
        return Problem(
            id="gpu-forbidden",
            message=f"This process has no permission to use {card}",
            remedy="ask the scheduler or container for it, or check the permissions of "
            "/dev/nvidia*",
            card=entry["number"],
        )
    state = "is lost (it has fallen off the bus)" if entry["fault"] == "lost" else "does not answer"
    return Problem(
        id="gpu-lost",
        message=f"{card} {state}, NVML error {entry['error']}",
        remedy="look for Xid errors in the kernel's log, and reset the GPU or reboot",
        card=entry["number"],
    )


def empty_listing_problems(nvml: "DriverListing") -> list[Problem]:
    """The problems when NVML lists no card.

    Clusters install NVIDIA's libraries on nodes with no GPU too, so most errors count as a problem
    only if the PCI bus shows a GPU.
    """
    fault = nvml["fault"]
    if fault == "timed-out":
        return [driver_timeout_problem("NVIDIA", "nvidia-smi")]
    if fault == "version-mismatch":
        return [_MISMATCH]
    on_bus = count_pci_devices(_PCI_VENDOR, _GPU_CLASSES)
    if fault == "no-driver":
        # WSL2 shows its GPU as a Microsoft device, and a Jetson's is not on the bus.
        off_bus = _core.has_dxg(None) or os.path.exists("/etc/nv_tegra_release")
        return [_NO_DRIVER] if on_bus != 0 or off_bus else []
    if fault not in (None, "no-library"):
        message = f"NVML cannot start (error {nvml['code']})"
        remedy = (
            "check the driver with nvidia-smi and the permissions of /dev/nvidia*, and restart a "
            "container that has lost its GPUs"
        )
        return [Problem(id="nvml-cannot-start", message=message, remedy=remedy)]
    if not on_bus:
        return []
    cause = "the NVIDIA driver's libraries are not found" if fault else "NVML lists none"
    gpus = "1 NVIDIA GPU" if on_bus == 1 else f"{on_bus} NVIDIA GPUs"
    message = f"The PCI bus has {gpus} but {cause}"
    remedy = (
        "install the driver, or ask the scheduler or container for GPUs (docker run --gpus all)"
    )
    return [Problem(id="gpu-not-offered", message=message, remedy=remedy)]


def _hidden_card_problems(
    entries: "list[GpuEntry]", visible_count: int, masks: dict[str, str]
) -> list[Problem]:
    offered = [entry for entry in entries if not entry["fault"] and not entry["mig_mode"]]
    sliced = {entry["number"] for entry in entries if entry["mig"]}
    found = [
        Problem(
            id="mig-without-slices",
            message=f"NVIDIA GPU {entry['number']} (nvidia-smi's index) is in MIG mode and has "
            "no slices",
            remedy="create one with 'nvidia-smi mig -cgi PROFILE -C', or turn MIG off",
            card=entry["number"],
        )
        for entry in entries
        if entry["mig_mode"] and entry["number"] not in sliced and not (masks and visible_count)
    ]
    if offered and not visible_count:
        found.append(all_gpus_hidden_problem(masks) if masks else _CUDA_FAULTS["no-device"])
    elif sliced and not masks and visible_count < len(offered):
        message = (
            f"With MIG on, CUDA shows a process {visible_count} of the {len(offered)} slices "
            "and cards on this machine"
        )
        remedy = (
            "give each process its own in CUDA_VISIBLE_DEVICES ('nvidia-smi -L' lists them), or "
            "turn MIG off"
        )
        found.append(Problem(id="mig-hides-slices", message=message, remedy=remedy))
    elif (
        not masks
        and visible_count < len(offered)
        and not any(entry["mig_mode"] for entry in entries)
    ):
        message = (
            f"The CUDA driver finds only {visible_count} of the {len(offered)} GPUs that NVML lists"
        )
        found.append(Problem(id="cuda-misses-gpu", message=message, remedy=_CHECK_DRIVER_REMEDY))
    return found
