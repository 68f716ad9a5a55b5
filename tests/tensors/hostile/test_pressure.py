"""Tests that need the simulator, to fill the GPU, to fail or block CUDA calls, or to count them."""

import threading
from pathlib import Path

import numpy as np
import pytest

import hwcfg
from hwcfg.device import WeightCache, ensure_on, ensure_on_cached, load_weights
from support import REPOSITORY, cuda, dlpack
from support.checkpoints import sparse
from support.cuda import eventually, noise
from support.process import evaluate

MIB = 1 << 20


def test_the_simulator_exposes_a_missing_wait():
    source = noise(MIB)
    tensor = ensure_on(source, "cuda")
    managed = dlpack.consume(tensor.__dlpack__(stream=-1))
    assert cuda.read(managed.tensor.data, MIB, cuda.new_stream()) != source.tobytes()
    dlpack.release(managed)


def test_small_weights_share_allocations_and_the_ring_is_pinned_once(simulator):
    ensure_on(noise(MIB), "cuda")
    allocations, pins = simulator.calls("cudaMalloc"), simulator.calls("cudaHostAlloc")
    held = [ensure_on(noise(size), "cuda") for size in [4096] * 3000 + [MIB] * 20]
    assert len({tensor.__cuda_array_interface__["data"] for tensor in held}) == 3020
    assert simulator.calls("cudaMalloc") - allocations <= 3
    assert simulator.calls("cudaHostAlloc") == pins


@pytest.mark.parametrize("size", [4096, 2 * MIB])
def test_small_and_pinned_sources_bypass_the_ring(simulator, size):
    source = noise(2 * MIB)
    with cuda.pinned(source[size % MIB :]):
        before = simulator.calls("cudaMemcpyAsync")
        ensure_on(source[:size], "cuda")
        assert simulator.calls("cudaMemcpyAsync") == before + 1


def test_a_full_gpu_first_evicts_and_then_raises(simulator):
    simulator.limit_memory(20 * MIB)
    cache, weight = WeightCache(0), noise(4 * MIB)
    for layer in range(12):
        cache.put(f"{layer}", weight)
    assert (len(cache), cache.stats()["evictions"]) == (5, 7)
    held = [cache.put(f"held {n}", weight) for n in range(5)]
    with pytest.raises(hwcfg.OutOfMemoryError, match=r"4\.0 MiB are needed"):
        cache.put("one too many", weight)
    assert all(np.array_equal(tensor.numpy(), weight) for tensor in held)
    held.clear()
    assert np.array_equal(cache.put("fits again", weight).numpy(), weight)


@pytest.mark.parametrize("capacity", [None, 5 * MIB])
def test_a_failed_put_keeps_the_old_weight(simulator, monkeypatch, capacity):
    cache = WeightCache(0, capacity_bytes=capacity)
    cache.put("w", noise(2 * MIB))
    simulator.limit_memory(0)
    with pytest.raises(hwcfg.OutOfMemoryError):
        cache.put("w", np.broadcast_to(noise(1), 64 * MIB))
    with monkeypatch.context() as patch, pytest.raises(hwcfg.DeviceError, match="999"):
        patch.setenv("SIM_FAULTS", ",cudaMemcpyAsync=999")
        cache.put("w", noise(4 * MIB, 1))
    assert np.array_equal(cache.get("w").numpy(), noise(2 * MIB))
    assert cache.stats()["bytes"] == 2 * MIB


def test_a_checkpoint_too_large_for_the_gpu_is_refused_before_any_read(simulator, tmp_path):
    simulator.limit_memory(100 * MIB)
    before = simulator.calls("cudaMemcpyAsync")
    with pytest.raises(hwcfg.OutOfMemoryError) as kept:
        load_weights(sparse(tmp_path / "w.safetensors", *[40 * MIB] * 3), "cuda")
    assert simulator.calls("cudaMemcpyAsync") == before
    assert kept.traceback and simulator.ledger("device bytes") == 0


def test_a_load_to_a_gpu_takes_no_host_memory_but_the_ring(tmp_path):
    """The simulator does not store zeros, so any growth in host memory is caused by hwcfg."""

    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    path = sparse(tmp_path / "w.safetensors", 96 * MIB)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    assert load_weights(path, "cuda")["w0"].nbytes == 96 * MIB
    assert peak() - before < 24 * MIB


def test_a_stopped_load_to_a_gpu_ends_early_and_frees_its_tensors(simulator, tmp_path):
    path = sparse(tmp_path / "w.safetensors", 64 * MIB)
    before = simulator.calls("cudaMemcpyAsync")
    with simulator.holding("cudaMemcpyAsync"), pytest.raises(ZeroDivisionError):
        load_weights(path, "cuda", progress=lambda done, total: 1 / 0)
    eventually(lambda: threading.active_count() == 1)
    assert simulator.calls("cudaMemcpyAsync") - before <= 3  # one for each thread


def test_a_failed_prefetch_is_counted_and_the_next_use_raises(simulator):
    simulator.limit_memory(0)
    cache = WeightCache(0)
    cache.prefetch("w", noise(MIB))
    assert cache.get("w") is None and cache.stats()["prefetch_failures"] == 1
    with pytest.raises(hwcfg.OutOfMemoryError):
        ensure_on_cached(noise(MIB), "cuda", cache, "w")


def test_a_running_upload_holds_no_lock_and_does_not_outlive_clear(simulator):
    cache, results = WeightCache(0), []
    cached = cache.put("cached", noise(10))
    upload = threading.Thread(target=lambda: results.append(cache.put("w", noise(MIB))))
    with simulator.holding("cudaMemcpyAsync") as until_held:
        upload.start()
        until_held()
        assert cache.get("cached") is cached and cache.stats()["pending"] == 1
        cache.clear()
    upload.join()
    assert len(cache) == 0 and np.array_equal(results[0].numpy(), noise(MIB))


def test_prefetch_returns_at_once_and_clear_cancels_it(simulator):
    cache = WeightCache(0)
    clearing = threading.Thread(target=cache.clear)
    with simulator.holding("cudaMemcpyAsync") as until_held:
        for key in "abc":
            cache.prefetch(key, noise(MIB))
        until_held()
        clearing.start()
        eventually(lambda: cache.stats()["pending"] == 1)
    clearing.join()
    assert (len(cache), cache.stats()["uploads"]) == (0, 1)


def test_a_failed_peer_copy_goes_through_the_host(simulator, monkeypatch):
    monkeypatch.setenv("SIM_FAULTS", ",cudaMemcpyPeerAsync=217")
    source, before = noise(65 * MIB), simulator.calls("cudaMemcpyPeerAsync")
    assert np.array_equal(ensure_on(ensure_on(source, "cuda:1"), "cuda:2").numpy(), source)
    assert simulator.calls("cudaMemcpyPeerAsync") == before + 1


def fail_each_call(code, folder, threads, step=1):
    program = (
        f"from support.fail_each_call import run; result = run({code}, {str(folder)!r}, {step})"
    )
    env = {"HWCFG_COPY_THREADS": threads}
    return set(evaluate(program, env=env, cwd=REPOSITORY / "tests", timeout=400))


def test_hwcfg_recovers_from_failed_calls_while_other_threads_copy(tmp_path):
    """The order of the calls differs from run to run, so only every third call is failed."""
    assert "cudaMemcpyAsync" in fail_each_call(999, tmp_path, threads=3, step=3)


@pytest.mark.parametrize("code", [2, 999], ids=["out of memory", "unknown"])
def test_hwcfg_recovers_from_the_failure_of_each_cuda_call(code, tmp_path):
    """With one thread the calls always come in the same order, so every call is failed once."""
    assert fail_each_call(code, tmp_path, threads=1) >= {
        *("cudaGetDeviceCount", "cuDevicePrimaryCtxRetain", "cudaStreamCreateWithFlags"),
        *("cudaMalloc", "cudaFree", "cudaHostAlloc", "cudaEventCreateWithFlags", "cudaEventRecord"),
        *("cudaMemcpyAsync", "cudaMemcpyPeerAsync", "cudaStreamWaitEvent", "cudaEventSynchronize"),
        *("cudaStreamSynchronize", "cudaDeviceSynchronize", "cuCtxSetCurrent"),
        *("cudaEventQuery", "cudaStreamIsCapturing", "cudaThreadExchangeStreamCaptureMode"),
    }
