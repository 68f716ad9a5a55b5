"""The weight cache's arguments and lifetime; its table, policy and uploads are in C."""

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
    """Weights on one GPU, by name, within a budget. Also supports `len` and `in`.

    It is thread-safe, and making one does not start CUDA. Evicting or clearing never invalidates a
    tensor that someone holds. Eviction expects the weights to be used in a cycle, as layers are.

    Args:
        gpu_id: The GPU's index.
        capacity_bytes: The most that the cache keeps. With None it evicts when the GPU is full.

    Raises:
        TypeError: An argument is no whole number.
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
        gpu = _placement.checked_gpu(whole_number("gpu_id", gpu_id, minimum=0))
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
        """The most that the cache keeps, or None for no limit."""
        return self._capacity

    def put(self, key: str, tensor: Any) -> CudaTensor:
        """Stores a weight in place of the key's old one, uploading it unless it is on this GPU.

        Args:
            key: The weight's name.
            tensor: Anything that `ensure_on` takes.

        Returns:
            The weight on the GPU. One that is larger than the whole budget is not kept. If the
            upload fails, the key keeps its old weight.

        Raises:
            TypeError: `key` is no string, or `tensor` is no tensor.
            DeviceError: The GPU is absent, or a CUDA call failed.
            OutOfMemoryError: The GPU is full even after evicting.
        """
        self.__contains__(key)  # a wrong key is reported before any work
        return self._load(key, _sources.source_of(tensor), True)

    def prefetch(self, key: str, tensor: Any) -> None:
        """Starts an upload in the background, unless the key is cached, and returns at once.

        A failed upload is counted in `stats()`, and the next `ensure_on_cached` tries again.

        Args:
            key: The weight's name.
            tensor: Anything that `ensure_on` takes. It must not change until the upload is done.

        Raises:
            TypeError: `key` is no string, or `tensor` is no tensor.
            DeviceError: There is no driver or runtime.
        """
        if not self._mark_prefetched(key):
            _prefetching[id(self)] = self
            self._prefetch(key, _sources.source_of(tensor))

    def stats(self) -> dict[str, int]:
        """What the cache has done, and what it holds.

        Returns:
            `hits`, `misses`, `uploads`, `uploaded_bytes`, `evictions` and `prefetch_failures` since
            it was made; and its present `entries`, `bytes` and `pending` uploads.
        """
        return self._stats()

    def __repr__(self) -> str:
        return f"WeightCache({self._gpu}, capacity_bytes={self._capacity})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WeightCache holds GPU memory and cannot be pickled or copied")


@atexit.register
def _stop_prefetching() -> None:
    """No thread may still be in CUDA, or reading an array, when the process tears them down."""
    if not _tensor.forked():
        for cache in list(_prefetching.values()):
            cache._stop()
