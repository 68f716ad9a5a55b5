"""The entry points that list this process's GPUs, numbered as torch numbers them.

The rest of this package is imported only when it is needed, so that a machine with no GPU driver
starts quickly.
"""

from hwcfg import _core
from hwcfg._core import no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._base.user_files import StrPath
    from hwcfg._gpu.records import Gpu
    from hwcfg._gpu.survey import Survey


def detect() -> "Survey | None":
    """Returns the GPU survey, or None if no GPU driver is installed."""
    with no_fork:
        if not _core.gpu_vendors():
            return None
        from hwcfg._gpu.survey import Survey

        return Survey()


def gpus(*, sysroot: "StrPath | None" = None) -> "tuple[Gpu, ...]":
    """Implements hwcfg.gpus()."""
    if sysroot is None:
        survey = detect()
        return survey.gpus if survey else ()
    with no_fork:
        from hwcfg._gpu.survey import replay
        from hwcfg._machine.sysroot import resolve

    return replay(resolve(sysroot))


def gpu_problems() -> tuple[str, ...]:
    """Explains why any GPU of this machine is hidden or unusable.

    That includes an accelerator that the installed packages support and hwcfg does not,
    such as an Intel GPU, a TPU or an Ascend NPU.

    Returns:
        A sentence, ending with the remedy, for each reason. Empty on a healthy machine and on one
        with no GPU.

    Raises:
        ValueError: HWCFG_GPU_TIMEOUT is not a number of seconds.

    Example:
        >>> import hwcfg
        >>> hwcfg.gpu_problems()
        ()
    """
    with no_fork:
        from hwcfg._gpu.diagnosis import problem_messages
        from hwcfg._gpu.survey import Survey

    return problem_messages(Survey())


def require_gpus(n: int = 1) -> "tuple[Gpu, ...]":
    """Stops a job that would otherwise fall back to the CPU, or to too few GPUs.

    Args:
        n: The minimum number of GPUs that the installed torch must be able to use.

    Returns:
        All usable GPUs. Each keeps its `index`, so the first need not be `cuda:0`.

    Raises:
        DeviceError: There are fewer than `n`. The text gives the reasons and their remedies.
        TypeError: `n` is not a whole number.
        ValueError: `n` is negative.

    Example:
        >>> import hwcfg
        >>> len(hwcfg.require_gpus(2))
        2
    """
    with no_fork:
        from hwcfg._base.arguments import whole_number
        from hwcfg._gpu.diagnosis import require
        from hwcfg._gpu.survey import Survey

    n = whole_number("n", n, minimum=0)
    return require(Survey(), n)
