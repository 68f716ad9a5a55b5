"""Copies while a CUDA graph is captured, in the mode that torch.cuda.graph uses."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

import hwcfg
from hwcfg.device import WeightCache, ensure_on, load_weights
from support import cuda, dlpack
from support.checkpoints import saved
from support.cuda import noise

MIB = 1 << 20
UNSUPPORTED, INVALIDATED, ISOLATION = 900, 901, 905


@contextlib.contextmanager
def capturing(outcome=0):
    stream = cuda.new_stream()
    cuda.call("cudaStreamBeginCapture", c_void_p(stream), 0)
    try:
        yield stream
    finally:
        ended = cuda.runtime().cudaStreamEndCapture(c_void_p(stream), byref(c_void_p()))
    assert ended == outcome


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_the_simulator_enforces_cudas_capture_rules():
    runtime, event = cuda.runtime(), c_void_p(cuda.fetch("cudaEventCreateWithFlags", 2))
    with capturing(INVALIDATED):
        status = on_another_thread(lambda: runtime.cudaMalloc(byref(c_void_p()), c_size_t(1)))
        assert status == UNSUPPORTED
    with capturing(INVALIDATED) as stream:
        assert runtime.cudaStreamWaitEvent(c_void_p(stream), event, 0) == ISOLATION
    with capturing(INVALIDATED):
        assert on_another_thread(runtime.cudaDeviceSynchronize) == UNSUPPORTED


@pytest.mark.parametrize("run", [on_another_thread, lambda work: work()], ids=["other", "same"])
def test_copies_and_loads_leave_a_capture_intact(tmp_path, run):
    source, cache = noise(MIB), WeightCache(0, capacity_bytes=2 * MIB)
    path = saved(tmp_path / "w.safetensors", {"w": ("U8", [MIB])})

    def work():
        for key in "abcdef":
            cache.prefetch(key, source)
            assert np.array_equal(cache.get(key).numpy(), source)
            cache.get(key).__dlpack__()
        return load_weights(path, "cuda"), ensure_on(source[:9], "cuda")

    with capturing():
        run(work)
    assert cache.stats()["evictions"] and not cache.stats()["prefetch_failures"]


def test_the_threads_capture_mode_is_restored():
    ensure_on(noise(MIB), "cuda")
    assert cuda.fetch("cudaThreadExchangeStreamCaptureMode", kind=c_int) == 0


def test_a_weight_still_being_uploaded_can_be_exported_to_a_capturing_stream():
    source = noise(MIB)
    tensor = ensure_on(source, "cuda")
    with capturing() as stream:
        managed = dlpack.consume(tensor.__dlpack__(stream=stream))
    assert cuda.read(managed.tensor.data, MIB, stream) == source.tobytes()
    dlpack.release(managed)


def test_a_finished_upload_is_not_waited_for(simulator):
    tensor = ensure_on(noise(MIB), "cuda")
    cuda.call("cudaDeviceSynchronize")
    before = simulator.calls("cudaStreamWaitEvent")
    tensor.__dlpack__(stream=cuda.new_stream())
    assert simulator.calls("cudaStreamWaitEvent") == before


def test_dropping_tensors_and_caches_does_not_synchronise(simulator):
    cache, zeros = WeightCache(0), np.broadcast_to(np.uint64(0), 3 * MIB)
    held = [cache.put("w", zeros), ensure_on(zeros, "cuda").__dlpack__()]
    with capturing():
        del cache, held
    assert simulator.ledger("device bytes") >= 48 * MIB
    ensure_on(noise(1), "cuda")  # this upload frees whatever exceeds the 32 MiB that the pool keeps
    assert simulator.ledger("device bytes") <= 32 * MIB


def test_clear_and_downloading_a_shared_tensor_invalidate_a_capture():
    """Both must synchronise the whole GPU to wait for other libraries, as the manual says."""
    tensor = ensure_on(noise(MIB), "cuda")
    tensor.__dlpack__()
    with capturing(INVALIDATED), pytest.raises(hwcfg.DeviceError, match="900"):
        tensor.numpy()
    del tensor
    ensure_on(noise(1), "cuda")
    with capturing(INVALIDATED), pytest.raises(hwcfg.DeviceError, match="900"):
        WeightCache(0).clear()
