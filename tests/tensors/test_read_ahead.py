"""The reader behind load_model stays a bounded distance ahead, and keeps nothing it hands out."""

import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from hwcfg.device import _read_ahead, open_weights
from hwcfg.device._read_ahead import FRUGAL, ReadAhead
from support.checkpoints import bits_by_safetensors, saved


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(_read_ahead, "_SMALLEST_BATCH_BYTES", 200)  # two tensors
    return saved(tmp_path / "w.safetensors", {f"w{n}": ("U8", [100]) for n in range(40)})


@pytest.mark.parametrize("seed", [None, 0])
def test_tensors_can_be_taken_in_any_order_and_again(path, seed):
    tensors, reports = list(open_weights(path).values()), []
    order = tensors * 2 if seed is None else random.Random(seed).sample(tensors, len(tensors))
    with (
        ReadAhead(tensors, "w", lambda *report: reports.append(report), FRUGAL) as reader,
        ThreadPoolExecutor(4) as threads,
    ):
        taken = [array.tobytes() for array in threads.map(reader.take, order)]
    expected = bits_by_safetensors(path)
    assert taken == [expected[tensor.header.name] for tensor in order]
    assert reports == sorted(reports) and reports[-1] == (4000, 4000)
    assert not [thread for thread in threading.enumerate() if "read-ahead" in thread.name]


def test_few_tensors_are_in_memory_even_if_some_are_never_taken(path, monkeypatch):
    tensors, buffers, read_now = list(open_weights(path).values()), {}, _read_ahead._read_now

    def watched(*arguments):
        arrays = read_now(*arguments)
        buffers.update({name: weakref.ref(array.base) for name, array in arrays.items()})
        return arrays

    monkeypatch.setattr(_read_ahead, "_read_now", watched)
    with ReadAhead(tensors, "w", lambda *_: None, FRUGAL) as reader:
        for tensor in tensors[::2]:
            reader.take(tensor)
            alive = [name for name, buffer in buffers.copy().items() if buffer() is not None]
            assert tensor.header.name not in alive and len(alive) <= 10


def test_a_failure_that_the_consumer_swallows_is_still_raised(path):
    tensors = list(open_weights(path).values())
    path.write_bytes(b"")
    with (
        pytest.raises(ValueError, match=r"w\.safetensors"),
        ReadAhead(tensors, "w", lambda *_: None, FRUGAL) as reader,
        pytest.raises(Exception),  # noqa: B017
    ):
        reader.take(tensors[0])
