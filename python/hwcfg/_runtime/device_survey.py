"""Surveys the GPUs for a call that has to choose a device, and warns if it falls back to the CPU.

On a machine with no accelerator, this module imports nothing from _gpu/.
"""

import sys

from hwcfg import _core
from hwcfg._core import no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.survey import Survey


def detect_for_device(*, look_for_cards: bool) -> "Survey | None":
    """Returns the GPU survey, or None if the CPU is the expected device and needs no warning.

    Even with no GPU driver, an installed package may target some other accelerator. With
    `look_for_cards`, a CUDA build of torch is also a reason to search the PCI bus for cards whose
    driver is missing or not passed into the container. That takes milliseconds on a large server.
    """
    with no_fork:
        # software.gpu_backends() has the exact answer, but would add a third to a cold start.
        if not (_core.gpu_vendors() or _core.has_backend(sys.path, look_for_cards)):
            return None
        from hwcfg._gpu.survey import Survey

        return Survey()


def warn_of_cpu_fallback(survey: "Survey | None", index: int) -> None:
    """Warns that the CPU is used instead of GPU `index`, unless that is expected."""
    if survey:
        with no_fork:
            from hwcfg._gpu import cpu_fallback

        cpu_fallback.warn_if_gpu_unusable(survey, index)
