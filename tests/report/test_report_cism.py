"""The engine is not published, so these run against a stand-in that checks what it is given."""

import sys
from types import SimpleNamespace

import numpy
import pytest

from hwcfg import report

INFO = {"kernel": "avx2", "threads": 4, "precision": "fp32"}


@pytest.fixture
def engine(monkeypatch):
    state = SimpleNamespace(tokens=[5, 6], error=None)

    class Model:
        info = INFO

        def __init__(self, config, weights, precision):
            state.config, state.weights, state.precision = config, weights, precision
            if state.error:
                raise state.error

        def create_session(self, token_ids, **options):
            state.prompt, state.options = token_ids, options
            return SimpleNamespace(next_tokens=lambda count: state.tokens[:count])

    monkeypatch.setitem(sys.modules, "cism", SimpleNamespace(__version__="1.2"))
    monkeypatch.setitem(sys.modules, "cism._native", SimpleNamespace(Model=Model))
    return state


@pytest.mark.parametrize("missing", ["cism", "cism._native"])
def test_null_unless_both_modules_import(engine, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    assert report.cism_probe() is None


def test_a_working_engine_passes(engine):
    section = report.collect(skip_bench=True)["cism"]
    assert section == {"version": "1.2", "native_smoke_test": "pass", **INFO}
    assert engine.precision == "fp32"
    assert engine.options == {
        "max_new_tokens": 2,
        "temperature": 0,
        "top_p": 1,
        "top_k": 0,
        "seed": 0,
        "eos_token_ids": [],
    }
    assert all(0 <= token < engine.config["vocab_size"] for token in engine.prompt)
    assert all(array.dtype == numpy.float32 for array in engine.weights.values())


@pytest.mark.parametrize("tokens", [[], [5]])
def test_too_few_tokens_are_reported(engine, tokens):
    engine.tokens = tokens
    assert report.cism_probe() == {"version": "1.2", "native_smoke_test": "no tokens", **INFO}


def test_an_exception_is_reported_as_a_failure(engine):
    engine.error = RuntimeError("bad shape")
    assert report.cism_probe() == {"version": "1.2", "native_smoke_test": "fail: bad shape"}


def test_what_the_engine_prints_stays_out_of_the_json(engine, capsys):
    engine.tokens = type("Chatty", (), {"__getitem__": lambda *_: print("loading") or [1, 2]})()
    assert report.cism_probe()["native_smoke_test"] == "pass"
    assert capsys.readouterr() == ("", "loading\n")


def test_the_weights_are_those_of_a_hugging_face_llama(engine):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    report.cism_probe()
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**engine.config)
    )
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert {name: array.shape for name, array in engine.weights.items()} == shapes
    assert len(model.model.layers) == 2
