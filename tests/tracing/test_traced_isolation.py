"""A trace leaves its process as it found it, and other threads never notice one."""

import contextlib
import importlib
import os
import random
import signal
import sys
import threading
import time
from random import uniform

import numpy
import pytest

import hwcfg
from hwcfg._model.tracing import traced_model, worker
from support import sim
from support.models import script
from support.process import evaluate

torch = pytest.importorskip("torch")

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork and signals")
SLOW_TO_IMPORT = """
import logging, sys, time
sys.modules["gate"].set()
time.sleep(0.3)
logger = logging.getLogger("slow")
"""
ROW = {"x": torch.ones(8)}


def own_module(during=lambda: None):
    class Own(torch.nn.Linear):  # Another process could not import this class.
        def forward(self, x):
            during()
            width = random.randint(1, 999) + numpy.random.randint(999)
            noise = torch.randn(width, 1, 1, device="cuda")
            return torch.nn.functional.dropout(super().forward(x.cuda()) * noise).sum()

    return Own(8, 8)


def estimate(model, **keywords):
    return hwcfg.estimate_memory(model, micro_batch=2, **keywords)


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), str(numpy.random.get_state()[1:])


def torchs_state():
    functional = torch.nn.functional
    namespaces = (torch, functional, torch.nn.init, torch.Tensor, torch.nn.Module)
    return (
        [{k: v for k, v in vars(space).items() if callable(v)} for space in namespaces],
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        (type(made := torch.ones(1)), made.device),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
    )


def test_every_rank_gets_the_same_answer_and_keeps_its_random_state():
    model, answers = own_module(), set()
    for rank in range(3):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(rank)
        before = random_state()
        answers.add(estimate(model, example=ROW).peak_bytes)
        assert random_state() == before
    assert len(answers) == 1 and not torch.cuda.is_initialized()


def test_the_callers_modes_change_nothing():
    model = own_module()
    expected = estimate(model, example=ROW, precision="32-true")
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert estimate(model, example=ROW, precision="32-true") == expected


@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "MixtralForCausalLM"])
def test_another_thread_draws_and_computes_undisturbed(name):
    pytest.importorskip("transformers")
    config = script("real_steps").shrunken(name)
    settings = {"seq_len": 32, "checkpointing": True, "method": "trace"}
    expected = estimate(config, **settings)  # This also does the lazy imports.
    before, answers, draws = torchs_state(), [], []

    def draw():
        return torch.rand(()).item(), random.random(), numpy.random.rand()

    def seed():
        return torch.manual_seed(1), random.seed(1), numpy.random.seed(1)

    tracers = [
        threading.Thread(target=lambda: answers.append(estimate(config, **settings)))
        for _ in range(2)
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        seed()
        for thread in tracers:
            thread.start()
        while tracers[0].is_alive() or tracers[1].is_alive():
            assert torchs_state() == before
            with torch.autocast("cpu"):  # leaving it empties a cache that all threads share
                draws.append(draw())
            tracers[0].join(0.001)
            tracers[1].join(0.001)
    finally:
        sys.setswitchinterval(interval)
    seed()
    assert answers == [expected] * 2
    assert len(draws) > 10 and draws == [draw() for _ in draws]


def test_a_failed_trace_leaves_nothing_behind():
    model = own_module(during=lambda: 1 / 0)
    before = torchs_state(), random_state(), threading.active_count()
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        estimate(model, example=ROW)
    assert (torchs_state(), random_state(), threading.active_count()) == before


@pytest.mark.parametrize("traces", [1, 2])
def test_a_forward_that_draws_leaves_other_threads_their_numbers(traces):
    """Each trace waits, inside its forward, until this thread has drawn."""
    turns = threading.Semaphore(0), threading.Semaphore(0)

    def draw():
        return random.random(), uniform(0, 1), numpy.random.rand()

    def take_turns():
        draw()
        turns[0].release()
        assert turns[1].acquire(timeout=30)

    expected = estimate(own_module(draw), example=ROW)
    model, answers, draws = own_module(take_turns), [], []
    tracers = [
        threading.Thread(target=lambda: answers.append(estimate(model, example=ROW)))
        for _ in range(traces)
    ]
    functions = random.random, numpy.random.rand, uniform
    random.seed(5), numpy.random.seed(5)
    for thread in tracers:
        thread.start()
    while any(thread.is_alive() for thread in tracers):
        if turns[0].acquire(timeout=0.01):
            draws.append(draw())
            turns[1].release()
    draws.append(draw())
    random.seed(5), numpy.random.seed(5)
    assert len(draws) > 2 * traces and draws == [draw() for _ in draws]
    assert answers == [expected] * traces
    assert (random.random, numpy.random.rand, uniform) == functions


@pytest.mark.parametrize("threads", [1, 2])
def test_ranks_agree_on_a_module_that_holds_its_own_generator(threads, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: threads)

    class Held(torch.nn.Linear):
        def forward(self, x, draw=random.random if threads == 1 else float):
            width = self.generator.integers(1, 999) + int(999 * (draw() + self.draw()))
            return (super().forward(x) * torch.ones(width, 1, 1)).exp().sum()

    answers = set()
    for rank in range(3):
        random.seed(rank)
        model, before = Held(8, 8), random.getstate()
        model.generator, model.draw = numpy.random.default_rng(rank), random.random
        answers.add(estimate(model, example=ROW).peak_bytes)
        assert random.getstate() == before
    assert len(answers) == 1


def spin():
    while True:
        time.sleep(0.01)


def operate():
    while True:
        with contextlib.suppress(Exception):
            torch.ones(1).exp()


@posix_only
@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("endless", [spin, operate])
def test_ctrl_c_stops_a_trace(endless, in_child, monkeypatch):
    monkeypatch.setattr(traced_model, "_would_start_cuda", lambda: in_child)
    parent = os.getpid()

    def interrupted():
        os.kill(parent, signal.SIGINT)
        endless()

    model = own_module(interrupted)
    before = threading.enumerate(), random_state()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            estimate(model, example=ROW)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (threading.enumerate(), random_state()) == before
    assert not any(child.is_usable for child in worker._children)


@posix_only
def test_a_fork_can_trace_though_another_thread_was_tracing(tmp_path, monkeypatch):
    """The other thread is in the middle of importing a module that the fork needs too."""
    (tmp_path / "slow_to_import.py").write_text(SLOW_TO_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", is_importing := threading.Event())
    expected = estimate(own_module(), example=ROW)
    model = own_module(lambda: importlib.import_module("slow_to_import").logger)
    original = random.random
    thread = threading.Thread(target=estimate, args=(model,), kwargs={"example": ROW})
    thread.start()
    assert is_importing.wait(30)
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(random.random is not original or estimate(model, example=ROW) != expected)
        finally:
            os._exit(2)
    thread.join()
    del sys.modules["slow_to_import"]
    assert os.waitpid(pid, 0)[1] == 0


@posix_only
def test_a_waiting_fork_does_not_block_the_import_that_it_waits_for(tmp_path):
    """As in a first trace, logging is imported only after hwcfg is."""
    (tmp_path / "slow_to_import.py").write_text(SLOW_TO_IMPORT)
    code = """
        import os, sys, threading
        from hwcfg._model.tracing.threads import run_in_fresh_thread
        sys.modules["gate"] = is_importing = threading.Event()
        threading.Thread(
            target=run_in_fresh_thread, args=(lambda: __import__("slow_to_import"),)
        ).start()
        is_importing.wait()
        if not os.fork():
            os._exit(not hasattr(sys.modules["slow_to_import"], "logger"))
        result = os.wait()[1]
    """
    assert evaluate(code, cwd=tmp_path, timeout=30) == 0


def test_a_gpu_build_is_known_without_importing_it(tmp_path):
    code = """
        import sys
        from hwcfg._model.tracing import traced_model
        result = traced_model._would_start_cuda(), "torch" in sys.modules
    """
    for cuda in ("13.0", None):
        env = sim.torch_build(tmp_path / str(cuda), cuda=cuda)
        assert evaluate(code, env=env) == [bool(cuda), False]
