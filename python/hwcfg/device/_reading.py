"""Memory for stored tensors, and running the C reads that fill it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwcfg import _tensor
from hwcfg.device import _settings
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._host_array import Array, with_dlpack

_BLOCK = _tensor.DIRECT_BLOCK
_HUGE_PAGE = 2 << 20
# Neighbours in a file share a buffer, which lives until all of them are dropped. Small tensors
# share only with each other, so that keeping a model's biases does not keep its matrices.
_SHARED_BUFFER_BYTES = 32 << 20
_SMALL_TENSOR_BYTES = 1 << 20
_REPORT_SECONDS = 0.05
_CANCEL_SECONDS = 0.05


class Read(NamedTuple):
    """Tensors that have their memory, and the call that fills them."""

    tensors: dict[str, Any]
    run: Callable[[_tensor.Progress], None]
    size: int  # what `run` counts up to, padding included


def _lead(first: StoredTensor) -> int:
    """How far a buffer is shifted to align its first tensor. Old files have unpadded headers."""
    return -first.entry.start % first.entry.description[1]


def _shares_buffer(run: list[StoredTensor], tensor: StoredTensor) -> bool:
    first, entry = run[0], tensor.entry
    return (
        tensor.file is first.file
        and entry.start == run[-1].entry.end
        and entry.end - first.entry.start <= _SHARED_BUFFER_BYTES
        and (tensor.nbytes < _SMALL_TENSOR_BYTES) == (first.nbytes < _SMALL_TENSOR_BYTES)
        and (entry.start + _lead(first)) % entry.description[1] == 0
    )


def _runs(tensors: Sequence[StoredTensor]) -> Iterator[list[StoredTensor]]:
    run: list[StoredTensor] = []
    for tensor in tensors:
        if run and not _shares_buffer(run, tensor):
            yield run
            run = []
        run.append(tensor)
    if run:
        yield run


def _buffer(size: int, lead: int) -> Array:
    """Starts `lead` bytes past a page boundary. NumPy asks for huge pages from 4 MiB upward."""
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else _BLOCK
    memory = np.empty(size + boundary + lead, np.uint8)
    start = -memory.__array_interface__["data"][0] % boundary + lead
    return memory[start : start + size]


def for_host(stored: Sequence[StoredTensor]) -> Read:
    """Each buffer mirrors whole blocks of its file, so that direct reads land in place."""
    arrays, ranges = {}, []
    for run in _runs(stored):
        start = run[0].entry.start // _BLOCK * _BLOCK
        end = run[-1].entry.end + -run[-1].entry.end % _BLOCK
        buffer = _buffer(end - start, _lead(run[0]))
        if any(tensor.nbytes for tensor in run):
            ranges.append((run[0].file, start, buffer))
        for tensor in run:
            array: Array = np.ndarray(
                tensor.shape, tensor.dtype, buffer, tensor.entry.start - start
            )
            arrays[tensor.entry.name] = with_dlpack(array)
    read = partial(_tensor.read_to_host, tuple(ranges), _settings.read_threads())
    return Read(arrays, read, sum(buffer.size for _, _, buffer in ranges))


def source_of(tensor: StoredTensor) -> "_tensor.StoredSource":
    return tensor.file, tensor.entry.start, tensor.shape, tensor.entry.description


def for_gpu(stored: Sequence[StoredTensor], gpu: int) -> Read:
    """The CUDA Runtime must be loaded."""
    tensors = {t.entry.name: _tensor.allocate_like(source_of(t), gpu) for t in stored}
    ranges = tuple((t.file, t.entry.start, tensors[t.entry.name]) for t in stored if t.nbytes)
    return Read(tensors, partial(_tensor.read_to_gpu, ranges), sum(t.nbytes for t in stored))


def fill(reads: Sequence[Read], report: Callable[[float], object] | None = None) -> None:
    """Runs the reads on another thread, so that this one can take Ctrl-C and call `report`.

    `report` gets the share that is done. That thread keeps the memory alive, so an interrupt need
    not wait for a slow disk.
    """
    progress, finished, failures = _tensor.Progress(), threading.Event(), []
    size = sum(read.size for read in reads) or 1

    def work(calls: list[Callable[[_tensor.Progress], None]]) -> None:
        try:
            while calls:
                calls.pop(0)(progress)
        except Exception as error:
            failures.append(error.with_traceback(None))
        finally:
            calls.clear()
            finished.set()

    try:
        calls = [read.run for read in reads]
        threading.Thread(target=work, args=(calls,), name="hwcfg reader", daemon=False).start()
        while not finished.wait(_REPORT_SECONDS):
            if report:
                report(progress.bytes_done() / size)
    except BaseException:
        progress.cancel()
        finished.wait(_CANCEL_SECONDS)
        raise
    if failures:
        raise failures.pop()


def to_host(tensor: StoredTensor) -> Array:
    read = for_host([tensor])
    fill([read])
    array: Array = read.tensors[tensor.entry.name]
    return array
