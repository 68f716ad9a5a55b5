"""What the answers of NVML and the CUDA driver say is wrong. A healthy job never imports this."""

import os

from hwcfg import _core
from hwcfg._gpu.records import Problem
from hwcfg._gpu.vendors.interface import all_hidden, count_on_bus, unresponsive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import Entry, Listing

_PCI_VENDOR = 0x10DE
_GPU_CLASSES = (0x0300, 0x0302)  # VGA and 3D controllers
_LOOK = "check the driver with nvidia-smi and the kernel's log"

_MISMATCH = Problem(
    id="driver-mismatch",
    message="The NVIDIA kernel driver and its libraries are of different versions (driver/library "
    "version mismatch), as after an update",
    remedy="reboot, or reload the nvidia kernel modules",
)
_NO_DRIVER = Problem(
    id="driver-not-loaded",
    message="An NVIDIA GPU is here but its driver is not loaded",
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
        remedy=_LOOK,
    ),
    "not-asked": Problem(
        id="gpu-order-unconfirmed",
        message="The child process that asks the CUDA driver for its GPUs {failure}, so their "
        "number and order are unconfirmed",
        remedy="let this program start Python, or set CUDA_DEVICE_ORDER=PCI_BUS_ID, with which "
        "whole cards need no child",
    ),
    "other": Problem(
        id="cuda-cannot-start",
        message="CUDA cannot start (error {code})",
        remedy=f"{_LOOK}, and reboot if a GPU has failed",
    ),
}


def of_cuda(answer: "Listing") -> Problem:
    """The problem for an answer of the CUDA driver that has a fault."""
    problem = _CUDA_FAULTS[answer["fault"]]
    return problem._replace(message=problem.message.format_map(answer))


def find(
    nvml: "Listing", driver: "Listing | None", visible: int, masks: dict[str, str]
) -> list[Problem]:
    """`driver` is the CUDA driver's answer if it was asked, and `visible` the GPUs' number."""
    entries = nvml["gpus"]
    found = [_broken_card(entry) for entry in entries if entry["fault"]]
    fault = driver and driver["fault"]
    # Build machines have the stub and no GPU, and a mask is the usual reason for no device.
    harmless = ("no-device",) if entries else ("no-device", "stub-library", "no-library")
    if driver and fault and fault not in harmless:
        return [*found, of_cuda(driver)]
    if entries:
        return found + _hidden_cards(entries, visible, masks)
    if visible:
        return []
    if nvml["fault"] == "no-library" and masks and not _core.cuda_driver_fault():
        return [] if fault == "stub-library" else [all_hidden(masks)]
    return no_card_listed(nvml)


def _broken_card(entry: "Entry") -> Problem:
    card = f"NVIDIA GPU {entry['number']} (as nvidia-smi counts)"
    if entry["fault"] == "forbidden":
        return Problem(
            id="gpu-forbidden",
            message=f"{card} is forbidden to this process",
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


def no_card_listed(nvml: "Listing") -> list[Problem]:
    """Clusters install the libraries on nodes with no GPU too, so the PCI bus decides."""
    fault = nvml["fault"]
    if fault == "timed-out":
        return [unresponsive("NVIDIA", "nvidia-smi")]
    if fault == "version-mismatch":
        return [_MISMATCH]
    on_bus = count_on_bus(_PCI_VENDOR, _GPU_CLASSES)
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
    cause = "the NVIDIA driver's libraries are not found" if fault else "none is available here"
    message = f"The PCI bus has {on_bus} NVIDIA GPU{'s' * (on_bus > 1)} but {cause}"
    remedy = (
        "install the driver, or ask the scheduler or container for GPUs (docker run --gpus all)"
    )
    return [Problem(id="gpu-not-offered", message=message, remedy=remedy)]


def _hidden_cards(entries: "list[Entry]", visible: int, masks: dict[str, str]) -> list[Problem]:
    offered = [entry for entry in entries if not entry["fault"] and not entry["mig_mode"]]
    sliced = {entry["number"] for entry in entries if entry["mig"]}
    found = [
        Problem(
            id="mig-without-slices",
            message=f"NVIDIA GPU {entry['number']} (as nvidia-smi counts) is in MIG mode and has "
            "no slices",
            remedy="create one with 'nvidia-smi mig -cgi PROFILE -C', or turn MIG off",
            card=entry["number"],
        )
        for entry in entries
        if entry["mig_mode"] and entry["number"] not in sliced and not (masks and visible)
    ]
    if offered and not visible:
        found.append(all_hidden(masks) if masks else _CUDA_FAULTS["no-device"])
    elif sliced and not masks and visible < len(offered):
        message = (
            f"With MIG on, CUDA shows a process {visible} of the {len(offered)} slices and cards "
            "here"
        )
        remedy = (
            "give each process its own in CUDA_VISIBLE_DEVICES ('nvidia-smi -L' lists them), or "
            "turn MIG off"
        )
        found.append(Problem(id="mig-hides-slices", message=message, remedy=remedy))
    elif not masks and visible < len(offered) and not any(entry["mig_mode"] for entry in entries):
        message = f"The CUDA driver finds only {visible} of the {len(offered)} GPUs that NVML lists"
        found.append(Problem(id="cuda-misses-gpu", message=message, remedy=_LOOK))
    return found
