"""DLPack and __cuda_array_interface__, with a consumer and a producer that use CUDA themselves."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

from hwcfg.device import WeightCache, ensure_on
from support import cuda, dlpack
from support.cuda import noise

pytestmark = pytest.mark.gpu
SIZE = 3 << 20


def address(tensor):
    return tensor.__cuda_array_interface__["data"][0]


@pytest.mark.parametrize("version", [None, (0, 8), (1, 0), (2, 0)])
def test_the_capsule_is_versioned_only_if_the_consumer_supports_it(version):
    tensor = ensure_on(np.zeros((2, 3), ml_dtypes.bfloat16), "cuda")
    managed = dlpack.consume(tensor.__dlpack__(max_version=version))
    assert isinstance(managed, dlpack.Versioned) == (version in ((1, 0), (2, 0)))
    seen = managed.tensor
    assert (seen.shape[:2], seen.strides[:2], seen.code, seen.bits) == ([2, 3], [3, 1], 4, 16)
    assert tuple(seen.device) == tensor.__dlpack_device__() == (2, 0)
    dlpack.release(managed)


@pytest.mark.parametrize("kind", ["own", None, 1, 2])
def test_the_consumers_stream_waits_for_the_upload(kind):
    source = noise(SIZE)
    tensor = ensure_on(source, "cuda")
    stream = cuda.new_stream() if kind == "own" else kind
    managed = dlpack.consume(tensor.__dlpack__(stream=stream))
    assert cuda.read(managed.tensor.data, SIZE, stream or 1) == source.tobytes()
    assert managed.tensor.data == address(tensor)
    dlpack.release(managed)


def test_a_consumers_write_shows_in_the_next_download():
    tensor, written = ensure_on(noise(SIZE), "cuda"), noise(SIZE, 1)
    stream = cuda.new_stream()
    managed = dlpack.consume(tensor.__dlpack__(stream=stream))
    cuda.queue_copy(managed.tensor.data, written.ctypes.data, SIZE, cuda.TO_DEVICE, stream)
    assert np.array_equal(tensor.numpy(), written)
    dlpack.release(managed)


def test_memory_is_not_reused_while_a_consumers_queued_work_reads_it():
    source, seen, stream = noise(SIZE), np.zeros(SIZE, np.uint8), cuda.new_stream()
    managed = dlpack.consume(ensure_on(source, "cuda").__dlpack__(stream=stream))
    cuda.queue_copy(seen.ctypes.data, managed.tensor.data, SIZE, cuda.TO_HOST, stream)
    dlpack.release(managed)
    for _ in range(30):
        ensure_on(np.zeros(SIZE, np.uint8), "cuda").numpy()
    cuda.wait(stream)
    assert np.array_equal(seen, source)


def test_a_consumer_outlives_the_tensor_and_the_cache():
    cache, source = WeightCache(0), noise(SIZE)
    managed = dlpack.consume(cache.put("w", source).__dlpack__())
    cache.clear()
    cache.put("other", noise(SIZE, 1)).numpy()
    del cache
    assert cuda.read(managed.tensor.data, SIZE, 1) == source.tobytes()
    dlpack.release(managed)


def test_dlpack_copies_when_copy_or_dl_device_asks_for_it():
    source = noise(100)
    tensor = ensure_on(source, "cuda")
    tensor.__dlpack__()  # this capsule is never consumed, and must not leak
    managed = dlpack.consume(tensor.__dlpack__(copy=True, max_version=(1, 0)))
    assert managed.flags == 2 and managed.tensor.data != address(tensor)
    assert cuda.read(managed.tensor.data, 100, 1) == source.tobytes()
    dlpack.release(managed)
    managed = dlpack.consume(tensor.__dlpack__(dl_device=(1, 0)))
    assert ctypes.string_at(managed.tensor.data, 100) == source.tobytes()
    dlpack.release(managed)


@pytest.mark.parametrize(
    ("dtype", "request_", "error"),
    [
        ("f4", {"stream": 0}, ValueError),
        ("f4", {"stream": "default"}, TypeError),
        ("f4", {"dl_device": (1, 0), "copy": False}, BufferError),
        ("f4", {"dl_device": (10, 0)}, BufferError),
        ("M8[s]", {}, BufferError),
    ],
)
def test_refused_exports(dtype, request_, error):
    with pytest.raises(error):
        ensure_on(np.zeros(2, dtype), "cuda").__dlpack__(**request_)


def test_the_array_interface_is_ready_to_read():
    source = noise(SIZE).view(np.float32).reshape(3, -1)
    tensor = ensure_on(source, "cuda")
    interface = tensor.__cuda_array_interface__
    assert cuda.read(interface.pop("data")[0], SIZE, cuda.new_stream()) == source.tobytes()
    assert interface == {
        "shape": source.shape,
        "typestr": "<f4",
        "version": 3,
        "strides": None,
        "stream": None,
    }
    assert address(ensure_on(np.zeros((0, 2)), "cuda")) == 0
    assert not hasattr(
        ensure_on(np.zeros(1, ml_dtypes.bfloat16), "cuda"), "__cuda_array_interface__"
    )


def test_a_producers_memory_is_shared_once_its_writes_are_done():
    owner, written = ensure_on(noise(SIZE), "cuda"), noise(SIZE, 1)
    start = address(owner)

    def write(stream):
        cuda.queue_copy(start, written.ctypes.data, SIZE, cuda.TO_DEVICE, stream)

    producer, cache = dlpack.Producer(start, (SIZE,), on_export=write), WeightCache(0)
    assert ensure_on(producer, "cuda") is producer
    assert address(cache.put("w", producer)) == start
    assert cuda.read(start, SIZE, cuda.new_stream()) == written.tobytes()
    assert producer.released == 0
    cache.clear()
    assert producer.released == 1


def test_a_strided_producer():
    source = noise(600).reshape(20, 30)
    owner = ensure_on(source, "cuda")
    producer = dlpack.Producer(address(owner), (15, 20), strides=(2, -30), offset=571)
    assert np.array_equal(ensure_on(producer, "cpu"), source[::-1, 1::2].T)
    assert producer.released == 1


@pytest.mark.parametrize("shape", [(-1,), (1 << 40, 1 << 40), (1,) * 65])
def test_a_malformed_producer_is_refused(shape):
    with pytest.raises(BufferError, match="shape"):
        ensure_on(dlpack.Producer(8, shape), "cpu")


def test_torch_cpu_tensors_can_be_uploaded():
    torch = pytest.importorskip("torch")
    values = torch.arange(-6.0, 6.0).reshape(3, 4)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float32):
        weight = torch.nn.Parameter(values.to(dtype).T)
        tensor = ensure_on(weight, torch.device("cuda"))
        assert f"torch.{tensor.dtype}" == str(dtype)
        assert tensor.numpy().astype(np.float32).tolist() == values.T.tolist()
        assert ensure_on(weight, "cpu") is weight
