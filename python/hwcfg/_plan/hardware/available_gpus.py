"""Finds the GPUs that a plan may use: those described, those in a capture, or this machine's."""

from typing import Literal, NamedTuple

from hwcfg._base.arguments import one_of
from hwcfg._base.errors import DeviceError
from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu import cpu_fallback, detection
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import Survey, replay, vendor_named
from hwcfg._model.kernel_rules import DEVICES, Device
from hwcfg._plan.choice import AS_GIVEN
from hwcfg._plan.hardware.keywords import GivenHardware
from hwcfg._runtime.device_survey import detect_for_device

# "named" comes from gpu=, and "sized" from gpu_memory_gib=. With "none" there are no cards.
GpuSource = Literal["named", "sized", "detected", "captured", "none"]
_NO_GPU = "no GPU is visible"
_UNNAMED = Gpu(
    index=0, vendor="", name="GPUs", arch="", bf16=True, tf32=False, fp8=False, unified_memory=False
)


class AvailableGpus(NamedTuple):
    """The device to train on, and its GPUs.

    Attributes:
        device: torch's name for the type of device.
        source: Where the GPUs' facts come from.
        usable: The GPUs in the order that ranks take them. A described card is listed once.
        visible: How many GPUs this process sees, or 0 if they are described.
        limits_known: Whether each card's `limit_bytes` could be read.
        captured_problems: The GPU problems that a capture recorded.
        reason: Why this is the device, if there are no GPUs to name.
        root: The capture that they are from, if any.
    """

    device: Device
    source: GpuSource
    usable: tuple[Gpu, ...] = ()
    visible: int = 0
    limits_known: bool = True
    captured_problems: tuple[str, ...] = ()
    reason: str = ""
    root: object = None


def without_gpus(reason: str, device: Device = "cpu") -> AvailableGpus:
    return AvailableGpus(device, "none", reason=reason)


def find_gpus(hardware: GivenHardware) -> AvailableGpus:
    if hardware.device == "cpu" or hardware.gpu_count == 0:
        return without_gpus(AS_GIVEN)
    if hardware.card:
        return AvailableGpus("cuda", "named", (hardware.card.as_gpu(),))
    if hardware.gpu_bytes:
        return AvailableGpus("cuda", "sized", (_UNNAMED._replace(total_bytes=hardware.gpu_bytes),))

    if hardware.device == "mps":
        found = _usable(detection.detect()) if hardware.root is None else None
        return found if found and found.device == "mps" else without_gpus(AS_GIVEN, "mps")
    found = _detected(hardware) if hardware.root is None else _captured(hardware.root)
    if found.device != "cuda" and hardware.gpu_count:
        raise KeywordError("no GPU is visible, so {gpu_count} needs {gpu} or {gpu_memory_gib} too")
    if found.device != "cuda" and hardware.device == "cuda":
        raise DeviceError("device is 'cuda', but no GPU is visible; give gpu or gpu_memory_gib")
    return found


def _usable(survey: Survey | None) -> AvailableGpus | None:
    if not (survey and survey.vendor and survey.usable):
        return None
    device, limits_known = one_of("device", survey.device_type, DEVICES), survey.vendor.limits_known
    return AvailableGpus(device, "detected", survey.usable, len(survey.gpus), limits_known)


def _detected(hardware: GivenHardware) -> AvailableGpus:
    survey = detect_for_device(look_for_cards=True)
    if survey is None:
        return without_gpus(_NO_GPU)
    if found := _usable(survey):
        return found
    fallback = cpu_fallback.find_reason(survey)
    # gpu_count describes a node that has this model of card. With a CPU build of torch installed,
    # device="cuda" asks for a plan for another installation.
    if survey.gpus and (hardware.gpu_count or (hardware.device == "cuda" and not fallback)):
        return AvailableGpus("cuda", "detected", survey.gpus, len(survey.gpus))
    if fallback is None:
        cpu_build = "the installed torch is a CPU build, and cannot drive the GPU"
        return without_gpus(cpu_build if survey.gpus else _NO_GPU)
    if fallback.kind != "maybe-intended" or hardware.device == "cuda":
        raise fallback.error("set device to 'cpu'; to plan for another machine, name its gpu")
    fallback.warn()
    return without_gpus("this process cannot use the machine's GPU; see hwcfg.gpu_problems()")


def _captured(root: object) -> AvailableGpus:
    """A job on that machine would get its largest cards, and not any integrated graphics."""
    gpus, problems = replay(root), tuple(getattr(root, "gpu_problems", ()))
    if not gpus:
        broken = "the captured machine had a GPU problem; hwcfg report --sysroot shows it"
        return without_gpus(broken if problems else _NO_GPU)
    largest = max(gpus, key=lambda gpu: gpu.total_bytes or 0)
    usable = tuple(gpu for gpu in gpus if are_interchangeable(gpu, largest))
    device = one_of("device", vendor_named(usable[0].vendor).device_type, DEVICES)
    return AvailableGpus(
        device, "captured", usable, len(usable), captured_problems=problems, root=root
    )


def are_interchangeable(gpu: Gpu, other: Gpu) -> bool:
    """Whether a plan for one suits the other. Even one model's memory varies, as with ECC."""
    small, large = sorted((gpu.total_bytes or 0, other.total_bytes or 0))
    return gpu.bf16 == other.bf16 and small >= 0.9 * large
