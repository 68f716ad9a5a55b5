"""Allocates memory for a checkpoint's tensors, and runs the C readers that fill it."""

import contextlib
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwcfg import _tensor
from hwcfg.device import _descriptors, _host_memory, _settings
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._host_array import Array, with_dlpack

_BLOCK = _tensor.DIRECT_BLOCK
_HUGE_PAGE = 2 << 20
# Tensors that are adjacent in a file share a buffer, which is freed only when all of them are
# dropped. Small tensors share only with each other, so that keeping a model's biases does not keep
# its weight matrices in memory.
_SHARED_BUFFER_BYTES = 32 << 20
_SMALL_TENSOR_BYTES = 1 << 20
_ARRAY_OBJECT_BYTES = 512  # Python's overhead for an array object, its shape and its dict entry
REPORT_SECONDS = 0.05
_CANCEL_SECONDS = 0.05

Report = Callable[[float], object]  # takes the fraction of the bytes that has been read


class PendingRead(NamedTuple):
    """Tensors that are allocated but not yet filled, and the function that reads them."""

    tensors: dict[str, Any]
    run: Callable[[_tensor.Progress], None]
    size: int  # the bytes that `run` reads, including padding
    demand: _host_memory.MemoryDemand | None = (
        None  # the host memory that `run` fills; None for a GPU
    )


def _alignment_shift(first: StoredTensor) -> int:
    """Returns the bytes by which to shift a buffer so that its first tensor is aligned.

    Old safetensors files do not pad their header, so their tensors can start at any offset.
    """
    return -first.header.start % first.header.dtype.itemsize


def _can_share_buffer(group: list[StoredTensor], tensor: StoredTensor) -> bool:
    first, header = group[0], tensor.header
    return (
        tensor.file is first.file
        and header.start == group[-1].header.end
        and header.end - first.header.start <= _SHARED_BUFFER_BYTES
        and (tensor.nbytes < _SMALL_TENSOR_BYTES) == (first.nbytes < _SMALL_TENSOR_BYTES)
        and (header.start + _alignment_shift(first)) % header.dtype.itemsize == 0
    )


def _group_by_buffer(tensors: Iterable[StoredTensor]) -> Iterator[list[StoredTensor]]:
    group: list[StoredTensor] = []
    for tensor in tensors:
        if group and not _can_share_buffer(group, tensor):
            yield group
            group = []
        group.append(tensor)
    if group:
        yield group


def _block_range(group: list[StoredTensor]) -> tuple[int, int]:
    """Returns the group's offset and size in its file, widened to whole direct-I/O blocks."""
    start, end = group[0].header.start // _BLOCK * _BLOCK, group[-1].header.end
    return start, end + -end % _BLOCK - start


def _allocate_buffer(size: int, shift: int, *, streamed: bool) -> Array:
    """Allocates `size` bytes that start `shift` bytes past a page boundary.

    A large buffer gets its own memory mapping. On the heap, huge pages could make it 50% larger,
    and its memory might never return to the OS. A streamed tensor uses the heap anyway, because
    reusing the previous tensor's memory is twice as fast.
    """
    if size >= _HUGE_PAGE and not streamed:
        return _tensor.allocate_pages(shift + size)[shift:]
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else _BLOCK
    memory = np.empty(size + boundary + shift, np.uint8)
    start = -memory.__array_interface__["data"][0] % boundary + shift
    return memory[start : start + size]


def prepare_host_read(
    stored: Sequence[StoredTensor],
    path: str,
    *,
    streamed: bool = False,
    lifetime: Callable[[StoredTensor], object] = lambda tensor: None,
) -> PendingRead:
    """Allocates NumPy arrays for the tensors, without reading them yet.

    Each buffer covers whole blocks of its file, so direct I/O can read into it without a copy.
    Tensors share a buffer only if `lifetime` gives equal values for them.
    Raises MemoryError, with `path` in the message, if there is not enough host memory.
    """
    runs = (run for _, run in itertools.groupby(stored, lifetime))
    groups = [(group, *_block_range(group)) for run in runs for group in _group_by_buffer(run)]
    needed_bytes = sum(
        size + 2 * _BLOCK + len(group) * _ARRAY_OBJECT_BYTES for group, _, size in groups
    )
    threads = min(_settings.read_threads(), _host_memory.MemoryDemand(path, needed_bytes).check())
    if any(group[0].file.released for group, _, _ in groups):
        threads = min(threads, _descriptors.max_reopening_threads())
    arrays, ranges = {}, []
    for group, start, size in groups:
        buffer = _allocate_buffer(size, _alignment_shift(group[0]), streamed=streamed)
        if any(tensor.nbytes for tensor in group):
            ranges.append((group[0].file, start, buffer))
        for tensor in group:
            array: Array = np.ndarray(
                tensor.shape, tensor.dtype, buffer, tensor.header.start - start
            )
            arrays[tensor.header.name] = with_dlpack(array)
    size = sum(buffer.size for _, _, buffer in ranges)
    read = partial(_tensor.read_to_host, tuple(ranges), threads)
    return PendingRead(arrays, read, size, _host_memory.MemoryDemand(path, size))


def as_source(tensor: StoredTensor) -> "_tensor.StoredSource":
    return tensor.file, tensor.header.start, tensor.shape, tensor.header.dtype


def prepare_gpu_read(stored: Sequence[StoredTensor], gpu: int) -> PendingRead:
    """Allocates CudaTensors, without reading them yet. The CUDA Runtime must be loaded."""
    tensors = {t.header.name: _tensor.allocate_like(as_source(t), gpu) for t in stored}
    ranges = tuple((t.file, t.header.start, tensors[t.header.name]) for t in stored if t.nbytes)
    return PendingRead(tensors, partial(_tensor.read_to_gpu, ranges), sum(t.nbytes for t in stored))


def _run_read(read: PendingRead, report: Callable[[int], None]) -> None:
    """Runs one read, and calls `report` with the bytes done from time to time.

    The read runs on another thread, so that this one can handle Ctrl-C and watch the available
    memory. The reading thread keeps the buffers alive, so an interrupt need not wait for a slow
    disk.
    """
    progress, finished, failures = _tensor.Progress(), threading.Event(), []
    demand = read.demand

    def work(calls: list[Callable[[_tensor.Progress], None]]) -> None:
        try:
            # Popping the call drops this thread's reference to the buffers as soon as it returns.
            calls.pop()(progress)
        except Exception as error:
            failures.append(error.with_traceback(None))
        finally:
            finished.set()

    def throttle() -> float:
        return min(demand.throttle(progress), REPORT_SECONDS) if demand else REPORT_SECONDS

    pause = throttle()
    reader = threading.Thread(target=work, args=([read.run],), name="hwcfg reader", daemon=False)
    try:
        reader.start()
        while not finished.wait(pause):
            report(progress.bytes_done())
            pause = throttle()
    except BaseException as error:
        progress.cancel()
        # After a MemoryError, wait for the reader: code that catches it needs the memory back.
        if reader.is_alive():
            finished.wait(None if isinstance(error, MemoryError) else _CANCEL_SECONDS)
        raise
    if failures:
        raise failures.pop()


def run_reads(reads: Sequence[PendingRead], report: Report) -> None:
    """Runs the reads in order, and passes `report` the fraction done about 20 times a second."""
    size, earlier_bytes = sum(read.size for read in reads) or 1, 0
    last_report = time.monotonic()

    def report_if_due(done: int) -> None:
        nonlocal last_report
        if time.monotonic() - last_report >= REPORT_SECONDS:
            report((earlier_bytes + done) / size)
            last_report = time.monotonic()

    for read in reads:
        _run_read(read, report_if_due)
        earlier_bytes += read.size


@contextlib.contextmanager
def releasing_on_error() -> Iterator[None]:
    """Clears the local variables from the traceback of any exception that is raised inside.

    Otherwise a caller that keeps the exception, as a notebook does, would keep the tensors alive.
    """
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _read_single_tensor(tensor: StoredTensor) -> Array:
    read = prepare_host_read([tensor], tensor.file.path, streamed=True)
    _run_read(read, lambda done: None)
    array: Array = read.tensors[tensor.header.name]
    return array


def to_host(tensor: StoredTensor) -> Array:
    with releasing_on_error():
        return _read_single_tensor(tensor)
