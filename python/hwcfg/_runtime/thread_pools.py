"""Sizes the thread pools of the numeric libraries, except those that the user has sized."""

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
_MAX_NUMEXPR_THREADS = 64
# OpenBLAS starts a thread for each CPU, up to a limit that its packager chose.
_OPENBLAS_LIMITS = {24, 32, 64, 128, 256}
# The packages that bring a BLAS or OpenMP of their own; the rest import one of these.
_POOL_PACKAGES = ("numpy", "torch")


def _variable_value(name: str, threads: int) -> str:
    return str(min(threads, _MAX_NUMEXPR_THREADS) if name == NUMEXPR else threads)


def _torchrun_set_omp_threads() -> bool:
    """Whether OMP_NUM_THREADS=1 is torchrun's default for several ranks, and not the user's."""
    if not share.under_torchrun() or os.environ.get("LOCAL_WORLD_SIZE") == "1":
        return False
    parent_environment = b"\0" + (_core.read_file(None, f"proc/{os.getppid()}/environ") or b"")
    # A wrapper script between torchrun and this rank hides torchrun's own environment.
    parent_is_wrapper = b"\0TORCHELASTIC_RUN_ID=" in parent_environment
    return parent_is_wrapper or b"\0OMP_NUM_THREADS=1\0" not in parent_environment


def _automatic_value(name: str) -> int | None:
    """Returns the variable's thread count if an earlier bind() or torchrun set it, else None."""
    value, earlier = os.environ.get(name), share.last_binding()
    if earlier and name in earlier.variables:
        return earlier.threads if value == _variable_value(name, earlier.threads) else None
    if (name, value) == (OPENMP, "1") and not earlier and _torchrun_set_omp_threads():
        return 1
    return None


def _excess_pbs_threads(threads: int) -> int:
    """Returns OMP_NUM_THREADS if PBS Pro set it and it exceeds the rank's `threads`, else 0.

    PBS Pro sets the variable for a single process, but every rank inherits it.
    """
    if "NCPUS" not in os.environ:
        return 0
    from hwcfg._machine import grant

    given = grant.pbs_threads()
    return given if given > threads and os.environ.get(OPENMP) == str(given) else 0


def set_by_user(threads: int) -> list[str]:
    """Returns the thread-count variables that the user set. `threads` is the rank's share."""
    names = [
        name
        for name in VARIABLES
        if os.environ.get(name, "").strip() and not _automatic_value(name)
    ]
    return [name for name in names if not (name == OPENMP and _excess_pbs_threads(threads))]


class ThreadPools:
    """The thread pools that bind() may resize. Create it before changing the environment.

    A loaded library does not report who sized its pool. A size counts as the user's choice unless
    it matches a variable that was set automatically or, failing that, one of `default_sizes`.
    """

    def __init__(self, default_sizes: set[int], threads: int) -> None:
        user_variables = set_by_user(threads)
        if OPENMP in user_variables:
            user_variables += _FOLLOW_OPENMP
        self.variables = tuple(name for name in VARIABLES if name not in user_variables)
        # An earlier call's values would overrule an OMP_NUM_THREADS that the user has set since.
        self._outdated = [name for name in user_variables if _automatic_value(name)]
        automatic = _automatic_value(OPENMP) or _excess_pbs_threads(threads)
        self._defaults = {automatic} if automatic else default_sizes
        self._openblas_defaults = self._defaults | (set() if automatic else _OPENBLAS_LIMITS)

    def resize(self, threads: int) -> None:
        os.environ.update({name: _variable_value(name, threads) for name in self.variables})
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
        resizable = {*self.variables}
        if (
            torch
            and has_torch
            and for_openmp <= resizable
            and torch.get_num_threads() in self._defaults
        ):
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
            if variables.get(library, {OPENBLAS}) <= resizable and size in defaults - {threads}:
                pool.set_num_threads(threads)
