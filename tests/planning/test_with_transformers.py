"""Compares the formulas with what transformers and torch really do on the CPU."""

from unittest import mock

import pytest

import hwcfg
from hwcfg._model.formulas.families import FAMILIES
from support.models import CONFIGS, TRACES, script, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*gradient_checkpointing:FutureWarning"),
    pytest.mark.usefixtures("one_thread_and_no_lasting_state"),
]


def parameters_in_transformers(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def estimate(config):
    return hwcfg.estimate_memory(config, seq_len=4096, micro_batch=1, attention_mask=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_keys_take_transformers_defaults(family):
    defaults = transformers.AutoConfig.for_model(family)
    brief = estimate({"text_config": {"model_type": family}})
    assert brief.parameters == parameters_in_transformers(defaults)
    assert brief.breakdown == estimate(defaults).breakdown


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("enabled", [False, True])
def test_a_key_has_an_effect_only_in_the_families_that_read_it(family, enabled):
    config = tiny(family, num_key_value_heads=8, head_dim=16, max_position_embeddings=96)
    config |= {"pad_token_id": 0}
    config |= dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), enabled)
    expected = parameters_in_transformers(transformers.AutoConfig.for_model(**config))
    assert estimate(config).parameters == expected


@pytest.mark.parametrize(("step", "dense_layers"), [(2, []), (3, [2]), (2, [0, 1, 1, 9])])
def test_the_same_layers_have_experts_as_in_transformers(step, dense_layers):
    config = tiny("qwen3_moe", num_hidden_layers=7, num_experts=8, moe_intermediate_size=32)
    config |= {"decoder_sparse_step": step, "mlp_only_layers": dense_layers}
    expected = parameters_in_transformers(transformers.AutoConfig.for_model(**config))
    assert estimate(config).parameters == expected


@pytest.mark.parametrize("padded", [False, True])
def test_the_estimate_matches_the_peak_of_real_tensors(padded):
    config = tiny("llama", num_attention_heads=4, num_key_value_heads=2)
    case = {"seq_len": 512, "micro_batch": 1, "precision": "32-true", "kernels": "cpu"}
    case["attention_mask"] = padded
    tracer = script("trace_memory")
    peak = tracer.trace(config, case, real=True)["peak_bytes"]
    assert tracer.estimate(config, case).peak_bytes == pytest.approx(peak, rel=0.02)


def test_the_tracer_reproduces_a_recorded_trace():
    case = next(case for case in TRACES if case["model"] == "neox-bytes")
    traced = script("trace_memory").trace(CONFIGS["neox-bytes"], case)
    assert traced["peak_bytes"] == pytest.approx(case["traced"]["peak_bytes"], rel=0.01)


@pytest.mark.parametrize(
    "others",
    [
        {"precision": "bf16-mixed", "checkpointing": True, "keep_logits": True},
        {"precision": "16-mixed", "grad_accum": 1, "attn_implementation": "eager"},
        {"precision": "16-true", "lora_rank": 4, "lora_targets": ["q_proj"], "lora_dropout": 0.1},
    ],
)
def test_the_training_loop_of_the_gpu_check_takes_two_optimizer_steps(others):
    pytest.importorskip("peft")
    with mock.patch.object(torch.optim.AdamW, "step", autospec=True) as step:
        script("gpu_checks.planning").train(
            tiny("llama"), {"seq_len": 8, "micro_batch": 1} | others, "cpu"
        )
    assert step.call_count == 2


def test_every_case_of_the_gpu_check_fits_on_an_h100():
    check = script("gpu_checks.planning")
    for model, micro_batch, seq_len, precision, others in check.ESTIMATES:
        case = {"micro_batch": micro_batch, "seq_len": seq_len, "precision": precision} | others
        assert hwcfg.estimate_memory(CONFIGS[model], **case).peak_bytes < 70 * 2**30
    for model, case in check.PLANS:
        card = {} if "gpu_memory_gib" in case else {"gpu": "H100"}
        keywords = card | check.plan_keywords(case)
        plan = hwcfg.plan(CONFIGS[model], **keywords)
        short = check.shortened(CONFIGS[model], keywords, plan)
        assert plan.fits and short.grad_accum <= 2, case
        assert short.memory.peak_bytes == plan.memory.peak_bytes, case


@pytest.mark.parametrize(
    ("gpu", "factor", "met"),
    [("H100", 0.6, False), ("H100", 1.1, True), ("H100", 2.5, False), ("2xL4", 10, True)],
)
def test_the_gpu_check_holds_a_step_to_its_range(gpu, factor, met):
    plan = hwcfg.plan(CONFIGS["llama-1b"], gpu=gpu)
    seconds = factor * plan.step_seconds_range[0]
    assert script("gpu_checks.planning").time_row(plan, seconds).met is met
