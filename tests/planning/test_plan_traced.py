"""plan() and the command for models that have no formula."""

import json
from unittest import mock

import pytest

import hwcfg
from hwcfg._cli import main
from hwcfg._model.tracing import traced_model
from support.models import tiny
from support.plans import lines

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

BERT = tiny("bert", architectures=["BertForSequenceClassification"], max_position_embeddings=64)
LLAMA = tiny("llama", num_attention_heads=2)
VIT = tiny("vit", architectures=["ViTForImageClassification"], image_size=64)


@pytest.fixture
def traces():
    model = traced_model.TracedModel
    with mock.patch.object(model, "traced", autospec=True, side_effect=model.traced) as calls:
        yield calls


@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_loaded_module_is_planned_in_the_type_that_trainer_leaves_it_in(card, dtype):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8, dtype=dtype))
    job = {"example": {"input": torch.empty(8)}, "gpu": card, "global_batch": 1}
    assert hwcfg.plan(module, **job).dtype == hwcfg.plan(module, **job, lora_rank=2).dtype == dtype
    pinned = hwcfg.plan(module, **job, precision="32-true")
    assert any("to(plan.dtype)" in text for text in pinned.assumptions) == (dtype != torch.float32)


def test_a_traced_plan_is_the_formulas_and_asks_for_few_traces(traces):
    job = {"gpu_memory_gib": 4, "gpu_count": 2, "seq_len": 512, "global_batch": 1024}
    traced, formula = (hwcfg.plan(LLAMA, **job, method=m) for m in ("trace", "formula"))
    assert (traced.memory.method, formula.memory.method) == ("trace", "formula")
    assert 1 < traced.micro_batch == formula.micro_batch < 512
    kinds = [call.args[1] for call in traces.call_args_list]
    assert kinds.count("training") <= 5 and kinds.count("inference") <= 3


def test_what_cannot_fit_for_its_states_alone_is_not_traced(traces):
    huge = tiny("llama", hidden_size=1 << 16, intermediate_size=1 << 18)
    assert not hwcfg.plan(huge, gpu="T4", method="trace").fits
    assert traces.call_count == 1


def test_an_encoder_takes_its_own_length_and_task():
    plan = hwcfg.plan(BERT, gpu="T4", lora_rank=4)
    assert (plan.fits, plan.seq_len, plan.lora_args()["task_type"]) == (True, 64, "SEQ_CLS")
    too_long = hwcfg.plan(BERT, gpu="T4", seq_len=65)
    assert not too_long.fits and lines(too_long, "would fit") == ["seq_len=64"]


def test_a_vision_model_needs_no_length(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(VIT))
    assert main(["plan", str(tmp_path), "--gpu", "T4", "--global-batch", "32", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["seq_len"], plan["global_batch"], plan["memory"]["method"]) == (None, 32, "trace")
    assert main(["plan", str(tmp_path), "--gpu", "T4", "--global-batch-tokens", "4M"]) == 2
    assert "count samples with --global-batch" in capsys.readouterr().err


def test_a_module_is_planned_from_an_example():
    model = torch.nn.Sequential(torch.nn.Linear(256, 4096), torch.nn.GELU())
    job = {"example": {"input": torch.zeros(1024, 256)}, "precision": "32-true"}
    plan = hwcfg.plan(model, **job, gpu_memory_gib=2)
    assert plan.fits and plan.seq_len is None and not plan.checkpointing
    assert plan.memory.breakdown["activations"] >= plan.micro_batch * 1024 * 4096 * 4
    twice = hwcfg.estimate_memory(model, **job, micro_batch=2 * plan.micro_batch)
    assert twice.peak_bytes > plan.budget_bytes


def test_the_command_names_a_missing_extra_in_one_line(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(VIT))
    with mock.patch.object(traced_model, "_missing", return_value=["torch"]):
        assert main(["plan", str(tmp_path), "--method", "trace"]) == 2
    assert "'trace' extra" in capsys.readouterr().err


def test_images_are_evaluated_in_batches_no_larger_than_the_micro_batch():
    plan = hwcfg.plan(VIT, gpu="T4", micro_batch=4, checkpointing=False)
    assert plan.eval_batch == 4
