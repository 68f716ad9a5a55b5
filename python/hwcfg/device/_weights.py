"""Checkpoints as a source of weights: all at once, or one tensor at a time."""

import contextlib
import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from hwcfg import _tensor
from hwcfg._base.errors import DeviceError
from hwcfg._base.user_files import StrPath
from hwcfg.device import _checkpoint, _cuda_runtime, _placement, _reading, _room, _settings
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._placement import Target


def _load(
    path: str, by_gpu: dict[int, list[StoredTensor]], report: Callable[[float], None]
) -> dict[str, Any]:
    """Allocates everything first, so that a device that is too small shows before any read.

    The host is filled last, when CUDA and the pinned rings have taken their part of its memory.
    """
    gpus = [gpu for gpu in by_gpu if gpu >= 0]
    on_host = [_reading.for_host(by_gpu[-1], path)] if -1 in by_gpu else []
    if gpus:
        _cuda_runtime.load()
        _room.Demand(path, len(gpus) * _settings.for_copies().ring_bytes).check()
    reads = [_reading.for_gpu(by_gpu[gpu], gpu) for gpu in gpus] + on_host
    _reading.fill(reads, report)
    return {name: tensor for read in reads for name, tensor in read.tensors.items()}


def load_weights(
    path: StrPath,
    target: "Target | Callable[[str], Target | None]",
    *,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Reads a safetensors checkpoint into host or GPU memory, on several threads.

    What the page cache holds is copied from there. A lone process reads the rest with direct I/O,
    and a node's ranks read it through the cache, so that the disk is read once. On the way to a
    GPU, the only host memory used is the ring of pinned buffers. Ctrl-C stops the load.

    Args:
        path: A .safetensors file, a sharded model's index, or a folder that has either.
        target: Where the tensors go, as for `ensure_on`. Or a function from a tensor's name to such
            a place, or to None to skip the tensor.
        progress: Called with the bytes done and the bytes in all, about 20 times a second and once
            at the end, on the calling thread. An exception from it stops the load.

    Returns:
        The tensors by name, in the files' order: NumPy arrays on the CPU and CudaTensors on a GPU.
        `torch.from_dlpack` takes each without a copy, bfloat16 and float8 included.

    Raises:
        ValueError: The checkpoint is malformed or incomplete, or a file changed during the load.
        OSError: `path` does not exist, or a file cannot be read.
        TypeError: An argument has the wrong type.
        MemoryError: The host has no room for the tensors placed on it, at the start or because
            other processes took memory during the load.
        OutOfMemoryError: A GPU has no room for its tensors. Nothing has been read.
        DeviceError: A placement is malformed or absent, or a CUDA call failed.

    Example:
        >>> import tempfile, numpy as np, safetensors.numpy
        >>> from hwcfg.device import load_weights
        >>> saved = {"embed": np.ones((8, 4), np.float16), "head": np.zeros(8, np.float16)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     safetensors.numpy.save_file(saved, f"{folder}/model.safetensors")
        ...     weights = load_weights(folder, lambda name: "cpu" if name == "embed" else "cuda:0")
        >>> weights["embed"].shape, weights["head"]
        ((8, 4), CudaTensor(shape=(8,), dtype=float16, device='cuda:0'))
    """
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function or None, not {type(progress).__name__}")
    if not callable(target):
        _placement.gpu_of(target)  # a wrong target is reported even if there are no tensors
    stored = _checkpoint.open_shards(
        _checkpoint.find_shards(path), direct=_settings.direct_io(True)
    )
    by_gpu: dict[int, list[StoredTensor]] = {}
    for name, tensor in stored.items():
        if (place := target(name) if callable(target) else target) is not None:
            gpu = _placement.gpu_of(place, f"the target of {name!r}")
            by_gpu.setdefault(gpu, []).append(tensor)
    total = sum(tensor.nbytes for tensors in by_gpu.values() for tensor in tensors)

    def report(share: float) -> None:
        if progress is not None:
            progress(min(int(share * total), total), total)

    try:
        with _reading.releasing_on_error():
            loaded = _load(os.fsdecode(path), by_gpu, report)
    except Exception:
        for gpu in by_gpu:
            with contextlib.suppress(DeviceError):
                _tensor.trim(gpu)
        raise
    report(1)
    return {name: loaded[name] for name in stored if name in loaded}


def open_weights(path: StrPath) -> Mapping[str, StoredTensor]:
    """Opens a safetensors checkpoint and reads only its headers, so that it can be streamed.

    A tensor is read each time that `ensure_on`, `ensure_on_cached` or a WeightCache needs it. Reads
    use the page cache, unless the checkpoint takes over half of the free memory and the process is
    its node's only rank.

    Args:
        path: A .safetensors file, a sharded model's index, or a folder that has either.

    Returns:
        A read-only mapping from the names that `load_weights` gives to tensors that are still on
        disk, each with `shape`, `dtype` and `nbytes`. A file closes when its tensors are dropped.

    Raises:
        ValueError: The checkpoint is malformed or incomplete.
        OSError: `path` does not exist, or a file cannot be read.

    Example:
        >>> import tempfile, numpy as np, safetensors.numpy
        >>> from hwcfg.device import WeightCache, ensure_on_cached, open_weights
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     safetensors.numpy.save_file({"head": np.ones(8)}, f"{folder}/model.safetensors")
        ...     weights, cache = open_weights(folder), WeightCache(0, capacity_bytes=1 << 30)
        ...     ensure_on_cached(weights["head"], "cuda:0", cache, "head")
        CudaTensor(shape=(8,), dtype=float64, device='cuda:0')
    """
    shards = _checkpoint.find_shards(path)
    # Streaming reads the same bytes on every pass, and direct I/O would never cache them.
    too_large = 2 * sum(os.path.getsize(shard.path) for shard in shards) > (_room.available() or 0)
    return MappingProxyType(_checkpoint.open_shards(shards, direct=_settings.direct_io(too_large)))
