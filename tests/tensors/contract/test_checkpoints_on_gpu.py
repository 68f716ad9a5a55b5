import itertools
import os

import numpy as np
import pytest

import hwcfg
from hwcfg.device import WeightCache, ensure_on, ensure_on_cached, load_weights, open_weights
from support import checkpoints, cuda, dlpack
from support.checkpoints import bits_by_safetensors, saved
from support.disk import evict

pytestmark = pytest.mark.gpu
LAYERS = {f"layers.{n}": ("BF16", [100_003]) for n in range(8)}


def bits(tensors):
    return {name: ensure_on(tensor, "cpu").tobytes() for name, tensor in tensors.items()}


def test_loaded_bytes_match_the_safetensors_library(tmp_path):
    path = tmp_path / "w.safetensors"
    for contents in checkpoints.random_files(80):
        path.unlink(missing_ok=True)
        path.write_bytes(contents)
        one_by_one = {name: ensure_on(tensor, 0) for name, tensor in open_weights(path).items()}
        assert bits(load_weights(path, "cuda")) == bits(one_by_one) == bits_by_safetensors(path)


def test_direct_reads_to_every_gpu_and_the_host(on_disk):
    path = saved(on_disk / "w.safetensors", LAYERS, padding=1)
    expected, places = bits_by_safetensors(path), ["cpu", *range(len(hwcfg.gpus()))]
    evict(path)
    loaded = load_weights(path, lambda name: places[int(name[-1]) // 2 % len(places)])
    managed = dlpack.consume(loaded["layers.3"].__dlpack__())
    assert cuda.read(managed.tensor.data, 200_006, 1) == expected["layers.3"]
    dlpack.release(managed)
    assert list(loaded) == list(LAYERS) and bits(loaded) == expected
    assert isinstance(loaded["layers.0"], np.ndarray) and loaded["layers.2"].placement.gpu == 0


def test_a_checkpoint_streams_through_a_small_cache(tmp_path):
    path = saved(tmp_path / "w.safetensors", LAYERS)
    weights, expected = open_weights(path), bits_by_safetensors(path)
    cache, names = WeightCache(0, capacity_bytes=4 * 200_006), list(LAYERS) * 3
    for name, ahead in itertools.pairwise(names):
        tensor = ensure_on_cached(weights[name], "cuda", cache, name)
        cache.prefetch(ahead, weights[ahead])
        assert tensor.numpy().tobytes() == expected[name]
    assert cache.stats()["misses"] == 1 and cache.stats()["evictions"]
    with pytest.raises(ValueError, match="as uint8"):
        cache.put("other", np.zeros(1, np.uint8))
        ensure_on_cached(weights[name], "cuda", cache, "other")


def test_a_prefetch_keeps_its_file_open(tmp_path):
    path, cache = saved(tmp_path / "w.safetensors", LAYERS), WeightCache(0)
    for name in LAYERS:
        cache.prefetch(name, open_weights(path)[name])
    assert bits({name: cache.get(name) for name in LAYERS}) == bits_by_safetensors(path)


def test_a_file_that_shrinks_fails_loads_and_prefetches(tmp_path):
    path, cache = saved(tmp_path / "w.safetensors", LAYERS), WeightCache(0)
    last = open_weights(path)["layers.7"]
    with pytest.raises(ValueError, match=r"w\.safetensors: the file shrank"):
        load_weights(path, lambda name: os.truncate(path, 1_000_000) or "cuda")
    cache.prefetch("w", last)
    with pytest.raises(ValueError, match="the file shrank"):
        ensure_on_cached(last, "cuda", cache, "w")
    assert cache.stats()["prefetch_failures"] == 1


def test_a_downloaded_bfloat16_array_exports_through_dlpack(tmp_path):
    tensor = load_weights(saved(tmp_path / "w.safetensors", LAYERS), "cuda")["layers.0"]
    for array in (ensure_on(tensor, "cpu"), tensor.numpy()):
        managed = dlpack.consume(array.__dlpack__())
        seen = managed.tensor
        assert (seen.data, seen.code, seen.bits) == (array.ctypes.data, 4, 16)
        dlpack.release(managed)
