"""Compares plans for TRL with its real trainers: recorded runs, and a few that are run again."""

import pytest

import hwcfg
from support.models import CONFIGS, script

CHECK = script("check_trl")
CASES = list(CHECK.read_cases())
TRACED = ("opt", "lfm2")


def error_of(config, case):
    return CHECK.plan_for(config, case).memory.peak_bytes / case["measured"] - 1


def test_the_recorded_runs_of_models_with_a_formula():
    errors = {
        str(case): error_of(config, case)
        for config, case in CASES
        if config["model_type"] not in TRACED
    }
    assert len(errors) > 100
    assert {case: e for case, e in errors.items() if not CHECK.LOWEST <= e <= CHECK.HIGHEST} == {}


@pytest.mark.parametrize(
    "wanted",
    [
        {"trainer": "sft", "lora_modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainer": "dpo", "zero": 3},
        {"trainer": "grpo", "world_size": 1},
    ],
    ids=lambda wanted: wanted["trainer"],
)
def test_a_recorded_run_of_a_traced_model(wanted):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    wanted = wanted | {"model": "mini-opt"}
    config, case = next(pair for pair in CASES if wanted.items() <= pair[1].items())
    assert abs(error_of(config, case)) <= 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {"trainer": "sft", "lora_rank": 4, "lora_modules_to_save": ["lm_head"]},
        {"trainer": "dpo", "world_size": 4, "zero": 3},
        {"trainer": "grpo", "beta": 0.04, "completion_len": 2, "grad_accum": 1},
    ],
    ids=lambda settings: settings["trainer"],
)
def test_the_installed_trl_runs_a_plan_within_its_peak(settings, one_thread_and_no_lasting_state):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    config = CONFIGS["mini-llama"] | {"num_hidden_layers": 2, "dtype": "bfloat16"}
    plan = CHECK.plan_for(config, {"seq_len": 16, "checkpointing": True} | settings)
    error = plan.memory.peak_bytes / CHECK.measure(config, plan) - 1
    assert CHECK.LOWEST <= error <= CHECK.HIGHEST


@pytest.mark.parametrize("name", ["mini-llama", "mini-qwen3", "mini-gpt2", "mini-neox"])
def test_peft_trains_as_many_parameters_as_a_plan_with_modules_to_save(name):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    import transformers

    embedding = {"mini-gpt2": "wte", "mini-neox": "embed_in"}.get(name, "embed_tokens")
    plan = hwcfg.plan(CONFIGS[name], lora_rank=4, lora_modules_to_save=[embedding, "lm_head"])
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**CONFIGS[name])
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))
    assert model.get_nb_trainable_parameters()[0] == plan.memory.trainable_parameters


def test_a_module_that_peft_has_wrapped_is_its_own_reference():
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    import transformers

    config = CONFIGS["mini-qwen3"] | {"num_hidden_layers": 2}
    job = {"trainer": "dpo", "gpu": "H100", "seq_len": 64, "micro_batch": 2, "eval_batch": 1}
    job |= {"precision": "32-true", "checkpointing": True}
    expected = hwcfg.plan(config, **job, lora_rank=4, lora_modules_to_save="lm_head")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
        model = peft.get_peft_model(model, peft.LoraConfig(**expected.lora_args()))
    peak = hwcfg.plan(model, **job).memory.peak_bytes
    assert peak == pytest.approx(expected.memory.peak_bytes, rel=0.02)
    for more, cause in (({}, "tied to the head"), ({"precompute_ref_log_probs": True}, "adapters")):
        with pytest.raises(ValueError, match=f"zero=3 contradicts .*{cause}"):
            hwcfg.plan(model, **job | more, gpu_count=2, zero=3)


def test_in_mixed_precision_the_reference_has_its_own_casts_of_the_weights():
    job = {"trainer": "dpo", "seq_len": 128, "micro_batch": 1, "precision": "bf16-mixed"}
    memory = hwcfg.estimate_memory(CONFIGS["llama-8b"], **job)
    # Both models hold a 16-bit cast of the 6.98 billion weights in their layers.
    assert memory.peak_moment == "reference" and memory.breakdown["buffers"] > 2 * 2 * 6.97e9


@pytest.mark.parametrize("trainer", ["trainer", "sft"])
def test_formula_and_trace_agree_on_16_bit_modules_beside_float32_adapters(trainer):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    job = {"seq_len": 16, "micro_batch": 1, "precision": "bf16-true", "optimizer": "adamw-8bit"}
    job |= {"trainer": trainer, "lora_rank": 4, "lora_modules_to_save": ["embed_tokens", "lm_head"]}
    formula, trace = (
        hwcfg.estimate_memory(CONFIGS["mini-wide-llama"], **job, method=method).peak_bytes
        for method in ("formula", "trace")
    )
    assert formula == pytest.approx(trace, rel=0.01)
