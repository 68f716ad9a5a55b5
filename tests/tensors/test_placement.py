"""Tests of placements, the dispatcher and argument checks, which need no real GPU."""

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
from support import sim, stand_ins
from support.process import evaluate
from support.roots import kfd

CPU = DevicePlacement()
ARRAY = np.zeros(3)


def test_placements_normalize_and_are_frozen():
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


FIT = """
    def fit(*gibs):
        try:
            fitted = hwcfg.device.DeviceDispatcher.fit([gib << 30 for gib in gibs])
        except hwcfg.DeviceError as error:
            return str(error)
        return [fitted.layer_placement(i).gpu for i in range(len(gibs))]
"""
NO_RUNTIME = """
    import sys
    from hwcfg.device import _cuda_runtime
    sys.modules["cuda.pathfinder"], _cuda_runtime._LIBRARY_NAMES = None, {13: "absent.so"}
"""


def fitted(cards, layers="1, 1", before="", **settings):
    env = sim.environment(cards, **{"runtime": True} | settings)
    return evaluate(f"{before}{FIT}    result = fit({layers})", env=env)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime": False, "before": NO_RUNTIME}, "no usable CUDA runtime was found"),
        ({"cuda_version": 11080}, "update it to 525"),
        ({"faults": {"nvmlInit_v2": 18}}, "driver/library version mismatch"),
        ({"runtime": False, "driver": False}, "libcuda.so.1"),
    ],
    ids=["no runtime", "old driver", "mismatch", "no driver library"],
)
def test_fit_explains_why_it_cannot_use_the_gpus(settings, words):
    assert words in fitted([sim.H100] * 2, **settings)


def test_fit_refuses_to_guess_a_gpus_free_memory():
    assert "how much of cuda:0 is free" in fitted([sim.H100], nvml=False)


def test_fit_in_a_fork_names_the_start_method():
    code = """
    import multiprocessing, numpy
    hwcfg.device.ensure_on(numpy.ones(1), "cuda")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply(fit, [1])
    """
    assert "'spawn'" in evaluate(FIT + code, env=sim.environment([sim.H100], runtime=True))


def test_fit_uses_the_cpu_where_the_user_hid_the_gpus():
    assert fitted([sim.H100], CUDA_VISIBLE_DEVICES="") == [-1, -1]
    assert fitted([sim.H100], CUDA_VISIBLE_DEVICES="", faults={"nvmlInit_v2": 18}) == [-1, -1]


def test_fit_raises_on_an_amd_gpu_and_uses_the_cpu_on_a_mac(tmp_path, monkeypatch):
    stand_ins.amd(monkeypatch, tmp_path, kfd({}))
    with pytest.raises(hwcfg.DeviceError, match="only to NVIDIA GPUs"):
        DeviceDispatcher.fit([1])
    stand_ins.mac(monkeypatch, "arm64", "23.0.0")
    assert DeviceDispatcher.fit([1]).layer_placement(0) == CPU


def test_a_gpu_tensor_is_refused_while_torch_captures_a_graph():
    """torch is faked here, because the real one cannot use a simulated GPU."""
    code = """
        import contextlib, sys
        from types import SimpleNamespace

        class Tensor:
            detach = resolve_conj = resolve_neg = lambda self: self
            __dlpack_device__ = lambda self: (2, 0)
            __dlpack__ = lambda self, **options: sys.exit("the capture was joined")

        cuda = SimpleNamespace(device=contextlib.nullcontext, is_current_stream_capturing=lambda: 1)
        sys.modules["torch"] = SimpleNamespace(Tensor=Tensor, cuda=cuda)
        try:
            hwcfg.device.ensure_on(Tensor(), "cpu")
        except hwcfg.DeviceError as error:
            result = str(error)
    """
    assert "captures a CUDA graph" in evaluate(code, env=sim.environment([sim.H100], runtime=True))


def test_a_cpu_target_bypasses_the_cache():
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
def test_an_error_names_the_wrong_argument(call, error, words):
    with pytest.raises(error, match=words):
        call()
