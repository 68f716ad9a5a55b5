"""Finding a CUDA Runtime that the installed driver can run."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hwcfg import _tensor
from hwcfg._base.errors import DeviceError
from hwcfg._gpu import detection, diagnosis
from hwcfg._gpu.records import WITHHELD, format_problems
from hwcfg._gpu.vendors.interface import display_name
from hwcfg._gpu.vendors.nvidia import Nvidia
from hwcfg._runtime.device_survey import detect_for_device
from hwcfg.device import _settings

if TYPE_CHECKING:
    from hwcfg._gpu.records import Gpu

_WINDOWS = sys.platform == "win32"
_LIBRARY_NAMES = {
    major: f"cudart64_{major}.dll" if _WINDOWS else f"libcudart.so.{major}" for major in (13, 12)
}
_CUDA_12_WHEEL = os.path.join(
    "nvidia", "cuda_runtime", "bin" if _WINDOWS else "lib", _LIBRARY_NAMES[12]
)
_loaded = False


def _runtime_candidates(driver_major: int, failures: list[str]) -> Iterator[str]:
    """Yields the names or paths of the runtime libraries to try, best first.

    The system's copy comes last because, once it is loaded, torch would use it instead of the one
    that torch ships. If cuda-pathfinder gives no path, the reason is appended to `failures`.
    """
    names = [name for major, name in _LIBRARY_NAMES.items() if major <= driver_major]
    yield from (name for name in names if _tensor.is_loaded(name.encode()))
    if driver_major == 12:
        # cuda-pathfinder picks the newest installed runtime, even if the driver is too old for it.
        wheels = (os.path.abspath(os.path.join(entry, _CUDA_12_WHEEL)) for entry in sys.path)
        yield from filter(os.path.isfile, wheels)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        found = load_nvidia_dynamic_lib("cudart").abs_path
    except ImportError:
        failures.append("cuda-pathfinder is not installed")
    except (RuntimeError, OSError):
        failures.append("cuda-pathfinder found no runtime")
    else:
        if found:
            yield found
    yield from names


def _open_runtime(driver_major: int) -> None:
    if driver_major < min(_LIBRARY_NAMES):
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {driver_major} at most, and copies need CUDA 12; "
            "update it to 525 or later"
        )
    if named := os.environ.get("HWCFG_CUDART"):
        try:
            return _tensor.open_runtime(os.fsencode(named))
        except DeviceError as error:
            raise DeviceError(f"HWCFG_CUDART names no usable CUDA runtime: {error}") from None
    failures: list[str] = []
    for library in _runtime_candidates(driver_major, failures):
        try:
            return _tensor.open_runtime(os.fsencode(library))
        except DeviceError as error:
            failures.append(str(error))
    raise DeviceError(
        f"no usable CUDA runtime was found ({'; '.join(dict.fromkeys(failures))}). "
        "Run pip install 'hwcfg[cuda]' for CUDA 13, or pip install nvidia-cuda-runtime-cu12 "
        "for a driver older than 580, or set HWCFG_CUDART to the path of a runtime library"
    )


def load() -> None:
    """Loads the CUDA Runtime without starting CUDA. Raises DeviceError if something is missing."""
    global _loaded
    # In a forked child, the calls below raise an error that explains why CUDA is unusable there.
    if _loaded and not _tensor.forked():
        return
    settings = _settings.for_copies()
    _open_runtime(_tensor.open_driver())
    _tensor.configure(*settings)
    _loaded = True


def measure_copies(gpu: int, mib: int, rounds: int) -> list[tuple[float, float, float]]:
    """Returns each round's host-to-device, device-to-host and on-device GB/s. Starts CUDA."""
    load()
    return _tensor.measure(gpu, mib, rounds)


def copy_targets() -> "tuple[Gpu, ...]":
    """Returns the visible GPUs that hwcfg can copy to, which are NVIDIA's."""
    survey = detection.detect()
    return survey.copy_targets if survey else ()


def require_copy_targets() -> "tuple[Gpu, ...]":
    """Returns the GPUs that hwcfg can copy to, and loads the CUDA Runtime if there are any.

    Raises DeviceError if the machine has GPUs that hwcfg cannot copy to. The result is empty only
    if this process was given no GPU, or on a Mac.
    """
    survey = detect_for_device(look_for_cards=False)
    if not survey:
        return ()
    if targets := survey.copy_targets:
        load()
        return targets
    if others := diagnosis.unsupported_accelerators(survey):
        raise DeviceError(f"hwcfg copies only to NVIDIA GPUs. {' '.join(format_problems(others))}")
    problems = diagnosis.problems(survey)
    if survey.vendor and not survey.vendor.supports_copies:
        # Apple's GPU shares the host's memory, so on a Mac it is right to leave weights on the
        # host.
        if survey.device_type == "cuda":
            name = display_name(survey.usable[0])
            raise DeviceError(f"hwcfg copies only to NVIDIA GPUs, not to {name}")
        irrelevant = {*survey.vendor.problems(), *survey.obstacles.values()}
        problems = tuple(problem for problem in problems if problem not in irrelevant)
    faults = [problem for problem in problems if problem.id not in WITHHELD]
    if faults and not Nvidia.masks_hide_all_gpus():
        raise DeviceError(" ".join(format_problems(faults)))
    return ()


def cuda_available() -> bool:
    """Checks whether hwcfg can copy to a GPU. Does not start CUDA.

    Returns:
        True if there is a visible NVIDIA GPU and a CUDA Runtime that its driver can run, and this
        process was not forked after a copy. If it is False, try a copy: its error says why.

    Raises:
        ValueError: One of the HWCFG_COPY_* or HWCFG_POOL_* variables is malformed.

    Example:
        >>> from hwcfg.device import cuda_available
        >>> target = "cuda:0" if cuda_available() else "cpu"
    """
    if _tensor.forked() or not copy_targets():
        return False
    try:
        load()
    except DeviceError:
        return False
    return True
