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
    """Weights on one GPU, by name, within `capacity_bytes` (None: until the GPU is full).

    Thread-safe. Evicting or clearing never invalidates a tensor that someone holds.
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
        return self._gpu

    @property
    def capacity_bytes(self) -> int | None:
        return self._capacity

    def put(self, key: str, tensor: Any) -> CudaTensor:
        """Stores `tensor` in place of the key's old one, uploading it unless it is on this GPU."""
        self.__contains__(key)  # a wrong key is reported before any work
        return self._load(key, _sources.source_of(tensor), True)

    def prefetch(self, key: str, tensor: Any) -> None:
        """Starts the upload in the background. `tensor` must not change until it is done."""
        if not self._expect(key):
            _prefetching[id(self)] = self
            self._prefetch(key, _sources.source_of(tensor))

    def stats(self) -> dict[str, int]:
        """Counts since the cache was made, and what it holds now."""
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
