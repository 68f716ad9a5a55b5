"""Finding the CUDA Runtime, and the settings that copies start with."""

import atexit
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from hwcfg import _facts, _gpu, _tensor
from hwcfg._base.errors import DeviceError
from hwcfg._facts.share import cpu_share

_NAMES = [f"cudart64_{v}.dll" if sys.platform == "win32" else f"libcudart.so.{v}" for v in (13, 12)]
# One core copies about 5 to 10 GB/s, and PCIe 5 carries about 55.
_MOST_THREADS = 12
_loaded = False


class Settings(NamedTuple):
    threads: int
    chunk_bytes: int
    depth: int
    pool_keep_bytes: int  # -1 for a share of the GPU's memory


def _variable(name: str, default: int, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high):
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def usable_cpus() -> int:
    try:
        return cpu_share()
    except ValueError:  # a launcher's malformed variables are for launch() to report
        return _facts.cpu().usable or 1


def settings() -> Settings:
    keep_mib = _variable("HWCFG_POOL_KEEP_MIB", -1, 0, 1 << 24)
    return Settings(
        threads=_variable("HWCFG_COPY_THREADS", min(usable_cpus(), _MOST_THREADS), 1, 64),
        chunk_bytes=_variable("HWCFG_COPY_CHUNK_KIB", 4096, 4, 256 << 10) << 10,
        depth=_variable("HWCFG_COPY_DEPTH", 2, 1, 16),
        pool_keep_bytes=max(keep_mib << 20, -1),
    )


def _candidates(failures: list[str]) -> Iterator[str]:
    """A system copy comes last: once loaded, it would stand in for the one that torch brings."""
    yield from (name for name in _NAMES if _tensor.is_loaded(name.encode()))
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        found = load_nvidia_dynamic_lib("cudart").abs_path
    except ImportError:
        failures.append("cuda-pathfinder is not installed")
    except (RuntimeError, OSError):
        failures.append("cuda-pathfinder finds none")
    else:
        if found:
            yield found
    yield from _NAMES


def _open_runtime() -> None:
    if named := os.environ.get("HWCFG_CUDART"):
        try:
            return _tensor.open_runtime(os.fsencode(named))
        except DeviceError as error:
            raise DeviceError(f"HWCFG_CUDART names no usable CUDA runtime: {error}") from None
    failures: list[str] = []
    for library in _candidates(failures):
        try:
            return _tensor.open_runtime(os.fsencode(library))
        except DeviceError as error:
            failures.append(str(error))
    raise DeviceError(
        f"no usable CUDA runtime was found ({'; '.join(dict.fromkeys(failures))}). "
        "pip install 'hwcfg[cuda]' brings CUDA 13's, and pip install nvidia-cuda-runtime-cu12 "
        "cuda-pathfinder brings one for drivers before 580; HWCFG_CUDART names another"
    )


def load() -> None:
    """Makes copies possible, or raises DeviceError saying what is missing. Does not start CUDA."""
    global _loaded
    if _loaded:
        return
    wanted = settings()
    _tensor.open_driver()
    _open_runtime()
    _tensor.configure(*wanted)
    _loaded = True


def measure_copies(gpu: int, mib: int, rounds: int) -> list[tuple[float, float, float]]:
    """Each round's GB/s to the GPU, from it and within it. Starts CUDA."""
    load()
    return _tensor.measure(gpu, mib, rounds)


def cuda_available() -> bool:
    """Whether copies to a GPU can work. Does not start CUDA.

    Returns:
        True if there is a visible NVIDIA GPU and a CUDA Runtime that its driver can run, and this
        process was not forked after a copy. Where it is False, a copy's error names the cause.

    Raises:
        ValueError: One of the HWCFG_COPY_* or HWCFG_POOL_* variables is malformed.

    Example:
        >>> from hwcfg.device import cuda_available
        >>> target = "cuda:0" if cuda_available() else "cpu"
    """
    if _tensor.forked() or not any(gpu.vendor == "nvidia" for gpu in _gpu.gpus()):
        return False
    try:
        load()
    except DeviceError:
        return False
    return True


atexit.register(_tensor.note_exit)
