"""What only a simulator can arrange or count."""

import threading

import numpy as np
import pytest

import hwcfg
from hwcfg.device import WeightCache, ensure_on, ensure_on_cached
from support import REPOSITORY, cuda, dlpack
from support.cuda import eventually, noise
from support.process import evaluate

MIB = 1 << 20


def test_the_simulator_shows_a_missing_wait():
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
def test_small_and_pinned_sources_go_direct(simulator, size):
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


def fail_each_call(code, threads):
    program = f"from support.fail_each_call import run; result = run({code})"
    env = {"HWCFG_COPY_THREADS": threads}
    return set(evaluate(program, env=env, cwd=REPOSITORY / "tests", timeout=400))


def test_calls_fail_while_other_threads_copy():
    assert "cudaMemcpyAsync" in fail_each_call(999, threads=3)


@pytest.mark.parametrize("code", [2, 999], ids=["out of memory", "unknown"])
@pytest.mark.heavy
def test_each_call_fails_in_turn(code):
    """With one thread the calls come in one order, so none is missed."""
    assert fail_each_call(code, threads=1) >= {
        *("cudaGetDeviceCount", "cuDevicePrimaryCtxRetain", "cudaStreamCreateWithFlags"),
        *("cudaMalloc", "cudaFree", "cudaHostAlloc", "cudaEventCreateWithFlags", "cudaEventRecord"),
        *("cudaMemcpyAsync", "cudaMemcpyPeerAsync", "cudaStreamWaitEvent", "cudaEventSynchronize"),
        *("cudaStreamSynchronize", "cudaDeviceSynchronize", "cuCtxSetCurrent"),
    }
