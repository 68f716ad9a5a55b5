"""Makes a workload's first CUDA call fail, then its second, and so on, each in a new fork."""

import contextlib
import gc
import itertools
import multiprocessing
import sys
from ctypes import c_long
from pathlib import Path

import hwcfg
from hwcfg.device import WeightCache, cuda_available, ensure_on, ensure_on_cached, load_weights
from support.checkpoints import saved
from support.cuda import Simulator, noise

SMALL, LARGE = noise(100), noise(200_000, 1)


def _work(cache, path):
    cache.prefetch("ahead", LARGE)
    for key, weight in (("ahead", LARGE), ("small", SMALL), ("evicts", LARGE)):
        tensor = ensure_on_cached(weight, "cuda", cache, key)
        tensor.__dlpack__()
        assert (tensor.numpy() == weight).all()
    assert (ensure_on(tensor, "cuda:1").numpy() == LARGE).all()
    assert load_weights(path, "cuda")["w"].numpy().tobytes() == path.read_bytes()[-70_000:]
    del tensor
    cache.clear()


def _trial(nth, code, path):
    simulator, cache = Simulator(), WeightCache(0, capacity_bytes=300_000)
    simulator.library.sim_fail_call(c_long(nth), code)
    with contextlib.suppress(hwcfg.DeviceError):
        _work(cache, path)
    failed = simulator.library.sim_failed_call()
    simulator.library.sim_fail_call(c_long(0), 0)
    _work(cache, path)
    print(nth, failed, file=sys.stderr)  # shown if a check fails
    simulator.check_clean()
    assert simulator.ledger("streams") == 4
    return failed and failed.decode()


def run(code, folder, step):
    """Makes every `step`th CUDA call fail with `code`, and returns those functions' names."""
    assert cuda_available()
    path = saved(Path(folder, "w.safetensors"), {"w": ("U8", [70_000])})
    load_weights(path, "cpu")  # so that no fork has to import anything
    gc.freeze()
    failed = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for nth in itertools.count(1, step):
            failed.append(pool.apply_async(_trial, (nth, code, path)).get(timeout=60))
            if not failed[-1]:
                return failed[:-1]
