"""Detection has no side effects, is thread-safe and does not leak."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import hwcfg
from support.process import evaluate

FACTS = [hwcfg.cpu, hwcfg.memory, hwcfg.launch]


@pytest.mark.parametrize("fetch", FACTS)
def test_records_are_immutable_picklable_and_readable(fetch):
    record = fetch()
    copy = pickle.loads(pickle.dumps(record))
    assert copy == record and hash(copy) == hash(record)
    assert eval(repr(record), {name: getattr(hwcfg, name) for name in hwcfg.__all__}) == record
    assert b"hwcfg._" not in pickle.dumps(record)
    with pytest.raises(AttributeError, match="immutable"):
        record.usable = 1
    with pytest.raises(TypeError):
        record[0]


def test_star_import_gives_every_public_name():
    names = {}
    exec("from hwcfg import *", names)
    assert names.keys() - {"__builtins__"} == set(hwcfg.__all__)
    assert not hasattr(hwcfg, "no_such_name")


def test_detection_imports_nothing_heavy_and_changes_nothing():
    code = """
        import os, sys
        def state():
            native = os.listdir("/proc/self/task") if sys.platform == "linux" else None
            return dict(os.environ), hwcfg.cpu().affinity, native
        before = state()
        hwcfg.memory(), hwcfg.gpus(), hwcfg.gpu_problems(), hwcfg.launch()
        hwcfg.HardwareConfig(1, 2048).summary(), hwcfg.detect_hardware()
        hwcfg.plan(0.1, seq_len=128, global_batch_tokens=1024)
        result = sorted({"torch", "numpy", "yaml", "rich"} & set(sys.modules)), state() == before
    """
    assert evaluate(code, env={"CUDA_VISIBLE_DEVICES": ""}) == [[], True]


def test_many_threads_get_one_answer():
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: hwcfg.cpu(), range(200))) == {hwcfg.cpu()}


@pytest.mark.parametrize("fetch", FACTS)
def test_nothing_leaks(fetch):
    fetch()
    tracemalloc.start()
    for _ in range(2000):
        fetch()
    gc.collect()  # empties the free lists
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2000 * 16  # less than the smallest object each call
