"""Tensors on NVIDIA GPUs: fast copies, a cache of weights, and a placement for each layer."""

from typing import Any as _Any

from hwcfg import _tensor
from hwcfg._tensor import CudaTensor
from hwcfg.device import _placement, _sources
from hwcfg.device._cuda_runtime import cuda_available
from hwcfg.device._dispatcher import DeviceDispatcher
from hwcfg.device._placement import DevicePlacement
from hwcfg.device._weight_cache import WeightCache

__all__ = [
    "CudaTensor",
    "DeviceDispatcher",
    "DevicePlacement",
    "WeightCache",
    "cuda_available",
    "ensure_on",
    "ensure_on_cached",
]


def ensure_on(tensor: _Any, target: _Any) -> _Any:
    """`tensor` itself if it is on `target`, else a CudaTensor or NumPy array with the same bits.

    `tensor` is a NumPy array, a CudaTensor or any DLPack producer. `target` is a DevicePlacement,
    a string such as "cuda:1" or a torch.device.
    """
    gpu = _placement.gpu_of(target)
    if _sources.gpu_of(tensor) == gpu:
        return tensor
    source = _sources.source_of(tensor)
    return _tensor.to_gpu(source, gpu) if gpu >= 0 else _sources.to_host(source)


def ensure_on_cached(tensor: _Any, target: _Any, cache: WeightCache | None, key: str) -> _Any:
    """The CudaTensor that `cache` has for `key`, uploading `tensor` first if it has none.

    With the CPU as `target`, or with no cache, this is `ensure_on`.
    """
    gpu = _placement.gpu_of(target)
    if cache is not None and not isinstance(cache, WeightCache):
        raise TypeError(f"cache must be a WeightCache or None, not {type(cache).__name__}")
    if cache is None or gpu < 0:
        return ensure_on(tensor, target)
    if cache._gpu != gpu:
        raise ValueError(f"cache is for cuda:{cache._gpu}, but target is cuda:{gpu}")
    cached = cache.get(key)
    if cached is None:
        tensor = _sources.source_of(tensor)
        cached = cache._load(key, tensor, False)
        given = _sources.form_of_source(tensor)
    elif cached._matches(tensor):
        return cached
    else:
        given = _sources.form_of(tensor)
    if given != (cached.shape, cached._dtype_name):
        raise ValueError(
            f"the cache holds {key!r} as {cached._dtype_name} of shape {cached.shape}, but tensor "
            f"is {given[1]} of shape {given[0]}; give each weight its own key"
        )
    return cached
