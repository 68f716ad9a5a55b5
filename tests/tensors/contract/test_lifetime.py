"""Tests of forks, interpreter shutdown and CUDA contexts. Each runs in its own process."""

import textwrap

import pytest

from support import REPOSITORY
from support.process import run_python

pytestmark = pytest.mark.gpu
PRELUDE = f"""
import ctypes, os, signal, sys
sys.path.insert(0, {str(REPOSITORY / "tests")!r})
import hwcfg
from hwcfg.device import *
from support import cuda, dlpack
weight = cuda.noise(4 << 20)
"""


def printed(code):
    done = run_python("-W", "ignore", "-c", PRELUDE + textwrap.dedent(code))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_only_the_gpu_in_use_gains_a_context():
    code = """
        last = len(hwcfg.gpus()) - 1
        cache = WeightCache(last)
        print(cuda_available(), cuda.driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
        cache.prefetch("w", weight), cache.get("w").numpy(), cache.get("w").__dlpack__()
        cache.clear()
        flags, active = ctypes.c_uint(), ctypes.c_int()
        for gpu in range(last + 1):
            cuda.call("cuDevicePrimaryCtxGetState", gpu, *map(ctypes.byref, (flags, active)))
            assert active.value == (gpu == last)
        print(cuda.fetch("cuCtxGetCurrent"))
    """
    assert printed(code) == ["True", "3", "None"]  # 3: CUDA has not been started


@pytest.mark.busy_fork
def test_a_forked_child_gets_errors_and_the_parent_still_works():
    code = """
        cache = WeightCache(0)
        tensor = cache.put("w", weight)
        for n in range(20):
            cache.prefetch(str(n), weight)
        if not (child := os.fork()):
            signal.alarm(60)
            for use in (tensor.numpy, tensor.__dlpack__, cache.clear, lambda: cache.get("19"),
                        lambda: ensure_on(weight, "cuda")):
                try:
                    use()
                except hwcfg.DeviceError as error:
                    print("spawn" in str(error))
            del tensor, cache, use
            sys.exit(cuda_available())
        print(os.waitpid(child, 0)[1], (cache.get("19").numpy() == weight).all())
    """
    assert printed(code) == ["True"] * 5 + ["0", "True"]


@pytest.mark.busy_fork
def test_a_fork_just_after_the_first_prefetch():
    """The fork comes before the prefetch thread has started CUDA, or while it does."""
    code = """
        cache = WeightCache(0)
        if hasattr(os, "SCHED_BATCH"):  # keeps the new thread from running first
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        cache.prefetch("w", weight)
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                cache.get("w")
            except hwcfg.DeviceError as error:
                print("spawn" in str(error))
            sys.exit()
        print(os.waitpid(child, 0)[1], (cache.get("w").numpy() == weight).all())
    """
    assert printed(code) == ["True", "0", "True"]


def test_a_consumer_can_release_a_tensor_after_interpreter_shutdown():
    code = """
        cache = WeightCache(0)
        managed = dlpack.consume(cache.put("w", weight).__dlpack__())
        at_exit = getattr(ctypes.CDLL(None), "__cxa_atexit")
        print(at_exit(managed.deleter, ctypes.byref(managed), None))
        for n in range(50):
            cache.prefetch(str(n), weight)
    """
    assert printed(code) == ["0"]
