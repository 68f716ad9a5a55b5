"""A trace leaves its process as it found it, and other threads never notice one."""

import os
import random
import sys
import threading

import numpy
import pytest

import hwcfg
from hwcfg._training.planning import tracing
from hwcfg._training.planning.tracing import worker
from support import sim
from support.models import script
from support.process import evaluate

torch = pytest.importorskip("torch")

ROW = {"x": torch.ones(8)}


def own_module(during=lambda: None):
    class Own(torch.nn.Linear):  # local, as a script's class is to another process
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
    expected = estimate(config, **settings)  # and its imports are done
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


def test_with_a_gpu_build_it_runs_in_a_process_that_sees_no_gpu(monkeypatch, tmp_path):
    pytest.importorskip("cloudpickle")
    note = tmp_path / "note"
    model = own_module(
        lambda: note.write_text(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')!r}")
    )
    expected = estimate(model, example=ROW)
    monkeypatch.setattr(tracing, "_would_start_cuda", lambda: True)
    try:
        assert estimate(model, example=ROW) == expected
        assert note.read_text() == f"{worker._child.pid} ''"
        with pytest.raises(ValueError, match="ZeroDivisionError"):
            estimate(own_module(lambda: 1 / 0), example=ROW)
        model.lock = threading.Lock()
        with pytest.raises(ValueError, match=r"cannot be sent .* torch\.cuda\.init"):
            estimate(model, example=ROW)
    finally:
        worker.stop()


def test_a_gpu_build_is_known_without_importing_it(tmp_path):
    code = """
        import sys
        from hwcfg._training.planning import tracing
        result = tracing._would_start_cuda(), "torch" in sys.modules
    """
    for cuda in ("13.0", None):
        env = sim.torch_build(tmp_path / str(cuda), cuda=cuda)
        assert evaluate(code, env=env) == [bool(cuda), False]
