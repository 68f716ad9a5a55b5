"""Reads a checkpoint into host memory a little ahead of a consumer that takes each tensor once.

A tensor that has been taken is not referenced here any more. So a consumer that converts tensors,
or moves them to a GPU, needs host memory only for its results and for a few batches.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import NamedTuple

from hwcfg._base.units import decimal_size
from hwcfg.device import _reading
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._host_array import Array
from hwcfg.device._progress import Callback

_SMALLEST_BATCH_BYTES = 8 << 20
_LARGEST_BATCH_BYTES = 256 << 20
_CONCURRENT_BATCHES = 2  # One keeps the disk busy while the other waits for its last chunks.
# A consumer's threads take tensors slightly out of order. What lies further back was not wanted.
_BATCHES_BEHIND = 4


class Pace(NamedTuple):
    batches: int  # The checkpoint is cut into this many, within the limits on their size.
    ahead: int  # the batches that are read past the one that the consumer has reached


# Reading far ahead keeps the disk busy, and costs no memory if the tensors will stay on the host.
EAGER, FRUGAL = Pace(batches=8, ahead=8), Pace(batches=64, ahead=2)


def _batches(tensors: Sequence[StoredTensor], wanted_bytes: int) -> Iterator[list[StoredTensor]]:
    enough = min(max(wanted_bytes, _SMALLEST_BATCH_BYTES), _LARGEST_BATCH_BYTES)
    batch, size = [], 0
    for tensor in tensors:
        batch.append(tensor)
        size += tensor.nbytes
        if size >= enough:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _lifetime(tensor: StoredTensor) -> str:
    """A layer's experts are all stacked or all kept. Others may outlive their neighbours."""
    return tensor.header.name.partition(".experts.")[0]


def _read_now(tensors: list[StoredTensor], label: str, report: _reading.Report) -> dict[str, Array]:
    in_file_order = sorted(tensors, key=lambda tensor: (tensor.file.path, tensor.header.start))
    read = _reading.prepare_host_read(in_file_order, label, lifetime=_lifetime)
    _reading.run_reads([read], report)
    return read.tensors


class ReadAhead:
    """Hands out tensors to any thread. It is fastest if they are taken in the order of `tensors`.

    Reading starts on entering the context. `progress` is called from the reading threads, one call
    at a time, and once more on leaving the context without an error.
    """

    def __init__(
        self, tensors: Sequence[StoredTensor], label: str, progress: Callback, pace: Pace
    ) -> None:
        self._label, self._progress, self._pace = label, progress, pace
        self._total = sum(tensor.nbytes for tensor in tensors)
        self._batches = list(_batches(tensors, self._total // pace.batches))
        self._batch_of = {t.header.name: n for n, batch in enumerate(self._batches) for t in batch}
        self._readers = ThreadPoolExecutor(_CONCURRENT_BATCHES, "hwcfg read-ahead")
        self._lock = threading.Lock()  # guards the next two
        self._started: dict[int, Future[dict[str, Array]]] = {}
        self._next_batch = 0
        self._progress_lock = threading.Lock()  # guards the next three
        self._bytes_done = [0] * len(self._batches)
        self._last_report = time.monotonic()
        self._stopped = False
        self._failures: list[Exception] = []

    def __enter__(self) -> "ReadAhead":
        self._advance_to(0)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._progress_lock:
            self._stopped = True
        # Ctrl-C does not wait for a stalled disk.
        self._readers.shutdown(wait=error_type is not KeyboardInterrupt, cancel_futures=True)
        with self._lock:
            self._started.clear()
        self._batches = []  # This closes the files, even if the consumer keeps this object.
        # The consumer may have caught a failure, or have wrapped it in an error of its own.
        if self._failures and error_type is not KeyboardInterrupt:
            raise self._failures[0] from None
        if error_type is None:
            self._progress(self._total, self._total)

    def take(self, tensor: StoredTensor) -> Array:
        name = tensor.header.name
        batch = self._advance_to(self._batch_of[name])
        array = batch.result().pop(name, None) if batch else None
        return self._read([tensor], None)[name] if array is None else array

    def _advance_to(self, number: int) -> Future[dict[str, Array]] | None:
        """Starts the batches up to a few past this one. Returns it, unless it has been passed."""
        with self._lock:
            first, end = number - _BATCHES_BEHIND, number + self._pace.ahead + 1
            for passed in [n for n in self._started if n < first]:
                del self._started[passed]
            for n in range(self._next_batch, min(end, len(self._batches))):
                if n >= first:
                    self._started[n] = self._readers.submit(self._read, self._batches[n], n)
                else:
                    self._bytes_done[n] = sum(tensor.nbytes for tensor in self._batches[n])
                self._next_batch = n + 1
            return self._started.get(number)

    def _read(self, tensors: list[StoredTensor], number: int | None) -> dict[str, Array]:
        """Reads the batch with this number, or a tensor that was asked for out of turn."""
        size = sum(tensor.nbytes for tensor in tensors)

        def report(fraction: float) -> None:
            with self._progress_lock:
                if self._stopped or self._failures:
                    raise CancelledError
                if number is not None:
                    self._bytes_done[number] = min(int(fraction * size), size)
                    self._report_if_due()

        try:
            report(0)
            arrays = self._fill(tensors, report)
            report(1)
        except CancelledError:
            raise
        except Exception as error:
            self._failures.append(error)
            raise
        return arrays

    def _fill(self, tensors: list[StoredTensor], report: _reading.Report) -> dict[str, Array]:
        try:
            with _reading.releasing_on_error():
                return _read_now(tensors, self._label, report)
        except MemoryError:
            raise MemoryError(
                f"{self._label}: host memory ran out after {decimal_size(sum(self._bytes_done))} "
                f"of the checkpoint's {decimal_size(self._total)}. Raise the memory limit, or "
                "choose a smaller dtype"
            ) from None

    def _report_if_due(self) -> None:
        done, now = sum(self._bytes_done), time.monotonic()
        if done == self._total or now - self._last_report >= _reading.REPORT_SECONDS:
            self._last_report = now
            self._progress(done, self._total)
