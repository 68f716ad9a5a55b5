"""Sizes the thread pools of the numeric libraries, and leaves alone what the user has sized."""

import os
import sys

from hwcfg import _core
from hwcfg._machine import share

OPENMP, MKL, OPENBLAS, BLIS = (f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "BLIS"))
NUMEXPR = "NUMEXPR_NUM_THREADS"
# These libraries read OpenMP's variable where their own is unset.
_FOLLOW_OPENMP = (MKL, OPENBLAS, BLIS, NUMEXPR)
VARIABLES = (OPENMP, *_FOLLOW_OPENMP, "RAYON_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

# numexpr prints an error when asked for more.
_MOST_NUMEXPR_THREADS = 64
# OpenBLAS starts a thread for each CPU, up to a limit that its packager chose.
_OPENBLAS_LIMITS = {24, 32, 64, 128, 256}
# The packages that bring a BLAS or OpenMP of their own; the rest import one of these.
_POOL_PACKAGES = ("numpy", "torch")


def _value(name: str, threads: int) -> str:
    return str(min(threads, _MOST_NUMEXPR_THREADS) if name == NUMEXPR else threads)


def _torchrun_set_one() -> bool:
    """torchrun gives several ranks one thread each, unless it was started with the variable."""
    if not share.under_torchrun() or os.environ.get("LOCAL_WORLD_SIZE") == "1":
        return False
    parents = b"\0" + (_core.read_file(None, f"proc/{os.getppid()}/environ") or b"")
    # A parent with torchrun's variables is a script between the two, and tells nothing.
    return b"\0TORCHELASTIC_RUN_ID=" in parents or b"\0OMP_NUM_THREADS=1\0" not in parents


def _preset(name: str) -> int | None:
    """The variable's value if an earlier bind() or torchrun gave it, and not the user."""
    value, earlier = os.environ.get(name), share.last_binding()
    if earlier and name in earlier.variables:
        return earlier.threads if value == _value(name, earlier.threads) else None
    return 1 if (name, value) == (OPENMP, "1") and not earlier and _torchrun_set_one() else None


def _too_many_by_pbs(threads: int) -> int:
    """PBS Pro sets OpenMP's variable for one process, and each rank inherits it. Else 0."""
    if "NCPUS" not in os.environ:
        return 0
    from hwcfg._machine import grant

    given = grant.pbs_threads()
    return given if given > threads and os.environ.get(OPENMP) == str(given) else 0


def set_by_user(threads: int) -> list[str]:
    """`threads` is the rank's share."""
    names = [name for name in VARIABLES if os.environ.get(name, "").strip() and not _preset(name)]
    return [name for name in names if not (name == OPENMP and _too_many_by_pbs(threads))]


class Pools:
    """The pools that bind() may size, as they stand before it changes anything.

    A loaded library does not tell who sized its pool. A size is taken for the user's unless the
    library could have chosen it: from a preset variable, or else as one of `natural_sizes`.
    """

    def __init__(self, natural_sizes: set[int], threads: int) -> None:
        kept = set_by_user(threads)
        if OPENMP in kept:
            kept += _FOLLOW_OPENMP
        self.variables = tuple(name for name in VARIABLES if name not in kept)
        # An earlier call's values would overrule an OMP_NUM_THREADS that the user has set since.
        self._outdated = [name for name in kept if _preset(name)]
        preset = _preset(OPENMP) or _too_many_by_pbs(threads)
        self._defaults = {preset} if preset else natural_sizes
        self._openblas_defaults = self._defaults | (set() if preset else _OPENBLAS_LIMITS)

    def resize(self, threads: int) -> None:
        os.environ.update({name: _value(name, threads) for name in self.variables})
        for name in self._outdated:
            del os.environ[name]
        if any(name in sys.modules for name in _POOL_PACKAGES):
            self._resize_loaded(threads)

    def _resize_loaded(self, threads: int) -> None:
        # A torch that is still being imported has no pool yet, and will read the variables.
        torch = sys.modules.get("torch")
        has_torch = torch is not None and hasattr(torch, "set_num_threads")
        # torch sizes OpenMP's pool by either variable, and both pools with one call.
        for_openmp = {OPENMP, MKL} if has_torch else {OPENMP}
        free = {*self.variables}
        if torch and has_torch and for_openmp <= free and torch.get_num_threads() in self._defaults:
            torch.set_num_threads(threads)

        try:
            import threadpoolctl
        except ImportError:  # installed without dependencies, which should not stop a job
            import warnings

            message = "threadpoolctl is not installed, so NumPy's thread pool keeps its size."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            return

        variables = {"openmp": for_openmp, "mkl": {MKL}, "blis": {BLIS}}
        for pool in threadpoolctl.ThreadpoolController().lib_controllers:
            library, size = pool.internal_api, pool.num_threads
            defaults = self._defaults if library in variables else self._openblas_defaults
            if variables.get(library, {OPENBLAS}) <= free and size in defaults - {threads}:
                pool.set_num_threads(threads)
