"""A saved adapter gives a plan its rank, targets and dropout."""

import json

import pytest

import hwcfg
from hwcfg._cli import main
from support.models import tiny
from support.plans import lines

LLAMA = tiny("llama")
SAVED = {"peft_type": "LORA", "r": 16, "target_modules": ["v_proj", "q_proj"], "lora_dropout": 0.05}


@pytest.fixture
def adapter(tmp_path):
    def save(**changes):
        (tmp_path / "base.json").write_text(json.dumps(LLAMA))
        config = SAVED | {"base_model_name_or_path": str(tmp_path / "base.json")} | changes
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        return tmp_path

    return save


def lora_settings(plan):
    return plan.lora_rank, plan.lora_targets, plan.lora_dropout


def test_the_adapters_settings_are_the_plans_defaults(adapter, capsys):
    plan = hwcfg.plan(adapter(), gpu="H100")
    assert lora_settings(plan) == (16, ("q_proj", "v_proj"), 0.05) and plan.precision == "bf16-true"
    assert lines(plan, "lora_rank=16") == ["from the saved adapter"]
    assert plan.memory.trainable_parameters == 2 * 2 * 16 * (128 + 128)
    main(["plan", str(adapter()), "--gpu", "H100", "--json"])
    assert json.loads(capsys.readouterr().out).items() >= plan.to_dict().items()


def test_a_keyword_overrides_the_adapter_even_if_it_has_its_usual_default_value(adapter):
    plan = hwcfg.plan(adapter(), gpu="H100", lora_targets="all-linear", lora_dropout=0.0)
    assert lora_settings(plan) == (16, "all-linear", 0.0)
    assert lora_settings(hwcfg.plan(adapter(), gpu="H100", lora_rank=4)) == (
        4,
        ("q_proj", "v_proj"),
        0.05,
    )


@pytest.mark.parametrize("targets", [None, "all-linear", r".*\.(q|v)_proj"])
def test_targets_that_are_not_listed_count_as_every_linear_layer(adapter, targets):
    assert hwcfg.plan(adapter(target_modules=targets), gpu="H100").lora_targets == "all-linear"


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "PREFIX_TUNING"},
        {"r": "16"},
        {"r": 0},
        {"lora_dropout": 1},
        {"target_modules": [1]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["input_layernorm"]},
        {"rank_pattern": {"q_proj": 64}},
        {"rank_pattern": {"q_proj": 17}},
        {"target_parameters": ["mlp.experts.gate_up_proj"]},
    ],
    ids=str,
)
def test_an_option_that_a_plan_cannot_count_is_refused_by_name(adapter, changes):
    with pytest.raises(
        ValueError, match=f"adapter .* cannot be planned: .*'{next(iter(changes))}'"
    ):
        hwcfg.plan(adapter(**changes), gpu="H100")


@pytest.mark.parametrize(
    ("config", "head", "task"),
    [
        (tiny("gpt2", num_attention_heads=2), "CausalLM", "CAUSAL_LM"),
        (tiny("mixtral", num_local_experts=2), "CausalLM", "CAUSAL_LM"),
        (LLAMA, "SequenceClassification", "SEQ_CLS"),
    ],
    ids=["gpt2", "mixtral", "classifier"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_saved_by_peft_has_the_trainable_parameters_that_peft_counts(
    config, head, task, tmp_path
):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path / "base")
    base = getattr(transformers, f"AutoModelFor{head}").from_config(
        transformers.AutoConfig.from_pretrained(tmp_path / "base")
    )
    settings = peft.LoraConfig(r=4, target_modules="all-linear", task_type=task)
    model = peft.get_peft_model(base, settings)
    model.save_pretrained(tmp_path / "tuned")
    plan = hwcfg.plan(tmp_path / "tuned", gpu="H100", seq_len=64)
    assert plan.memory.trainable_parameters == model.get_nb_trainable_parameters()[0]
    assert plan.lora_args()["task_type"] == task
