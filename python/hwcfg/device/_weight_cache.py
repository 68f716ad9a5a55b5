"""The Python side of WeightCache. Its hash table, eviction policy and uploads are in C."""

import atexit
import sys
import weakref
from typing import Any, NoReturn

from hwcfg import _tensor
from hwcfg._base.arguments import whole_number
from hwcfg._tensor import CudaTensor
from hwcfg.device import _placement, _sources

_prefetching: "weakref.WeakValueDictionary[int, WeightCache]" = weakref.WeakValueDictionary()


def checked_capacity(capacity_bytes: object) -> int | None:
    if capacity_bytes is None:
        return None
    return whole_number("capacity_bytes", capacity_bytes, minimum=0)


class WeightCache(_tensor.Cache):
    """Keeps weights on one GPU by name, within a memory budget. Supports `len` and `in`.

    The cache is thread-safe, and creating it does not start CUDA. Evicting or clearing never
    invalidates a tensor that is still referenced. The eviction policy assumes that the weights are
    used in the same order again and again, as a model's layers are.

    Args:
        gpu_id: The GPU's index.
        capacity_bytes: The budget in bytes. With None, weights are evicted only if the GPU is full.

    Raises:
        TypeError: An argument is not a whole number.
        ValueError: An argument is negative.

    Example:
        >>> import numpy as np
        >>> from hwcfg.device import WeightCache
        >>> cache = WeightCache(0, capacity_bytes=1 << 30)
        >>> cache.prefetch("embedding", np.zeros((8, 4), np.float32))
        >>> cache.get("embedding").shape, cache.get("head")
        ((8, 4), None)
    """

    __module__ = "hwcfg.device"

    def __init__(self, gpu_id: int, *, capacity_bytes: int | None = None) -> None:
        gpu = _placement.checked_gpu_index(whole_number("gpu_id", gpu_id, minimum=0))
        capacity = checked_capacity(capacity_bytes)
        self._open(gpu, None if capacity is None else min(capacity, sys.maxsize))
        self._gpu = gpu
        self._capacity = capacity

    @property
    def gpu_id(self) -> int:
        """The GPU's index."""
        return self._gpu

    @property
    def capacity_bytes(self) -> int | None:
        """The budget in bytes, or None for no limit."""
        return self._capacity

    def put(self, key: str, tensor: Any) -> CudaTensor:
        """Stores a weight under `key`, replacing any old one. Uploads it if it is not on this GPU.

        Args:
            key: The weight's name.
            tensor: Anything that `ensure_on` takes.

        Returns:
            The weight on the GPU. A weight larger than the whole budget is returned but not cached.
            If the upload fails, the key keeps its old weight.

        Raises:
            TypeError: `key` is not a string, or `tensor` is not a tensor.
            DeviceError: The GPU does not exist, or a CUDA call failed.
            OutOfMemoryError: The GPU is full even after evicting cached weights.
        """
        self.__contains__(key)  # raises TypeError for a wrong key before any work is done
        return self._load(key, _sources.as_source(tensor), True)

    def prefetch(self, key: str, tensor: Any) -> None:
        """Starts an upload in the background, unless the key is cached, and returns at once.

        A failed upload is counted in `stats()`, and the next `ensure_on_cached` tries again.

        Args:
            key: The weight's name.
            tensor: Anything that `ensure_on` takes. It must not change until the upload is done.

        Raises:
            TypeError: `key` is not a string, or `tensor` is not a tensor.
            DeviceError: There is no driver or runtime.
        """
        if not self._mark_prefetched(key):
            _prefetching[id(self)] = self
            self._prefetch(key, _sources.as_source(tensor))

    def stats(self) -> dict[str, int]:
        """Returns the cache's counters.

        Returns:
            A dict. `hits`, `misses`, `uploads`, `uploaded_bytes`, `evictions` and
            `prefetch_failures` are totals since the cache was created. `entries`, `bytes` and
            `pending` (unfinished uploads) are current values.
        """
        return self._stats()

    def __repr__(self) -> str:
        return f"WeightCache({self._gpu}, capacity_bytes={self._capacity})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WeightCache holds GPU memory and cannot be pickled or copied")


@atexit.register
def _stop_prefetching() -> None:
    """Stops the prefetch threads, which must not use CUDA or an array while the process exits."""
    if not _tensor.forked():
        for cache in list(_prefetching.values()):
            cache._stop()
