"""Why GPUs are hidden or unusable, in sentences that end with the remedy."""

import os
from collections.abc import Iterator

from hwcfg import _core
from hwcfg._base.arguments import whole_number
from hwcfg._base.errors import DeviceError
from hwcfg._gpu import NO_LIBRARY, Gpu, Survey, amd, drivable, nvidia, torch_build

_NVML_GPU_LOST = 15
_CUDA_STUB, _CUDA_NO_DEVICE = 34, 100
_ABSENT = 1  # hw_status

_MISMATCH = (
    "The NVIDIA kernel driver and its libraries are of different versions (driver/library version "
    "mismatch), as after an update; reboot, or reload the nvidia kernel modules."
)
_NO_DRIVER = (
    "An NVIDIA GPU is here but its driver is not loaded; install the driver or run 'modprobe "
    "nvidia', and under WSL2 remove the distribution's NVIDIA driver packages."
)
_CUDA_ERRORS = {
    802: "CUDA cannot start because the system is not ready (error 802); on a machine with "
    "NVSwitch, start the nvidia-fabricmanager service of the driver's version.",
    803: _MISMATCH,
    804: "CUDA cannot start because a forward-compatibility library is loaded on a GPU that does "
    "not support it (error 804); take cuda-compat off the library path, or update the driver.",
}


def explain(survey: Survey) -> tuple[str, ...]:
    vendor = survey.gpus[0].vendor if survey.gpus else None
    sentences = [
        *(_nvidia(survey) if vendor != "amd" or not survey.nvml["gpus"] else ()),
        *(_amd(survey) if vendor == "amd" or not (vendor or survey.nvml["gpus"]) else ()),
        *_torch(survey),
    ]
    return tuple(dict.fromkeys(sentences))


def require(n: int) -> tuple[Gpu, ...]:
    n = whole_number("n", n, minimum=0)
    survey = Survey()
    good = drivable(survey)
    if len(good) >= n:
        return good
    reasons = explain(survey) or _plain_shortage(survey)
    needed = "1 GPU is" if n == 1 else f"{n} GPUs are"
    raise DeviceError(
        f"{needed} required and {len(good) or 'none'} can be used. {' '.join(reasons)}"
    )


def _plain_shortage(survey: Survey) -> tuple[str]:
    if not survey.gpus:
        return ("No GPU was found on this machine.",)
    if survey.gpus[0].vendor == "amd":
        masks, present = amd.masks(), survey.kfd["gpus"]
    else:
        masks, present = _nvidia_mask(), survey.nvml["gpus"]
    if masks and len(present) > len(survey.gpus):
        return (f"{_show(masks)} hides the others.",)
    return ("No others are available to this process.",)


def _nvidia_mask() -> dict[str, str]:
    return {nvidia.MASK: os.environ[nvidia.MASK]} if nvidia.MASK in os.environ else {}


def _show(masks: dict[str, str]) -> str:
    """UUIDs are cut short, as these sentences go into reports that people publish."""

    def shortened(mask: str) -> str:
        items = [f"{item[:8]}..." if len(item) > 12 else item for item in mask.split(",")]
        return ",".join(items[:16] + ["..."] * (len(items) > 16))

    return " with ".join(f"{name}={shortened(mask)!r}" for name, mask in masks.items())


def _all_hidden(masks: dict[str, str]) -> str:
    return (
        f"{_show(masks)} hides every GPU; unset it, or list GPUs that exist, once each, "
        "by number from 0 or by UUID."
    )


def _nvidia(survey: Survey) -> Iterator[str]:
    nvml, driver = survey.nvml, survey.driver
    seen = any(gpu.vendor == "nvidia" for gpu in survey.gpus)
    for entry in nvml["gpus"]:
        if entry["error"]:
            yield _broken_card(entry["number"], entry["error"])

    if driver and driver["failure"]:
        outcome = "so the GPUs' number and order are unconfirmed" if seen else "so no GPU is listed"
        yield (
            f"The child process that asks the CUDA driver for its GPUs {driver['failure']}, "
            f"{outcome}; check the driver with nvidia-smi and the kernel's log."
        )
    elif driver and driver["code"] == _CUDA_STUB and nvml["gpus"]:
        yield "libcuda.so.1 is the toolkit's stub; take its stubs folder off the library path."
    elif driver and driver["code"] not in (0, _CUDA_STUB, _CUDA_NO_DEVICE):
        yield _CUDA_ERRORS.get(
            driver["code"],
            f"CUDA cannot start (error {driver['code']}); check the driver with nvidia-smi and "
            "the kernel's log, and reboot if a GPU has failed.",
        )
    elif not nvml["gpus"]:
        yield from () if seen else _no_nvidia_card(survey)
    elif nvidia.cards(nvml):
        yield from _hidden_cards(survey)


def _broken_card(number: int, code: int) -> str:
    if code == nvidia.NVML_NO_PERMISSION:
        return (
            f"NVIDIA GPU {number} (as nvidia-smi counts) is forbidden to this process; ask the "
            "scheduler or container for it, or check the permissions of /dev/nvidia*."
        )
    state = "is lost (it has fallen off the bus)" if code == _NVML_GPU_LOST else "does not answer"
    return (
        f"NVIDIA GPU {number} (as nvidia-smi counts) {state}, NVML error {code}; look for Xid "
        "errors in the kernel's log, and reset the GPU or reboot."
    )


def _no_nvidia_card(survey: Survey) -> Iterator[str]:
    """Clusters install the libraries on nodes with no GPU too, so the PCI bus decides."""
    code = survey.nvml["code"]
    on_bus = _core.pci_gpus(None)["nvidia"]
    # WSL2 shows its GPU as a Microsoft device, and a Jetson's is not on the bus.
    off_bus = any(map(os.path.exists, ("/dev/dxg", "/etc/nv_tegra_release")))
    masks = _nvidia_mask()
    if code == nvidia.NVML_MISMATCH:
        yield _MISMATCH
    elif code == nvidia.NVML_NO_DRIVER:
        if on_bus != 0 or off_bus:
            yield _NO_DRIVER
    elif code not in (0, NO_LIBRARY):
        yield (
            f"NVML cannot start (error {code}); check the driver with nvidia-smi and the "
            "permissions of /dev/nvidia*, and restart a container that has lost its GPUs."
        )
    elif code == NO_LIBRARY and masks and _core.cuda_driver_present():
        stub = survey.driver and survey.driver["code"] == _CUDA_STUB
        yield from () if stub else [_all_hidden(masks)]
    elif on_bus:
        cause = "the NVIDIA driver's libraries are not found" if code else "none is available here"
        yield (
            f"The PCI bus has {on_bus} NVIDIA GPU{'s' * (on_bus > 1)} but {cause}; install the "
            "driver, or ask the scheduler or container for GPUs (docker run --gpus all)."
        )


def _hidden_cards(survey: Survey) -> Iterator[str]:
    entries, masks = survey.nvml["gpus"], _nvidia_mask()
    offered = [entry for entry in entries if not entry["error"] and not entry["mig_mode"]]
    sliced = {entry["number"] for entry in entries if entry["mig"]}
    for entry in entries:
        if entry["mig_mode"] and entry["number"] not in sliced and not (masks and survey.gpus):
            yield (
                f"NVIDIA GPU {entry['number']} (as nvidia-smi counts) is in MIG mode and has no "
                "slices; create one with 'nvidia-smi mig -cgi PROFILE -C', or turn MIG off."
            )
    if offered and not survey.gpus:
        if masks:
            yield _all_hidden(masks)
        else:
            yield (
                "The CUDA driver finds none of the GPUs that NVML lists; check that the "
                "nvidia_uvm module is loaded and that /dev/nvidia-uvm may be opened."
            )
    elif sliced and not masks and len(survey.gpus) < len(offered):
        yield (
            f"With MIG on, CUDA shows a process {len(survey.gpus)} of the {len(offered)} slices "
            f"and cards here; give each process its own in {nvidia.MASK} ('nvidia-smi -L' lists "
            "them), or turn MIG off."
        )


def _amd(survey: Survey) -> Iterator[str]:
    entries, masks = survey.kfd["gpus"], amd.masks()
    if not entries:
        if _core.pci_gpus(None)["amd"]:
            yield (
                "An AMD GPU is on the PCI bus but the kernel offers no compute device for it; "
                "install or load the amdgpu driver."
            )
    elif not amd.accessible(survey.kfd):
        # Only when all are out of reach: containers and jobs are commonly given a few.
        if all(entry["error"] == _ABSENT for entry in entries):
            yield (
                "The AMD GPUs' device files are absent; start the container with "
                "'--device /dev/kfd --device /dev/dri'."
            )
        else:
            yield (
                "This process has no permission to use /dev/kfd or the AMD GPUs' render nodes; "
                "join the render and video groups, or ask the scheduler or container for GPUs."
            )
    elif amd.torch_refuses(masks):
        yield (
            f"{amd.HIP} lists more GPUs than {amd.ROCR}, which torch refuses; set only one of them."
        )
    elif not survey.gpus and len(masks) == 2:
        yield (
            f"{_show(masks)} hides every GPU, as the second counts from 0 among those that the "
            "first leaves; set only one of them."
        )
    elif not survey.gpus:
        yield _all_hidden(masks)
    elif list(masks) == [amd.ROCR] and (cuda_mask := os.environ.get(amd.CUDA)):
        left = amd.visible(survey.kfd)
        if amd.masked(left, amd.CUDA, cuda_mask) != left:
            yield (
                f"torch counts the GPUs in {amd.ROCR}, but ROCm's runtime then applies "
                f"{_show({amd.CUDA: cuda_mask})} to them and shows others or fewer; "
                "set only one of the two."
            )


def _torch(survey: Survey) -> Iterator[str]:
    build = torch_build.installed() if survey.gpus else None
    for gpu in survey.gpus:
        if sentence := torch_build.obstacle(build, gpu, survey):
            yield sentence
