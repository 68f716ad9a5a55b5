"""Whether the installed torch can drive a GPU, judged from torch/version.py."""

import os

from hwcfg._base import Record
from hwcfg._gpu import Gpu, Survey
from hwcfg._gpu.packages import constants, find, version_numbers

_WHEELS = "https://pytorch.org/get-started/locally/"
# By CUDA's major version: the oldest driver that runs it, and the oldest card it compiles for.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_OLDEST_CARD = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
# By a card's major capability: the first CUDA that compiles for it.
_FIRST_CUDA = {8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}


class Build(Record):
    version: str
    cuda: str | None
    hip: str | None


def installed() -> Build | None:
    """None without torch, and where its build cannot be read."""
    spec = find("torch")
    if spec is None or not spec.origin:
        return None
    values = constants(os.path.join(os.path.dirname(spec.origin), "version.py"))
    if "cuda" not in values:
        return None
    version = values.get("__version__") or "of unknown version"
    return Build(version=version, cuda=values["cuda"], hip=values.get("hip"))


def obstacle(build: Build | None, gpu: Gpu, survey: Survey) -> str | None:
    """Why the build cannot drive the GPU, with the remedy; None if nothing says that it cannot."""
    if build is None or gpu.vendor == "apple":
        return None
    card = gpu.name or gpu.arch or "the GPU"
    needed, toolkit = ("ROCm", build.hip) if gpu.vendor == "amd" else ("CUDA", build.cuda)
    if not toolkit:
        kind = "ROCm" if build.hip else "CUDA" if build.cuda else "CPU-only"
        return (
            f"torch {build.version} is a {kind} build and cannot use {card}; "
            f"install a {needed} build of torch ({_WHEELS})."
        )
    cuda = version_numbers(toolkit)
    if gpu.vendor == "amd" or len(cuda) < 2:
        return None

    start = f"torch {build.version} is built for CUDA {toolkit}"
    if _driver_too_old(cuda[0], survey):
        wanted = (
            f"{_OLDEST_DRIVER[cuda[0]]} or later" if cuda[0] in _OLDEST_DRIVER else "a newer one"
        )
        present = f"NVIDIA driver {survey.driver_version or 'in use'}"
        return (
            f"{start}, which is too new for the {present}; update the driver to {wanted}, "
            "or install a torch built for an older CUDA."
        )
    if gpu.compute_capability is None:
        return None
    if gpu.compute_capability < _oldest_card(build, cuda):
        older = "12.6" if gpu.compute_capability >= _OLDEST_CARD[12] else "10.2"
        return (
            f"{start} and has no kernels for a card as old as {card} ({gpu.arch}); "
            f"install a torch built for CUDA {older}."
        )
    first = _FIRST_CUDA.get(min(gpu.compute_capability[0], max(_FIRST_CUDA)), (0, 0))
    if cuda < first:
        return (
            f"{start}, which is too old for {card} ({gpu.arch}); "
            f"install a torch built for CUDA {first[0]}.{first[1]} or later."
        )
    return None


def _driver_too_old(cuda_major: int, survey: Survey) -> bool:
    """A driver runs every minor version of its CUDA. Its own word covers compatibility packages."""
    if survey.cuda_version:
        return survey.cuda_version // 1000 < cuda_major
    driver = version_numbers(survey.driver_version)
    return bool(driver) and driver[0] < _OLDEST_DRIVER.get(cuda_major, 0)


def _oldest_card(build: Build, cuda: tuple[int, ...]) -> tuple[int, int]:
    # PyTorch's own wheels for these two leave out cards that the toolkit still supports.
    release = version_numbers(build.version)
    if build.version.endswith(("+cu128", "+cu129")) and release >= (2, 8):
        return (7, 5) if release >= (2, 11) else (7, 0)
    return _OLDEST_CARD.get(min(cuda[0], max(_OLDEST_CARD)), (0, 0))
