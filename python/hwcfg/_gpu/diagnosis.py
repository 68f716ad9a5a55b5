"""Why a survey found fewer usable GPUs than the machine has. A healthy job need not import this."""

from hwcfg._core import no_fork
from hwcfg._gpu.records import Gpu, Problem, in_words
from hwcfg._gpu.software import gpu_backends, installed_torch
from hwcfg._gpu.survey import VENDORS, Survey, vendor_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hwcfg._gpu.vendors.interface import Vendor


def unsupported_accelerators(survey: Survey) -> list[Problem]:
    """Where no GPU is usable, the accelerators that torch may use and hwcfg cannot list."""
    if survey.usable:
        return []
    with no_fork:
        from hwcfg._gpu import other_accelerators

        backends = gpu_backends()
        if vendor_named("amd").hides_all():
            backends.pop("hip", None)
        # Beside a card that hwcfg does list, a guess at another would only hide its problem.
        guesses = [] if survey.vendor else other_accelerators.possible(backends)
        return other_accelerators.seen(backends) or guesses


def problems_by_vendor(survey: Survey) -> "list[tuple[type[Vendor], Problem]]":
    """Every reason that a GPU of the vendors that hwcfg supports is hidden or unusable."""
    found: list[tuple[type[Vendor], Problem]] = []
    with no_fork:
        # A preferred vendor that lists nothing may have cards with a broken or absent driver.
        for name in VENDORS:
            kind, vendor = vendor_named(name), survey.asked.get(name)
            if vendor is None:
                found += [(kind, problem) for problem in kind.problems_without_driver()]
            elif vendor is survey.vendor:
                own = (*vendor.problems(), *_obstacles_that_matter(survey, kind))
                found += [(kind, problem) for problem in own]
                break
            elif not vendor.present:
                found += [(kind, problem) for problem in vendor.problems()]
    return found


def _obstacles_that_matter(survey: Survey, vendor: "type[Vendor]") -> list[Problem]:
    """Integrated graphics beside a CPU build of torch is an ordinary computer."""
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


def sentences(survey: Survey) -> tuple[str, ...]:
    """The problems in words."""
    return in_words(problems(survey))


def require(survey: Survey, count: int) -> tuple[Gpu, ...]:
    """The usable GPUs, or DeviceError with the reasons if they are too few."""
    usable = survey.usable
    if len(usable) >= count:
        return usable
    with no_fork:
        from hwcfg._base.errors import DeviceError

    needed = "1 GPU is" if count == 1 else f"{count} GPUs are"
    words = in_words((*problems(survey), *survey.obstacles.values()))
    reasons = " ".join(words) or _why_no_more(survey)
    raise DeviceError(f"{needed} required and {len(usable) or 'none'} can be used. {reasons}")


def _why_no_more(survey: Survey) -> str:
    if not (survey.vendor and survey.gpus):
        return "No GPU was found on this machine."
    if survey.vendor.masks() and len(survey.vendor.entries) > len(survey.gpus):
        return f"{survey.vendor.shown_masks()} hides the others."
    return "No others are available to this process."


def for_capture(survey: Survey) -> "dict[str, Any]":
    """The keys that a capture needs beside its files to give this machine's GPUs and problems."""
    parts = [vendor_named(name).for_capture(survey.gpus) for name in VENDORS]
    parts.append({"gpu_problems": list(sentences(survey))})
    return {key: value for part in parts for key, value in part.items()}
