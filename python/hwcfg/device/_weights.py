"""`load_weights` reads a whole checkpoint, and `open_weights` reads it one tensor at a time."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from hwcfg import _tensor
from hwcfg._base.errors import DeviceError
from hwcfg._base.user_files import StrPath
from hwcfg.device import (
    _checkpoint,
    _cuda_runtime,
    _folders,
    _host_memory,
    _placement,
    _progress,
    _reading,
    _settings,
)
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._placement import CPU_INDEX, Target


def _allocate_and_read(
    path: str, by_device: dict[int, list[StoredTensor]], report: Callable[[float], None]
) -> dict[str, Any]:
    """Allocates every tensor before reading any, so that a lack of memory is reported at once.

    The host's tensors are read last, after CUDA and the pinned buffers have taken their host
    memory.
    """
    gpus = [gpu for gpu in by_device if gpu != CPU_INDEX]
    on_host = (
        [_reading.prepare_host_read(by_device[CPU_INDEX], path)] if CPU_INDEX in by_device else []
    )
    if gpus:
        _cuda_runtime.load()
        _host_memory.MemoryDemand(path, len(gpus) * _settings.for_copies().ring_bytes).check()
    reads = [_reading.prepare_gpu_read(by_device[gpu], gpu) for gpu in gpus] + on_host
    _reading.run_reads(reads, report)
    return {name: tensor for read in reads for name, tensor in read.tensors.items()}


def load_weights(
    path: StrPath,
    target: "Target | Callable[[str], Target | None]",
    *,
    revision: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Reads a safetensors checkpoint into host or GPU memory, on several threads.

    Data in the OS page cache is copied from there. A process that is alone on its node reads
    the rest with direct I/O. Ranks that share a node read it through the page cache, so that the
    disk is read only once. A load to a GPU uses no host memory but a few pinned staging buffers.
    Ctrl-C stops the load.

    Args:
        path: A .safetensors file, a sharded model's index, a folder that has either, or the name
            of a repository on the Hugging Face Hub, whose checkpoint is downloaded first.
        target: Where the tensors go, as for `ensure_on`. It can also be a function that takes a
            tensor's name and returns its device, or None to skip the tensor. A shard whose tensors
            are all skipped is not downloaded.
        revision: The repository's branch, tag or commit.
        progress: Called with the bytes done and the total bytes, about 20 times a second and once
            at the end, on the calling thread. An exception from it stops the load. Without it, a
            long load shows a progress bar on a terminal.

    Returns:
        The tensors by name, in file order: NumPy arrays on the CPU and CudaTensors on a GPU.
        `torch.from_dlpack` wraps each without a copy, even in bfloat16 or float8.

    Raises:
        ValueError: The checkpoint is malformed or incomplete, or a file changed during the load.
        OSError: `path` does not exist, or a file cannot be downloaded or read.
        TypeError: An argument has the wrong type.
        MemoryError: There is not enough host memory for the CPU's tensors, at the start or because
            other processes took memory during the load.
        OutOfMemoryError: A GPU has too little free memory for its tensors. Nothing has been read.
        DeviceError: A placement is malformed or does not exist, or a CUDA call failed.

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
    _progress.check_callback(progress)
    if not callable(target):
        _placement.device_index(target)  # a wrong target is reported even if there are no tensors

    @functools.cache
    def device_of(name: str) -> int | None:
        place = target(name) if callable(target) else target
        return None if place is None else _placement.device_index(place, f"the target of {name!r}")

    shards = _checkpoint.find_shards(
        _folders.locate(path, revision), lambda name: device_of(name) is not None
    )
    stored = _checkpoint.open_shards(shards, direct=_settings.direct_io(preferred_when_alone=True))
    by_device: dict[int, list[StoredTensor]] = {}
    for name, tensor in stored.items():
        if (gpu := device_of(name)) is not None:
            by_device.setdefault(gpu, []).append(tensor)
    total = sum(tensor.nbytes for tensors in by_device.values() for tensor in tensors)

    with _progress.callback_or_bar(progress, os.fsdecode(path)) as show:

        def report(fraction: float) -> None:
            show(min(int(fraction * total), total), total)

        try:
            with _reading.releasing_on_error():
                loaded = _allocate_and_read(os.fsdecode(path), by_device, report)
        except Exception:
            for gpu in by_device:
                with contextlib.suppress(DeviceError):
                    _tensor.trim(gpu)
            raise
        report(1)
    return {name: loaded[name] for name in stored if name in loaded}


def open_weights(path: StrPath, *, revision: str | None = None) -> Mapping[str, StoredTensor]:
    """Opens a safetensors checkpoint and reads only its headers, so that it can be streamed.

    A tensor is read each time that `ensure_on`, `ensure_on_cached` or a WeightCache needs it. Reads
    use the page cache, unless the checkpoint is larger than half of the free memory and the process
    is the only rank on its node.

    Args:
        path: A .safetensors file, a sharded model's index, a folder that has either, or the name
            of a repository on the Hugging Face Hub, whose checkpoint is downloaded first.
        revision: The repository's branch, tag or commit.

    Returns:
        A read-only mapping with the same keys as the result of `load_weights`. Its values are
        tensors that are still on disk, each with `shape`, `dtype` and `nbytes`. A file is closed
        when its tensors are dropped.

    Raises:
        ValueError: The checkpoint is malformed or incomplete.
        OSError: `path` does not exist, or a file cannot be downloaded or read.

    Example:
        >>> import tempfile, numpy as np, safetensors.numpy
        >>> from hwcfg.device import WeightCache, ensure_on_cached, open_weights
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     safetensors.numpy.save_file({"head": np.ones(8)}, f"{folder}/model.safetensors")
        ...     weights, cache = open_weights(folder), WeightCache(0, capacity_bytes=1 << 30)
        ...     ensure_on_cached(weights["head"], "cuda:0", cache, "head")
        CudaTensor(shape=(8,), dtype=float64, device='cuda:0')
    """
    shards = _checkpoint.find_shards(_folders.locate(path, revision))
    # Streaming reads the same bytes on every pass, and direct I/O would never cache them.
    size = sum(os.path.getsize(shard.path) for shard in shards)
    too_large_to_cache = 2 * size > (_host_memory.available() or 0)
    direct = _settings.direct_io(preferred_when_alone=too_large_to_cache)
    return MappingProxyType(_checkpoint.open_shards(shards, direct=direct))
