import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwcfg.device import DeviceDispatcher, WeightCache, ensure_on, ensure_on_cached
from support.cuda import eventually, noise

pytestmark = pytest.mark.gpu
SIZE = 4096
WEIGHT = noise(SIZE)


def hits_in_a_pass(cache, count, model="a"):
    before = cache.stats()["hits"]
    for layer in range(count):
        ensure_on_cached(WEIGHT, "cuda", cache, f"{model}.{layer}")
        assert cache.stats()["bytes"] <= cache.capacity_bytes
    return cache.stats()["hits"] - before


def test_put_get_and_stats():
    cache = WeightCache(0)
    assert cache.get("w") is None and "w" not in cache
    first = cache.put("w", WEIGHT)
    assert cache.get("w") is first and "w" in cache and len(cache) == 1
    second = cache.put("w", WEIGHT[:10])
    assert ensure_on_cached(WEIGHT[:10], "cuda", cache, "w") is second
    assert cache.stats() == {
        "hits": 2,
        "misses": 1,
        "uploads": 2,
        "uploaded_bytes": SIZE + 10,
        "evictions": 0,
        "prefetch_failures": 0,
        "pending": 0,
        "entries": 1,
        "bytes": 10,
    }
    cache.clear()
    assert len(cache) == 0 and np.array_equal(first.numpy(), WEIGHT)


@given(room=st.integers(1, 30), excess=st.integers(1, 60))
def test_a_cycle_that_does_not_fit_still_hits(room, excess):
    cache = WeightCache(0, capacity_bytes=room * SIZE)
    hits = [hits_in_a_pass(cache, room + excess) for _ in range(8)]
    assert min(hits[1:]) >= room - 2


@given(room=st.integers(1, 20), old=st.integers(1, 40), passes=st.integers(1, 4), data=st.data())
def test_a_new_working_set_that_fits_is_cached_after_three_passes(room, old, passes, data):
    cache, new = WeightCache(0, capacity_bytes=room * SIZE), data.draw(st.integers(1, room))
    for _ in range(passes):
        hits_in_a_pass(cache, old)
    assert [hits_in_a_pass(cache, new, "b") for _ in range(4)][-1] == new


def test_prefetching_the_next_layer_avoids_misses_with_few_extra_uploads():
    cache = WeightCache(0, capacity_bytes=10 * SIZE)
    for step in range(20 * 6):
        ensure_on_cached(WEIGHT, "cuda", cache, f"{step % 20}")
        cache.prefetch(f"{(step + 1) % 20}", WEIGHT)
    assert cache.stats()["misses"] == 1 and cache.stats()["uploads"] <= 21 + 5 * 13


def test_a_weight_larger_than_the_budget_is_not_kept_and_evicts_nothing():
    cache, large = WeightCache(0, capacity_bytes=SIZE), noise(SIZE + 1)
    cache.put("small", WEIGHT)
    assert np.array_equal(ensure_on_cached(large, "cuda", cache, "large").numpy(), large)
    assert ("small" in cache, "large" in cache) == (True, False)


def test_an_evicted_tensor_stays_valid():
    cache = WeightCache(0, capacity_bytes=SIZE)
    held = [cache.put(f"{seed}", noise(SIZE, seed)) for seed in range(5)]
    assert len(cache) == 1
    assert all(np.array_equal(t.numpy(), noise(SIZE, seed)) for seed, t in enumerate(held))


def test_32_threads_cause_one_upload():
    cache, weight, start = WeightCache(0), noise(16 << 20), threading.Barrier(32)

    def ask(_):
        start.wait()
        return ensure_on_cached(weight, "cuda", cache, "w")

    with ThreadPoolExecutor(32) as pool:
        (tensor,) = set(pool.map(ask, range(32)))
    assert cache.stats()["uploads"] == 1 and np.array_equal(tensor.numpy(), weight)


def test_a_prefetch_keeps_its_source_only_while_it_needs_it():
    cache, source = WeightCache(0), noise(8 << 20)
    watched = weakref.ref(source)
    cache.prefetch("w", source)
    del source
    assert np.array_equal(cache.get("w").numpy(), noise(8 << 20))
    eventually(lambda: len(cache) and watched() is None)


@pytest.mark.parametrize("other", [WEIGHT[:5], WEIGHT.view(np.int8), WEIGHT.reshape(2, -1)])
def test_a_hit_with_a_different_shape_or_dtype_raises(other):
    cache = WeightCache(0)
    cache.put("w", WEIGHT)
    for tensor in (other, ensure_on(other, "cuda")):
        with pytest.raises(ValueError, match="'w' as uint8 of shape"):
            ensure_on_cached(tensor, "cuda", cache, "w")


def test_the_dispatcher_empties_its_caches():
    dispatcher = DeviceDispatcher(["cuda:0"], capacity_bytes=SIZE)
    cache = dispatcher.get_weight_cache(0)
    ensure_on_cached(WEIGHT, dispatcher.layer_placement(0), cache, "w")
    assert (len(cache), cache.capacity_bytes) == (1, SIZE)
    dispatcher.clear()
    assert len(cache) == 0 and dispatcher.get_weight_cache(0) is cache
