"""Explains why a survey found fewer usable GPUs than the machine has.

A job on a healthy machine does not need to import this module.
"""

from hwcfg._core import no_fork
from hwcfg._gpu.records import Gpu, Problem, format_problems
from hwcfg._gpu.software import gpu_backends, installed_torch
from hwcfg._gpu.survey import VENDORS, Survey, vendor_named
from hwcfg._gpu.vendors.interface import format_masks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hwcfg._gpu.vendors.interface import Vendor


def unsupported_accelerators(survey: Survey) -> list[Problem]:
    """A problem for each accelerator that torch may be able to use but hwcfg does not support.

    The list is empty if any GPU is usable.
    """
    if survey.usable:
        return []
    with no_fork:
        from hwcfg._gpu import other_accelerators

        backends = gpu_backends()
        if vendor_named("amd").masks_hide_all_gpus():
            backends.pop("hip", None)
        # If hwcfg lists a card, guessing at another accelerator would only obscure that card's
        # problem.
        guesses = [] if survey.vendor else other_accelerators.possibly_present(backends)
        return other_accelerators.found_on_bus(backends) or guesses


def problems_by_vendor(survey: Survey) -> "list[tuple[type[Vendor], Problem]]":
    """Every reason that a supported vendor's GPU is hidden or unusable, paired with its vendor."""
    found: list[tuple[type[Vendor], Problem]] = []
    with no_fork:
        # Vendors that rank above the chosen one are checked too: one that lists no GPU may have
        # cards whose driver is broken or missing.
        for name in VENDORS:
            vendor_class, vendor = vendor_named(name), survey.asked.get(name)
            if vendor is None:
                found += [
                    (vendor_class, problem) for problem in vendor_class.problems_without_driver()
                ]
            elif vendor is survey.vendor:
                own = (*vendor.problems(), *_obstacles_to_report(survey, vendor_class))
                found += [(vendor_class, problem) for problem in own]
                break
            elif not vendor.present:
                found += [(vendor_class, problem) for problem in vendor.problems()]
    return found


def _obstacles_to_report(survey: Survey, vendor: "type[Vendor]") -> list[Problem]:
    """The survey's obstacles, except for integrated graphics with a CPU build of torch.

    That combination is an ordinary desktop or laptop, and nothing is wrong with it.
    """
    build = installed_torch(with_archs=False) if survey.obstacles else None
    cpu_build = build is not None and not build.toolkit
    return [
        problem
        for index, problem in survey.obstacles.items()
        if not (cpu_build and vendor.is_integrated_graphics(survey.gpus[index]))
    ]


def problems(survey: Survey) -> tuple[Problem, ...]:
    """Every reason that an accelerator of this machine is hidden or unusable."""
    supported = [problem for _, problem in problems_by_vendor(survey)]
    return tuple(dict.fromkeys((*supported, *unsupported_accelerators(survey))))


def problem_messages(survey: Survey) -> tuple[str, ...]:
    """One sentence for each distinct problem, including its remedy."""
    return format_problems(problems(survey))


def require(survey: Survey, count: int) -> tuple[Gpu, ...]:
    """The usable GPUs. Raises DeviceError, with the reasons, if there are fewer than `count`."""
    usable = survey.usable
    if len(usable) >= count:
        return usable
    with no_fork:
        from hwcfg._base.errors import DeviceError

    needed = "1 GPU is" if count == 1 else f"{count} GPUs are"
    messages = format_problems((*problems(survey), *survey.obstacles.values()))
    reasons = " ".join(messages) or _why_too_few_gpus(survey)
    raise DeviceError(f"{needed} required and {len(usable) or 'none'} can be used. {reasons}")


def _why_too_few_gpus(survey: Survey) -> str:
    if not (survey.vendor and survey.gpus):
        return "No GPU was found on this machine."
    if survey.vendor.masks() and len(survey.vendor.entries) > len(survey.gpus):
        return f"{format_masks(survey.vendor.masks())} hides the others."
    return "No other GPUs are available to this process."


def for_capture(survey: Survey) -> "dict[str, Any]":
    """The top-level keys that a capture needs, besides its files, to replay GPUs and problems."""
    parts = [vendor_named(name).for_capture(survey.gpus) for name in VENDORS]
    parts.append({"gpu_problems": list(problem_messages(survey))})
    return {key: value for part in parts for key, value in part.items()}
