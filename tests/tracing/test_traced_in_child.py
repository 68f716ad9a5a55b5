"""With a GPU build of torch, a child process traces exactly the code that the caller has."""

import importlib
import os
import signal
import sys
import threading

import pytest

import hwcfg
from hwcfg._base import child_process
from hwcfg._model.tracing import traced_model, worker
from support.models import tiny
from support.process import evaluate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the child is a fork")

# The code under test keeps one float32 tensor, with this many copies of a row for each sample.
FEW, MANY, WIDTH = 1 << 10, 1 << 20, 128
ROW = {"x": torch.ones(WIDTH)}
SOURCE = """
import torch
COPIES = {}

def widened(y):
    return y.expand(COPIES, -1, -1).exp().sum()

class Net(torch.nn.Linear):
    def forward(self, x):
        return widened(super().forward(x))
"""


def driver_was_started():
    if not (pid := os.fork()):
        os._exit(torch.cuda._is_in_bad_fork())
    return os.waitpid(pid, 0)[1] != 0


@pytest.fixture(autouse=True)
def with_a_gpu_build(in_this_process, monkeypatch):
    if torch.version.cuda and driver_was_started():
        pytest.skip("an earlier test has started CUDA's driver, so no trace would go to a child")
    monkeypatch.setattr(traced_model, "_would_start_cuda", lambda: True)
    yield
    worker.stop()


@pytest.fixture
def code(tmp_path, monkeypatch):
    """A module that the caller has imported from a file."""
    (tmp_path / "users_code.py").write_text(SOURCE.format(FEW))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("users_code")
    del sys.modules["users_code"]


def estimate(model, **keywords):
    return hwcfg.estimate_memory(model, micro_batch=1, precision="32-true", **keywords)


def keeps_many(model, **keywords):
    """Whether the estimate includes the tensor with MANY copies."""
    return estimate(model, **keywords).peak_bytes >= 4 * WIDTH * MANY


def many(rows):
    """Saves MANY copies of a row for backward."""
    return rows.flatten()[:WIDTH].expand(MANY, -1).exp().sum()


def rewrite(code, copies):
    with open(code.__file__, "w") as file:
        file.write(SOURCE.format(copies))


def reload(code, model, patch):
    rewrite(code, MANY)
    return importlib.reload(code).Net(WIDTH, WIDTH)


def edit_after_import(code, model, patch):
    model = reload(code, model, patch)
    rewrite(code, FEW)
    worker.stop()
    return model


def patch_class(code, model, patch):
    patch(code.Net, "forward", lambda self, x: many(x @ self.weight))


def patch_instance(code, model, patch):
    model.forward = lambda x: many(x @ model.weight)


def patch_function(code, model, patch):
    patch(code, "widened", many)


def patch_global(code, model, patch):
    patch(code, "COPIES", MANY)


def patch_torch(code, model, patch):
    patch(torch.nn.functional, "linear", lambda x, weight, _: x * many(x @ weight))


@pytest.mark.parametrize(
    "change",
    [
        *(reload, edit_after_import, patch_class, patch_instance),
        *(patch_function, patch_global, patch_torch),
    ],
)
def test_a_module_is_traced_with_the_callers_code(change, code, monkeypatch):
    model = code.Net(WIDTH, WIDTH)
    assert not keeps_many(model, example=ROW)
    model = change(code, model, monkeypatch.setattr) or model
    assert keeps_many(model, example=ROW)


def module_that_calls(action):
    class Own(torch.nn.Linear):
        def forward(self, x):
            action()
            return super().forward(x).sum()

    return Own(WIDTH, WIDTH)


def test_the_child_sees_no_gpu_and_no_file_of_the_callers_and_ends_with_the_plan(tmp_path):
    note = tmp_path / "note"
    with open(tmp_path / "log", "w") as log:

        def action():
            print("a line of the model's", file=log, flush=True)
            note.write_text(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')!r}")

        log.write("the caller's line")
        model = module_that_calls(action)
        model.lock = threading.Lock()  # This makes the model impossible to pickle.
        hwcfg.plan(model, example=ROW, gpu="T4")
    pid, visible = note.read_text().split()
    assert (tmp_path / "log").read_text() == "the caller's line"
    assert visible == "''"
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_a_failure_in_the_child_is_named():
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        estimate(module_that_calls(lambda: 1 / 0), example=ROW)
    with pytest.raises(ValueError, match=r"ended early.* torch\.cuda\.init"):
        estimate(module_that_calls(lambda: os.kill(os.getpid(), signal.SIGKILL)), example=ROW)


def test_a_child_that_hangs_on_an_inherited_lock_is_replaced(monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 1)
    lock, fork = threading.Lock(), child_process.fork
    lock.acquire()

    def fork_then_release(*args, **keywords):
        child = fork(*args, **keywords)
        if lock.locked():
            lock.release()
        return child

    monkeypatch.setattr(child_process, "fork", fork_then_release)
    model = module_that_calls(lambda: lock.acquire() and lock.release())
    assert estimate(model, example=ROW).parameters == WIDTH * (WIDTH + 1)


def test_once_the_driver_has_started_the_trace_stays_in_this_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    processes = set()
    estimate(module_that_calls(lambda: processes.add(os.getpid())), example=ROW)
    assert processes == {os.getpid()}
    assert not any(child.is_usable for child in worker._children)


def test_a_caller_without_torch_shares_one_child_until_a_file_of_its_code_changes(tmp_path):
    """A stub replaces the tracer, so that the children need not import torch."""
    (tmp_path / "users_code.py").write_text("")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, types, users_code\n"
        "tracer = types.SimpleNamespace(call=lambda _: {'summary': os.getpid()})\n"
        "module = types.SimpleNamespace(LocalTracer=lambda *_: tracer)\n"
        "sys.modules['hwcfg._model.tracing.local_tracer'] = module\n"
    )
    program = f"""
        import os, time
        from hwcfg._model.tracing import traced_model
        traced_model._would_start_cuda, traced_model._missing = lambda: True, lambda *_: []
        def child():
            return traced_model.trace_model({{"model_type": "bert"}}).summary
        result = [os.getpid(), child(), child()]
        os.utime({str(tmp_path / "users_code.py")!r}, (time.time(),) * 2)
        result.append(child())
    """
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    caller, first, second, after_the_edit = evaluate(program, env={"PYTHONPATH": paths})
    assert caller != first == second != after_the_edit


# These come last, because importing transformers' models starts the driver of a GPU build.


def test_a_config_is_traced_with_the_callers_patches(monkeypatch):
    phi = pytest.importorskip("transformers.models.phi.modeling_phi")
    config = tiny("phi", num_attention_heads=4)
    assert not keeps_many(config, seq_len=8)
    monkeypatch.setattr(phi.PhiMLP, "forward", lambda self, x: x * many(x))
    assert keeps_many(config, seq_len=8)


def test_an_attention_that_the_user_registered_is_traced(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def attend(module, query, *_, **__):
        return query.transpose(1, 2) * many(query), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "wide_sdpa", attend)
    config = transformers.AutoConfig.for_model(**tiny("phi", num_attention_heads=4))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="wide_sdpa")
    assert keeps_many(model, seq_len=8)


def test_a_type_that_the_user_registered_is_traced(monkeypatch):
    transformers = pytest.importorskip("transformers")

    class WideConfig(transformers.PhiConfig):
        model_type = "wide"

    class WideForCausalLM(transformers.PhiForCausalLM):
        config_class = WideConfig

        def forward(self, input_ids, labels):
            return {"loss": many(super().forward(input_ids).logits)}

    for table in (transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        monkeypatch.setattr(table, "_extra_content", {})
    transformers.AutoConfig.register("wide", WideConfig)
    transformers.AutoModelForCausalLM.register(WideConfig, WideForCausalLM)
    config = tiny("wide", num_attention_heads=4)
    assert keeps_many(config, seq_len=8)
    assert keeps_many(config | {"architectures": ["WideForCausalLM"]}, seq_len=8)
