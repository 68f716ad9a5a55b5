"""Decides whether a process with no usable GPU may use the CPU silently, with a warning, or not."""

import sys
import warnings

from hwcfg._base import Record
from hwcfg._base.errors import DeviceError
from hwcfg._gpu import diagnosis
from hwcfg._gpu.records import WITHHELD, Problem, format_problems
from hwcfg._gpu.software import installed_torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Literal

    from hwcfg._gpu.survey import Survey
    from hwcfg._gpu.vendors.interface import Vendor

    FallbackKind = Literal["fault", "unsupported", "maybe-intended"]

# NVIDIA and AMD both obey this variable, though AMD only while ROCm's own variables are unset.
_DEFAULT_MASK_VARIABLE = "CUDA_VISIBLE_DEVICES"


class Fallback(Record):
    """The reason that a machine with an accelerator would train on its CPU.

    Attributes:
        kind: "fault" if something is broken. "unsupported" if the installed packages support an
            accelerator and hwcfg does not. "maybe-intended" if this may be what the user wants: a
            container or a scheduler gave this process no GPU, or the GPU is integrated graphics,
            which people seldom train on.
        reasons: A sentence for each problem, including its remedy.
        mask_variable: The environment variable that hides the faulty GPUs when it is set to "".
    """

    kind: "FallbackKind"
    reasons: str
    mask_variable: str = _DEFAULT_MASK_VARIABLE

    def error(self, how_to_use_cpu: str) -> DeviceError:
        """The error to raise instead of using the CPU.

        `how_to_use_cpu` completes the sentence "To use the CPU, ...".
        """
        is_fault = self.kind == "fault"
        headline = "No GPU can be used" if is_fault else "hwcfg will not default to the CPU"
        return DeviceError(f"{headline}. {self.reasons} To use the CPU, {how_to_use_cpu}.")

    def warn(self) -> None:
        warn(f"hwcfg is falling back to the CPU. {self.reasons}")


def _fallback_for(kind: "FallbackKind", problems: "Iterable[Problem]") -> Fallback:
    return Fallback(kind=kind, reasons=" ".join(format_problems(problems)))


def find_reason(survey: "Survey") -> Fallback | None:
    """The reason for falling back to the CPU, or None if there is nothing to report.

    There is nothing to report if a GPU is usable, if the machine has only a CPU, or if the user
    asked for the CPU by installing a CPU build of torch or by hiding every GPU.
    """
    if survey.usable:
        return None
    if others := diagnosis.unsupported_accelerators(survey):
        return _fallback_for("unsupported", others)
    build = installed_torch(with_archs=False)
    if build and not build.toolkit:
        return None
    faults, maybe_intended, mask_variable = [], [], _DEFAULT_MASK_VARIABLE
    for vendor, problem in diagnosis.problems_by_vendor(survey):
        if vendor.masks_hide_all_gpus() or problem.id == "mask-hides-all":
            continue
        torch_targets_vendor = build and vendor.toolkit_version(build)
        if problem.id in WITHHELD:
            if torch_targets_vendor:
                maybe_intended.append(problem)
        elif (
            build
            and not torch_targets_vendor
            and not _concerns_discrete_gpu(survey, vendor, problem)
        ):
            maybe_intended.append(problem)
        else:
            faults.append(problem)
            mask_variable = next(iter(vendor.masks()), mask_variable)
    if faults:
        return _fallback_for("fault", faults)._replace(mask_variable=mask_variable)
    return _fallback_for("maybe-intended", maybe_intended) if maybe_intended else None


def _concerns_discrete_gpu(survey: "Survey", vendor: "type[Vendor]", problem: Problem) -> bool:
    """Whether the problem is about a visible GPU that is not integrated graphics.

    PyPI's torch is a CUDA build, even on the many computers that have only AMD's integrated
    graphics. That mismatch is not the user's mistake, so it is not treated as a fault.
    """
    return problem.gpu is not None and not vendor.is_integrated_graphics(survey.gpus[problem.gpu])


def warn_if_gpu_unusable(survey: "Survey", index: int) -> None:
    """Warns that a call is using the CPU instead of GPU `index`, unless the CPU is expected."""
    if survey.usable and index in survey.obstacles:
        _fallback_for("fault", [survey.obstacles[index]]).warn()
    elif fallback := find_reason(survey):
        fallback.warn()


def check_rank_device(survey: "Survey", device: str, local_rank: int | None) -> None:
    """Raises or warns when a rank unexpectedly gets the CPU or has to share another rank's GPU."""
    if fallback := find_reason(survey):
        if fallback.kind == "fault":
            raise fallback.error(f"set {fallback.mask_variable} to the empty string")
        fallback.warn()
    elif device != "cpu":
        problems = diagnosis.problems(survey)
        if faults := [problem for problem in problems if problem.id not in WITHHELD]:
            sharing = f"local rank {local_rank} shares {device} with another rank."
            warn(" ".join((sharing, *format_problems(faults))))
    elif survey.usable:
        reason = f"torch.distributed has no backend for {survey.device_type}."
        Fallback(kind="unsupported", reasons=reason).warn()


def warn(message: str) -> None:
    """Issues a RuntimeWarning that points at the user's line that called hwcfg."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hwcfg."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
