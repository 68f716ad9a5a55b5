"""Whether the CPU is the right answer for a process with no usable GPU, and what to say if not."""

import sys
import warnings

from hwcfg._base import Record
from hwcfg._base.errors import DeviceError
from hwcfg._gpu import diagnosis
from hwcfg._gpu.records import WITHHELD, Problem, in_words
from hwcfg._gpu.software import installed_torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Literal

    from hwcfg._gpu.survey import Survey
    from hwcfg._gpu.vendors.interface import Vendor

    Kind = Literal["fault", "unsupported", "maybe-intended"]

# Both vendors heed it, unless one of ROCm's own variables is set.
_COMMON_MASK = "CUDA_VISIBLE_DEVICES"


class Fallback(Record):
    """Why a machine with an accelerator would be left to train on its CPU.

    Attributes:
        kind: "fault" if something is broken. "unsupported" if the installed packages drive an
            accelerator and hwcfg does not. "maybe-intended" if nothing need be broken: a
            container or a scheduler gave this process no GPU, or the GPU is one that people
            seldom train on.
        reasons: The problems' sentences, each with its remedy.
        mask_variable: The variable that, set to nothing, hides the faulty GPUs.
    """

    kind: "Kind"
    reasons: str
    mask_variable: str = _COMMON_MASK

    def error(self, way_to_cpu: str) -> DeviceError:
        """The error for a call that refuses the CPU. `way_to_cpu` says how to ask for it."""
        what = "No GPU can be used" if self.kind == "fault" else "hwcfg will not assume the CPU"
        return DeviceError(f"{what}. {self.reasons} To use the CPU, {way_to_cpu}.")

    def warn(self) -> None:
        warn(f"hwcfg is falling back to the CPU. {self.reasons}")


def _because(kind: "Kind", problems: "Iterable[Problem]") -> Fallback:
    return Fallback(kind=kind, reasons=" ".join(in_words(problems)))


def judge(survey: "Survey") -> Fallback | None:
    """None where a GPU is usable, and where the CPU is what the user has or asked for."""
    if survey.usable:
        return None
    if others := diagnosis.unsupported_accelerators(survey):
        return _because("unsupported", others)
    build = installed_torch(with_archs=False)
    if build and not build.toolkit:
        return None
    faults, maybe_intended, mask_variable = [], [], _COMMON_MASK
    for vendor, problem in diagnosis.problems_by_vendor(survey):
        if vendor.hides_all() or problem.id == "mask-hides-all":
            continue
        built_for_it = build and vendor.toolkit_of(build)
        if problem.id in WITHHELD:
            maybe_intended += [problem] if built_for_it else []
        elif build and not built_for_it and not _wastes_a_card(survey, vendor, problem):
            maybe_intended.append(problem)
        else:
            faults.append(problem)
            mask_variable = next(iter(vendor.masks()), mask_variable)
    if faults:
        return _because("fault", faults)._replace(mask_variable=mask_variable)
    return _because("maybe-intended", maybe_intended) if maybe_intended else None


def _wastes_a_card(survey: "Survey", vendor: "type[Vendor]", problem: Problem) -> bool:
    """Whether a torch for another vendor is all that keeps this process from a real card.

    PyPI's torch is a CUDA build, also on the many computers that have only AMD's integrated
    graphics. Their owners have made no mistake.
    """
    return problem.gpu is not None and not vendor.is_integrated_graphics(survey.gpus[problem.gpu])


def warn_of_gpu(survey: "Survey", index: int) -> None:
    """Warns that a call which wanted GPU `index` is answering for the CPU, if that needs saying."""
    if survey.usable and index in survey.obstacles:
        _because("fault", [survey.obstacles[index]]).warn()
    elif fallback := judge(survey):
        fallback.warn()


def explain_to_rank(survey: "Survey", device: str, local_rank: int | None) -> None:
    """Raises or warns, if that needs saying, where a rank gets the CPU or another rank's GPU."""
    if fallback := judge(survey):
        if fallback.kind == "fault":
            raise fallback.error(f"set {fallback.mask_variable} to the empty string")
        fallback.warn()
    elif device != "cpu":
        problems = diagnosis.problems(survey)
        if faults := [problem for problem in problems if problem.id not in WITHHELD]:
            sharing = f"local rank {local_rank} shares {device} with another rank."
            warn(" ".join((sharing, *in_words(faults))))
    elif survey.usable:
        reason = f"torch.distributed has no backend for {survey.device_type}."
        Fallback(kind="unsupported", reasons=reason).warn()


def warn(message: str) -> None:
    """Gives a RuntimeWarning that points at the line which called hwcfg."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hwcfg."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
