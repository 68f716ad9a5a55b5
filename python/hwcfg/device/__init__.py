"""Loads models and checkpoints, copies tensors to NVIDIA GPUs, caches weights and places layers."""

from typing import Any

from hwcfg import _tensor
from hwcfg._base import errors
from hwcfg._tensor import CudaTensor
from hwcfg.device import _dtypes, _host_array, _placement, _sources
from hwcfg.device._cuda_runtime import cuda_available
from hwcfg.device._dispatcher import DeviceDispatcher
from hwcfg.device._placement import DevicePlacement, Target
from hwcfg.device._pretrained import load_model
from hwcfg.device._weight_cache import WeightCache
from hwcfg.device._weights import load_weights, open_weights

__all__ = [
    "CudaTensor",
    "DeviceDispatcher",
    "DevicePlacement",
    "WeightCache",
    "cuda_available",
    "ensure_on",
    "ensure_on_cached",
    "load_model",
    "load_weights",
    "open_weights",
]


_tensor.set_callbacks(
    device_error=errors.DeviceError,
    out_of_memory_error=errors.OutOfMemoryError,
    placement_of_gpu=_placement.from_index,
    describe_dtype=_dtypes.describe,
    numpy_dtype=_dtypes.numpy_dtype,
    type_string=_dtypes.array_interface_typestr,
    with_dlpack=_host_array.with_dlpack,
)


def ensure_on(tensor: Any, target: Target) -> Any:
    """Copies a tensor to `target`, unless it is there already.

    Args:
        tensor: A NumPy array, a CudaTensor, any DLPack producer or a value of `open_weights`, with
            any strides and any fixed-width dtype. You may modify it once this returns.
        target: A DevicePlacement, a string such as "cuda:1", a GPU's index or a torch.device.

    Returns:
        `tensor` itself if it is on `target`, and otherwise a CudaTensor or NumPy array with the
        same bits. `torch.from_dlpack` wraps either without a copy, even in bfloat16 or float8.

    Raises:
        TypeError: `tensor` is not a tensor, or is an object, structured or masked array.
        DeviceError: `target` is malformed or does not exist, or a CUDA call failed.
        OutOfMemoryError: The GPU is full.
        MemoryError: `tensor` is in a file, and there is not enough host memory to read it.
        OSError, ValueError: `tensor` is in a file that cannot be read, or has changed.

    Example:
        >>> import numpy as np
        >>> from hwcfg.device import ensure_on
        >>> on_gpu = ensure_on(np.arange(3, dtype=np.int32), "cuda:0")
        >>> on_gpu
        CudaTensor(shape=(3,), dtype=int32, device='cuda:0')
        >>> ensure_on(on_gpu, "cpu").tolist()
        [0, 1, 2]
    """
    gpu = _placement.device_index(target)
    if _sources.device_index(tensor) == gpu:
        return tensor
    if gpu == _placement.CPU_INDEX:
        return _sources.to_host(tensor)
    return _tensor.to_gpu(_sources.as_source(tensor), gpu)


def ensure_on_cached(tensor: Any, target: Target, cache: WeightCache | None, key: str) -> Any:
    """Returns a weight from a GPU's cache, and uploads it first if it is not cached.

    If several threads ask for the same key at once, the weight is uploaded only once.

    Args:
        tensor: Anything that `ensure_on` takes. On a hit only its shape and dtype are read.
        target: Where the weight is wanted, as for `ensure_on`. The CPU bypasses the cache.
        cache: The cache of `target`'s GPU, or None to copy without one.
        key: The weight's name in the cache.

    Returns:
        The cached CudaTensor or, where the cache is bypassed, what `ensure_on` returns.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `cache` belongs to another GPU, or has a different shape or dtype under `key`.
        DeviceError: `target` is malformed or does not exist, or a CUDA call failed.
        OutOfMemoryError: The GPU is full even after evicting cached weights.

    Example:
        >>> import numpy as np
        >>> from hwcfg.device import WeightCache, ensure_on_cached
        >>> cache, weight = WeightCache(0), np.ones((4, 4), np.float16)
        >>> first = ensure_on_cached(weight, "cuda:0", cache, "blocks.0.attn")
        >>> ensure_on_cached(weight, "cuda:0", cache, "blocks.0.attn") is first
        True
    """
    gpu = _placement.device_index(target)
    if cache is not None and not isinstance(cache, WeightCache):
        raise TypeError(f"cache must be a WeightCache or None, not {type(cache).__name__}")
    if cache is None or gpu == _placement.CPU_INDEX:
        return ensure_on(tensor, target)
    if cache._gpu != gpu:
        raise ValueError(f"cache is for cuda:{cache._gpu}, but target is cuda:{gpu}")
    cached = cache.get(key)
    if cached is None:
        tensor = _sources.as_source(tensor)
        cached = cache._load(key, tensor, False)
        given = _sources.source_shape_and_dtype(tensor)
    elif cached._matches(tensor):
        return cached
    else:
        given = _sources.shape_and_dtype(tensor)
    if given != (cached.shape, cached._dtype_name):
        raise ValueError(
            f"the cache holds {key!r} as {cached._dtype_name} of shape {cached.shape}, but tensor "
            f"is {given[1]} of shape {given[0]}; give each weight its own key"
        )
    return cached
