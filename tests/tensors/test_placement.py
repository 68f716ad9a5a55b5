"""Placements, the dispatcher and the arguments of copies: all that needs no copy."""

import dataclasses

import numpy as np
import pytest

import hwcfg
from hwcfg.device import (
    DeviceDispatcher,
    DevicePlacement,
    WeightCache,
    ensure_on,
    ensure_on_cached,
)
from support import sim
from support.process import evaluate

CPU = DevicePlacement()
ARRAY = np.zeros(3)


def test_placements():
    assert DevicePlacement("cpu", 3).normalize() == DevicePlacement("cpu", -1) == CPU
    assert DevicePlacement("cuda").normalize() == DevicePlacement("cuda", 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        CPU.gpu = 0


def test_an_integer_names_a_gpu():
    dispatcher = DeviceDispatcher([1, np.int64(0)])
    assert [dispatcher.layer_placement(i).to_dict() for i in range(2)] == [
        {"type": "cuda", "gpu": 1},
        {"type": "cuda", "gpu": 0},
    ]


def test_the_dispatcher_copies_its_list():
    layers = ["cuda:1", CPU, DevicePlacement("cuda")]
    dispatcher = DeviceDispatcher(layers)
    layers.clear()
    assert [dispatcher.layer_placement(i).gpu for i in range(-1, 4)] == [-1, 1, -1, 0, -1]
    assert [dispatcher.is_layer_on_gpu(i) for i in (-1, 0, 1)] == [False, True, False]
    assert dispatcher.num_gpu_layers() == 2
    assert dispatcher.get_weight_cache(1) is dispatcher.get_weight_cache(1)


def test_fit_fills_free_memory_in_order():
    code = """
        layers = [4 << 30] * 9 + [1]
        fitted = hwcfg.device.DeviceDispatcher.fit(layers, reserve_bytes=2 << 30)
        result = [fitted.layer_placement(i).gpu for i in range(10)]
    """
    cards = [sim.L4, sim.L4.but(used_mib=22000), sim.L4.but(used_mib=10000)]
    assert evaluate(code, env=sim.environment(cards, runtime=True)) == [0] * 4 + [2] * 2 + [-1] * 4
    assert evaluate(code, env=sim.environment([], runtime=True)) == [-1] * 10


def test_the_cpu_needs_no_cache():
    cache = WeightCache(5)
    assert ensure_on_cached(ARRAY, "cpu", cache, "w") is ARRAY
    assert ensure_on_cached(ARRAY, CPU, None, "w") is ARRAY and len(cache) == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ensure_on(np.array([None]), "cuda"), TypeError, "object"),
        (lambda: ensure_on(np.zeros(1, "i4,f4"), "cuda"), TypeError, "structured"),
        (lambda: ensure_on(np.ma.zeros(1), "cuda"), TypeError, "masked"),
        (lambda: ensure_on([1.0], "cuda"), TypeError, "tensor"),
        (lambda: ensure_on(ARRAY, 0.0), TypeError, "target"),
        (lambda: ensure_on(ARRAY, True), TypeError, "target"),
        (lambda: ensure_on(ARRAY, np.zeros(1, int)), TypeError, "target"),
        (lambda: ensure_on(ARRAY, -1), hwcfg.DeviceError, "from 0 to 127"),
        (lambda: ensure_on(ARRAY, "cuda:x"), hwcfg.DeviceError, "cuda:x"),
        (lambda: ensure_on(ARRAY, "mps"), hwcfg.DeviceError, "mps"),
        (lambda: ensure_on_cached(ARRAY, "cuda:0", WeightCache(1), "w"), ValueError, "cuda:1"),
        (lambda: ensure_on_cached(ARRAY, "cuda", {}, "w"), TypeError, "cache"),
        (lambda: WeightCache(0).get(1), TypeError, "key"),
        (lambda: WeightCache(-1), ValueError, "gpu_id"),
        (lambda: WeightCache(0, capacity_bytes=-1), ValueError, "capacity_bytes"),
        (lambda: DevicePlacement("gpu"), ValueError, "type"),
        (lambda: DeviceDispatcher("cuda"), TypeError, "layer_devices"),
        (lambda: DeviceDispatcher.fit([1, -1]), ValueError, r"layer_bytes\[1\]"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
