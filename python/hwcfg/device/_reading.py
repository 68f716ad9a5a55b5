"""Memory for stored tensors, and running the C reads that fill it."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwcfg import _tensor
from hwcfg.device import _descriptors, _room, _settings
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._host_array import Array, with_dlpack

_BLOCK = _tensor.DIRECT_BLOCK
_HUGE_PAGE = 2 << 20
# Neighbours in a file share a buffer, which lives until all of them are dropped. Small tensors
# share only with each other, so that keeping a model's biases does not keep its matrices.
_SHARED_BUFFER_BYTES = 32 << 20
_SMALL_TENSOR_BYTES = 1 << 20
_ARRAY_OBJECT_BYTES = 512  # an array, its shape and its place in the result
_REPORT_SECONDS = 0.05
_CANCEL_SECONDS = 0.05


class Read(NamedTuple):
    """Tensors that have their memory, and the call that fills them."""

    tensors: dict[str, Any]
    run: Callable[[_tensor.Progress], None]
    size: int  # what `run` counts up to, padding included
    demand: _room.Demand | None = None  # on the host's memory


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


def _blocks(run: list[StoredTensor]) -> tuple[int, int]:
    """The offset and the size of the whole blocks that hold these neighbours."""
    start, end = run[0].entry.start // _BLOCK * _BLOCK, run[-1].entry.end
    return start, end + -end % _BLOCK - start


def _buffer(size: int, lead: int, *, streamed: bool) -> Array:
    """Starts `lead` bytes past a page boundary.

    On the heap, huge pages can pad a large buffer by half, and its memory may never go back to the
    OS. Only a streamed tensor goes there, since reusing the last one's memory is twice as fast.
    """
    if size >= _HUGE_PAGE and not streamed:
        return _tensor.allocate_pages(lead + size)[lead:]
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else _BLOCK
    memory = np.empty(size + boundary + lead, np.uint8)
    start = -memory.__array_interface__["data"][0] % boundary + lead
    return memory[start : start + size]


def for_host(stored: Sequence[StoredTensor], path: str, *, streamed: bool = False) -> Read:
    """Each buffer mirrors whole blocks of its file, so that direct reads land in place.

    Raises MemoryError, naming `path`, if the buffers cannot all be filled.
    """
    runs = [(run, *_blocks(run)) for run in _runs(stored)]
    held = sum(size + 2 * _BLOCK + len(run) * _ARRAY_OBJECT_BYTES for run, _, size in runs)
    threads = min(_settings.read_threads(), _room.Demand(path, held).check())
    if any(run[0].file.released for run, _, _ in runs):
        threads = min(threads, _descriptors.files_to_open_briefly())
    arrays, ranges = {}, []
    for run, start, size in runs:
        buffer = _buffer(size, _lead(run[0]), streamed=streamed)
        if any(tensor.nbytes for tensor in run):
            ranges.append((run[0].file, start, buffer))
        for tensor in run:
            array: Array = np.ndarray(
                tensor.shape, tensor.dtype, buffer, tensor.entry.start - start
            )
            arrays[tensor.entry.name] = with_dlpack(array)
    size = sum(buffer.size for _, _, buffer in ranges)
    read = partial(_tensor.read_to_host, tuple(ranges), threads)
    return Read(arrays, read, size, _room.Demand(path, size))


def source_of(tensor: StoredTensor) -> "_tensor.StoredSource":
    return tensor.file, tensor.entry.start, tensor.shape, tensor.entry.description


def for_gpu(stored: Sequence[StoredTensor], gpu: int) -> Read:
    """The CUDA Runtime must be loaded."""
    tensors = {t.entry.name: _tensor.allocate_like(source_of(t), gpu) for t in stored}
    ranges = tuple((t.file, t.entry.start, tensors[t.entry.name]) for t in stored if t.nbytes)
    return Read(tensors, partial(_tensor.read_to_gpu, ranges), sum(t.nbytes for t in stored))


def _fill_one(read: Read, report: Callable[[int], None]) -> None:
    """Reads on another thread, so that this one can take Ctrl-C, watch the memory and report.

    That thread keeps the memory alive, so an interrupt need not wait for a slow disk.
    """
    progress, finished, failures = _tensor.Progress(), threading.Event(), []
    demand = read.demand

    def work(calls: list[Callable[[_tensor.Progress], None]]) -> None:
        try:
            calls.pop()(progress)
        except Exception as error:
            failures.append(error.with_traceback(None))
        finally:
            finished.set()

    def pace() -> float:
        return min(demand.pace(progress), _REPORT_SECONDS) if demand else _REPORT_SECONDS

    pause = pace()
    reader = threading.Thread(target=work, args=([read.run],), name="hwcfg reader", daemon=False)
    try:
        reader.start()
        while not finished.wait(pause):
            report(progress.bytes_done())
            pause = pace()
    except BaseException as error:
        progress.cancel()
        if reader.is_alive():  # whoever catches a MemoryError needs the memory back first
            finished.wait(None if isinstance(error, MemoryError) else _CANCEL_SECONDS)
        raise
    if failures:
        raise failures.pop()


def fill(reads: Sequence[Read], report: Callable[[float], object]) -> None:
    """Runs the reads in turn. `report` gets the share that is done, about 20 times a second."""
    size, before = sum(read.size for read in reads) or 1, 0
    reported = time.monotonic()

    def report_if_due(done: int) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            report((before + done) / size)
            reported = time.monotonic()

    for read in reads:
        _fill_one(read, report_if_due)
        before += read.size


@contextlib.contextmanager
def releasing_on_error() -> Iterator[None]:
    """A caller who keeps an exception, as a notebook does, must not keep the tensors with it."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _read_alone(tensor: StoredTensor) -> Array:
    read = for_host([tensor], tensor.file.path, streamed=True)
    _fill_one(read, lambda done: None)
    array: Array = read.tensors[tensor.entry.name]
    return array


def to_host(tensor: StoredTensor) -> Array:
    with releasing_on_error():
        return _read_alone(tensor)
