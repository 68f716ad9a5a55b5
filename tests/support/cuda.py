"""Calls the CUDA libraries that hwcfg has loaded, real or simulated, as other code would."""

import contextlib
import ctypes
import functools
import gc
import os
import time
from ctypes import byref, c_char_p, c_int, c_longlong, c_size_t, c_void_p

import numpy as np

import hwcfg
from hwcfg import device
from hwcfg.device import _cuda_runtime

TO_DEVICE, TO_HOST = 1, 2
_LEDGER = ("device blocks", "device bytes", "pinned blocks", "streams", "events")


@functools.cache
def runtime():
    _cuda_runtime.load()
    names = _cuda_runtime._LIBRARY_NAMES.values()
    name = next(name for name in names if hwcfg._tensor.is_loaded(name.encode()))
    return ctypes.CDLL(name)


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    code = getattr(driver() if name[2].isupper() else runtime(), name)(*arguments)
    assert code == 0, f"{name} gave {code}"


def fetch(name, *arguments, kind=c_void_p):
    """Calls a CUDA function whose first argument is an output pointer, and returns that output."""
    value = kind()
    call(name, byref(value), *arguments)
    return value.value


def new_stream():
    return fetch("cudaStreamCreateWithFlags", 1)


def queue_copy(to, source, size, direction, stream):
    pointers = c_void_p(to), c_void_p(source)
    call("cudaMemcpyAsync", *pointers, c_size_t(size), direction, c_void_p(stream))


def wait(stream):
    call("cudaStreamSynchronize", c_void_p(stream))


def read(address, size, stream):
    host = np.empty(size, np.uint8)
    queue_copy(host.ctypes.data, address, size, TO_HOST, stream)
    wait(stream)
    return host.tobytes()


@contextlib.contextmanager
def pinned(array):
    call("cudaHostRegister", c_void_p(array.ctypes.data), c_size_t(array.nbytes), 0)
    yield
    call("cudaHostUnregister", c_void_p(array.ctypes.data))


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def eventually(condition):
    """Waits for up to a minute until `condition()` is true."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Simulator:
    """Wraps the test controls declared in tests/sim/context.h and tests/sim/runtime/runtime.h."""

    def __init__(self):
        self.library = ctypes.CDLL(os.environ["HWCFG_CUDART"])
        self.library.sim_take_violation.restype = self.library.sim_failed_call.restype = c_char_p
        self.library.sim_ledger.restype = self.library.sim_call_count.restype = c_longlong

    def ledger(self, kind):
        return self.library.sim_ledger(_LEDGER.index(kind))

    def calls(self, function):
        return self.library.sim_call_count(function.encode())

    def limit_memory(self, size):
        self.library.sim_limit_memory(c_longlong(size))

    @contextlib.contextmanager
    def holding(self, function):
        """Blocks every call to `function`. Yields a function that waits until a call is blocked."""
        self.library.sim_hold(function.encode())
        try:
            yield lambda: eventually(self.library.sim_held_calls)
        finally:
            self.library.sim_hold(b"")

    def check_clean(self):
        gc.collect()
        for gpu in hwcfg.gpus():
            device.WeightCache(gpu.index).clear()
        assert not (violation := self.library.sim_take_violation()), violation
        assert self.ledger("device blocks") == 0
        assert self.ledger("pinned blocks") <= len(hwcfg.gpus())  # one staging ring per GPU


def current_device():
    return fetch("cudaGetDevice", kind=c_int)
