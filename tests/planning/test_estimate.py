"""Tests estimate_memory() against traces, published figures and its own argument rules."""

import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import hwcfg
from hwcfg._cost.estimate import estimate_step
from hwcfg._model.kernel_rules import liger_kernels
from hwcfg._model.sources import describe
from support.models import CONFIGS, GIB, SHARDED, TRACES, script

FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox", "gemma2", "gemma3_text"}
FAMILIES |= {"phi3", "granite", "olmo2", "smollm3", "mixtral", "qwen3_moe"}
PRECISIONS = ["32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]
LLAMA_8B, PARAMETERS_8B = CONFIGS["llama-8b"], 8_030_261_248


def estimate_8b(**settings):
    default = {"seq_len": 512, "micro_batch": 1, "precision": "bf16-true"}
    return hwcfg.estimate_memory(LLAMA_8B, **default | settings)


def model_state_bytes(estimate):
    return sum(estimate.breakdown[name] for name in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize("case", TRACES, ids=[f"{n}-{c['model']}" for n, c in enumerate(TRACES, 1)])
def test_estimate_agrees_with_the_trace(case):
    estimate = script("trace_memory").estimate(CONFIGS[case["model"]], case)
    adapters = estimate.trainable_parameters if case.get("lora_rank") else 0
    assert estimate.parameters + adapters == case["traced"]["parameters"]
    assert estimate.peak_bytes == pytest.approx(case["traced"]["peak_bytes"], rel=0.02)


def test_traces_cover_every_family_and_moment():
    covered = {
        (CONFIGS[case["model"]]["model_type"], case["precision"], case.get("checkpointing"))
        for case in TRACES
    }
    assert covered >= {(f, p, c) for f in FAMILIES for p in PRECISIONS[:2] for c in (False, True)}
    moments = {case["traced"]["moment"] for case in TRACES}
    assert moments == {"forward", "loss", "backward", "embedding", "optimizer"}


@pytest.mark.parametrize(
    ("world_size", "gigabytes"),
    [
        (1, (120, 120, 120)),
        (4, (52.5, 41.3, 30)),
        (16, (35.6, 21.6, 7.5)),
        (64, (31.4, 16.6, 1.88)),
        (256, (30.4, 15.4, 0.47)),
    ],
)
def test_model_states_match_the_zero_paper(world_size, gigabytes):
    """The figures are from Table 1 of arXiv 1910.02054, which gives three digits."""
    for zero, published in enumerate(gigabytes, start=1):
        estimate = hwcfg.estimate_memory(
            7.5, seq_len=1, micro_batch=1, zero=zero, world_size=world_size
        )
        assert model_state_bytes(estimate) / 1e9 == pytest.approx(published, rel=0.003)


def test_torchtunes_measurement_lies_between_a_masked_and_an_unmasked_run():
    """torchtune's README reports 60.0 GiB on an A100, with packed sequences and no accumulation."""
    peaks = []
    for attention_mask in (False, True):
        estimate = hwcfg.estimate_memory(
            CONFIGS["llama-3b"],
            seq_len=4096,
            micro_batch=2,
            precision="bf16-true",
            attention_mask=attention_mask,
        )
        peaks.append((estimate.peak_bytes - estimate.breakdown["gradients"]) / GIB)
    assert estimate.parameters == 3_212_749_824
    assert 57 < peaks[0] < 60.0 < peaks[1] < 63


def test_the_peak_is_at_the_moment_that_the_trace_found():
    """Two moments of a step can use almost the same memory, so a few cases may differ."""
    estimate = script("trace_memory").estimate
    same = [estimate(CONFIGS[c["model"]], c).peak_moment == c["traced"]["moment"] for c in TRACES]
    assert sum(same) >= 0.95 * len(same)


@pytest.mark.parametrize(
    ("precision", "zero", "per_parameter"),
    [
        ("32-true", 0, (4, 4, 8)),
        ("bf16-true", 0, (2, 2, 4)),
        ("16-true", 0, (2, 2, 4)),
        ("bf16-mixed", 0, (4, 4, 8)),
        ("16-mixed", 0, (4, 4, 8)),
        ("16-mixed", 1, (2, 2, 12)),
    ],
)
def test_bytes_per_parameter_of_each_precision(precision, zero, per_parameter):
    estimate = hwcfg.estimate_memory(1, seq_len=8, micro_batch=1, precision=precision, zero=zero)
    assert list(estimate.breakdown.values())[:3] == [size * 10**9 for size in per_parameter]


def test_data_parallel_ranks_hold_their_gradients_twice():
    alone, together = (
        hwcfg.estimate_memory(1, seq_len=1024, micro_batch=1, world_size=size) for size in (1, 8)
    )
    assert together.peak_bytes - alone.peak_bytes == alone.breakdown["gradients"]


@pytest.mark.parametrize("case", SHARDED, ids=lambda case: f"{case['model']}-{case['zero']}")
def test_a_sharded_step_agrees_with_trainer_under_fsdp2(case):
    check, config = script("check_sharding"), CONFIGS[case["model"]]
    assert check.estimate_for(config, case).peak_bytes == pytest.approx(case["measured"], rel=0.03)
    plan = check.plan_for(config, case)
    assert plan.memory == check.estimate_for(config, case, eval_batch=plan.eval_batch)


def test_fsdp1_counts_each_frozen_layers_input_and_its_gradient():
    settings = {
        "seq_len": 4096,
        "zero": 3,
        "world_size": 2,
        "checkpointing": True,
        "loss": "chunked",
    }
    unknown, first, second = (
        estimate_8b(lora_rank=16, fsdp_version=version, **settings) for version in (None, 1, 2)
    )
    assert unknown == first
    assert "fsdp_version=2" in first.assumptions[0]
    assert not second.assumptions
    assert first.peak_bytes - second.peak_bytes >= 2 * 31 * 4096 * 4096 * 2
    assert estimate_8b(fsdp_version=1, **settings) == estimate_8b(fsdp_version=2, **settings)


def test_a_sharded_quantized_model_is_first_loaded_whole():
    settings = {"lora_rank": 16, "quantization": "nf4", "seq_len": 16}
    alone = estimate_8b(**settings)
    sharded = estimate_8b(zero=3, world_size=64, fsdp_version=1, **settings)
    assert sharded.peak_moment == "loading"
    assert sharded.peak_bytes == alone.breakdown["weights"] - 4 * alone.trainable_parameters
    second = estimate_8b(zero=3, world_size=64, fsdp_version=2, **settings)
    assert second.peak_bytes - sharded.peak_bytes > sharded.peak_bytes / 70  # FSDP2 adds a shard


@pytest.mark.parametrize("world_size", [2, 4, 64])
@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.parametrize(
    "recipe", [{}, {"lora_rank": 16}, {"lora_rank": 16, "quantization": "nf4"}]
)
def test_the_default_fsdp_version_covers_both(world_size, zero, recipe):
    job = {"zero": zero, "world_size": world_size, "seq_len": 16, "checkpointing": True} | recipe
    either, first, second = (estimate_8b(**job, fsdp_version=v).peak_bytes for v in (None, 1, 2))
    assert either >= max(first, second)


def test_fsdp2_spreads_eight_experts_over_no_more_than_eight_gpus():
    job = {"seq_len": 512, "micro_batch": 1, "zero": 3, "fsdp_version": 2}
    eight, many = (
        hwcfg.estimate_memory(CONFIGS["mixtral-8x7b"], world_size=n, **job) for n in (8, 64)
    )
    assert many.peak_bytes > eight.peak_bytes > 16 * 45e9 / 8
    assert "at most 8 GPUs" in many.assumptions[-1]
    job |= {"world_size": 12, "optimizer": "adamw-foreach"}  # which makes it 20 bytes a parameter
    assert hwcfg.estimate_memory(CONFIGS["mixtral-8x7b"], **job).peak_bytes > 20 * 45e9 / 8


def test_nf4_counts_one_dequantized_matrix():
    """bitsandbytes dequantizes a whole matrix for each matmul. No other buffer here is as large."""
    job = {"seq_len": 1, "micro_batch": 1, "precision": "bf16-true", "lora_rank": 1}
    estimate = hwcfg.estimate_memory(CONFIGS["mistral-7b"], quantization="nf4", **job)
    assert estimate.breakdown["buffers"] == pytest.approx(2 * 4096 * 14336, rel=0.01)


def test_lora_keeps_state_for_float32_adapters_only():
    estimate = hwcfg.estimate_memory(
        CONFIGS["llama-8b"], seq_len=512, micro_batch=1, precision="bf16-true", lora_rank=16
    )
    assert (estimate.parameters, estimate.trainable_parameters) == (8_030_261_248, 41_943_040)
    assert model_state_bytes(estimate) == 2 * 8_030_261_248 + 16 * 41_943_040


@pytest.mark.parametrize(
    ("model", "targets", "trainable"),
    [  # the counts are from peft 0.22, at rank 16
        ("llama-8b", ["q_proj", "v_proj"], 6_815_744),
        ("llama-8b", ["self_attn.o_proj", "lm_head"], 6_311_936),
        ("llama-1b", ["lm_head"], 2_084_864),
        ("gpt2-124m", ["c_proj"], 1_032_192),
        ("gpt2-124m", ["mlp.c_proj"], 737_280),
        ("neox-1b", ["dense"], 1_048_576),
        ("phi3-3.8b", "all-linear", 25_165_824),
        ("mixtral-8x7b", "all-linear", 359_665_664),
        ("mixtral-8x7b", ["q_proj", "w2"], 79_691_776),
        ("qwen3-moe-30b", "all-linear", 996_507_648),
        ("qwen3-moe-bytes", ["gate_proj", "up_proj"], 9_322_496),
    ],
)
def test_lora_targets_match_as_in_peft(model, targets, trainable):
    estimate = hwcfg.estimate_memory(
        CONFIGS[model], seq_len=8, micro_batch=1, lora_rank=16, lora_targets=targets
    )
    assert estimate.trainable_parameters == trainable


def test_targets_may_come_in_any_collection():
    names = ["q_proj", "v_proj"]
    given = (tuple(names), set(names), iter(names), names * 2)
    listed = estimate_8b(lora_rank=8, lora_targets=names)
    assert all(estimate_8b(lora_rank=8, lora_targets=targets) == listed for targets in given)


def test_without_accumulation_the_loss_comes_before_any_gradient():
    default, twice, once = (estimate_8b(seq_len=8192, grad_accum=n) for n in (None, 2, 1))
    assert default == twice
    assert default.peak_bytes - once.peak_bytes == 2 * PARAMETERS_8B
    assert (once.peak_moment, once.breakdown["gradients"]) == ("loss", 0)


def test_flash_attention_stores_no_mask_and_eager_attention_stores_all_scores():
    def activations(name, **settings):
        estimate = estimate_8b(seq_len=8192, attn_implementation=name, **settings)
        return estimate.breakdown["activations"]

    flash, sdpa, eager = map(activations, ("flash_attention_2", "sdpa", "eager"))
    assert flash < sdpa < eager
    assert activations("sdpa", attention_mask=False) == activations(
        "flash_attention_3", attention_mask=False
    )


def test_gemma_2_defaults_to_eager_attention():
    default, eager, sdpa = (
        hwcfg.estimate_memory(
            CONFIGS["gemma2-2b"], seq_len=512, micro_batch=1, attn_implementation=a
        )
        for a in (None, "eager", "sdpa")
    )
    assert default == eager
    assert sdpa.peak_bytes < eager.peak_bytes
    assert "sdpa" in sdpa.assumptions[0]


def test_experts_are_not_quantized():
    estimate = hwcfg.estimate_memory(
        CONFIGS["mixtral-8x7b"],
        seq_len=8,
        micro_batch=1,
        precision="bf16-true",
        lora_rank=8,
        quantization="nf4",
    )
    assert estimate.breakdown["weights"] > 2 * 32 * 8 * 3 * 4096 * 14336
    assert any("unquantized" in assumption for assumption in estimate.assumptions)


SETTINGS = {
    "seq_len": st.integers(1, 1 << 17),
    "precision": st.sampled_from(PRECISIONS),
    "checkpointing": st.booleans(),
    "zero": st.integers(0, 3),
    "world_size": st.integers(1, 4096),
    "grad_accum": st.sampled_from([None, 1]),
    "optimizer": st.sampled_from(["adamw", "adamw-foreach", "adamw-8bit", "adafactor"]),
    "attention_mask": st.booleans(),
    "attn_implementation": st.sampled_from(["sdpa", "eager"]),
}
LOSSES = [{}, {"keep_logits": True}, {"loss": "fused"}, {"loss": "chunked"}]
TUNINGS = [{}, {"lora_rank": 1}, {"lora_rank": 256}, {"lora_rank": 8, "quantization": "nf4-double"}]


@given(
    model=st.sampled_from(list(CONFIGS.values())) | st.floats(1e-4, 1e5),
    micro_batch=st.integers(1, 512),
    loss=st.sampled_from(LOSSES),
    tuning=st.sampled_from(TUNINGS),
    **SETTINGS,
)
def test_breakdown_adds_up_and_grows_with_the_batch(model, micro_batch, loss, tuning, **settings):
    model = describe(model)
    assume(loss.get("loss", "plain") in ("plain", *liger_kernels(model.model_type).losses))
    step = script("trace_memory").step_of(model, settings | loss | tuning)
    estimate = estimate_step(step, micro_batch)
    assert all(type(size) is int and size >= 0 for size in estimate.breakdown.values())
    assert sum(estimate.breakdown.values()) == estimate.peak_bytes >= step.lower_bound_bytes()
    if estimate.peak_moment != "loading":
        assert step.peak_bytes(micro_batch + 1) > estimate.peak_bytes
        assert step.largest_micro_batch(estimate.peak_bytes) == micro_batch
    assert step.largest_micro_batch(estimate.peak_bytes - 1) < micro_batch


@given(st.floats(1e-4, 1e5))
def test_a_size_gives_the_exact_parameter_count_and_names_the_assumed_shape(billions):
    estimate = hwcfg.estimate_memory(billions, seq_len=8, micro_batch=1)
    assert estimate.parameters == round(billions * 1e9)
    assert estimate.model.startswith("assumed to be llama with")
    assert "errs high" in estimate.assumptions[0]
    assert min(parameter.size for parameter in describe(billions).outer) >= 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    "name",
    ["llama-135m", "qwen3-0.6b", "llama-1b", "gemma2-2b", "gemma3-4b", "qwen3-8b", "phi3-14b"],
)
def test_a_size_alone_never_estimates_less_than_the_real_config(name, checkpointing):
    settings = {"seq_len": 4096, "micro_batch": 2, "attn_implementation": "sdpa"}
    real = hwcfg.estimate_memory(CONFIGS[name], checkpointing=checkpointing, **settings)
    sized = hwcfg.estimate_memory(real.parameters / 1e9, checkpointing=checkpointing, **settings)
    assert sized.peak_bytes >= real.peak_bytes


@pytest.mark.parametrize(
    ("text", "billions"), [("7B", 7), ("7", 7), (" 1.5 b ", 1.5), ("125M", 0.125), ("1T", 1000)]
)
def test_a_size_may_be_a_string(text, billions):
    assert describe(text).parameters == billions * 10**9


def test_a_path_that_exists_is_not_a_size(tmp_path, monkeypatch):
    (tmp_path / "7B").mkdir()
    (tmp_path / "7B" / "config.json").write_text(json.dumps(LLAMA_8B))
    monkeypatch.chdir(tmp_path)
    assert describe("7B").parameters == PARAMETERS_8B


def test_a_formula_imports_no_torch():
    code = f"""
import sys, hwcfg
for config in {[CONFIGS["gemma3-4b"], CONFIGS["mixtral-8x7b"], "7B"]}:
    assert hwcfg.estimate_memory(config, seq_len=8, micro_batch=1).method == "formula"
assert not {{"torch", "transformers", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_estimate_is_immutable_hashable_and_serializable():
    estimate = hwcfg.estimate_memory(1, seq_len=8, micro_batch=1)
    assert {pickle.loads(pickle.dumps(estimate))} == {estimate}
    assert json.loads(json.dumps(estimate.to_dict()))["breakdown"] == estimate.breakdown
    with pytest.raises(AttributeError):
        estimate.peak_bytes = 0


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("model", True, TypeError),
        ("model", None, TypeError),
        ("model", [7], TypeError),
        ("model", 0, ValueError),
        ("model", float("nan"), ValueError),
        ("model", 7e9, ValueError),
        ("seq_len", 0, ValueError),
        ("seq_len", 10**400, ValueError),
        ("micro_batch", 1.5, TypeError),
        ("precision", "fp8", ValueError),
        ("precision", 32, TypeError),
        ("checkpointing", "no", TypeError),
        ("zero", 4, ValueError),
        ("zero", True, TypeError),
        ("world_size", 0, ValueError),
        ("lora_rank", 0, ValueError),
        ("attention_mask", None, TypeError),
        ("model", "0B", ValueError),
        ("model", "1e999B", ValueError),
        ("seq_len", None, TypeError),
        ("grad_accum", 0, ValueError),
        ("fsdp_version", 3, ValueError),
        ("optimizer", "sgd", ValueError),
        ("loss", 1, TypeError),
        ("keep_logits", 1, TypeError),
        ("lora_targets", "q_proj", ValueError),
        ("lora_targets", [], ValueError),
        ("lora_targets", [1], TypeError),
        ("lora_targets", 1, TypeError),
        ("lora_dropout", 1, ValueError),
        ("lora_dropout", -0.1, ValueError),
        ("quantization", "int8", ValueError),
        ("attn_implementation", "flash", ValueError),
        ("method", "guess", ValueError),
        ("example", [1], TypeError),
    ],
    ids=lambda value: str(value)[:16],
)
def test_an_invalid_argument_is_named_in_the_error(name, value, error):
    with pytest.raises(error, match=name):
        hwcfg.estimate_memory(**{"model": 1, "seq_len": 8, "micro_batch": 1, name: value})


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"quantization": "nf4"}, "quantization lora_rank"),
        ({"lora_targets": ["q_proj"]}, "lora_targets lora_rank"),
        ({"lora_dropout": 0.1}, "lora_dropout lora_rank"),
        ({"loss": "chunked", "keep_logits": True}, "keep_logits loss"),
        ({"loss": "chunked", "lora_rank": 8, "lora_targets": ["lm_head"]}, "loss lora_targets"),
        (
            {"attn_implementation": "flash_attention_2", "precision": "32-true"},
            "attn_impl precision",
        ),
        ({"method": "formula", "example": {}}, "example method"),
        ({"model": 7, "method": "trace"}, "method model"),
        ({"model": 7, "example": {}}, "example model"),
        ({"lora_rank": 8, "lora_targets": ["q_proj", "v_porj"]}, "lora_targets v_porj v_proj"),
        ({"lora_rank": 8, "lora_targets": ["proj"]}, "lora_targets 'proj'"),
        ({"lora_rank": 8, "lora_dropout": 0.1}, "lora_dropout lora_targets"),
        ({"lora_rank": 8, "lora_targets": ["w1"]}, "lora_targets w1 w3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_conflicting_arguments_are_both_named_in_the_error(settings, names):
    default = {"model": CONFIGS["mixtral-8x7b"], "seq_len": 8, "micro_batch": 1}
    with pytest.raises(ValueError, match=".*".join(names.split())):
        hwcfg.estimate_memory(**default | settings)
