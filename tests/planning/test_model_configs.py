"""How a Hugging Face config is read, and how an invalid one is reported."""

import json
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwcfg
from support.models import CONFIGS, tiny

LLAMA = CONFIGS["llama-1b"]
TEXT = json.dumps(LLAMA, indent=2)
OPTIONAL_KEYS = ["head_dim", "hidden_act", "attention_bias", "mlp_bias", "attention_dropout"]


def estimate(model, seq_len=512, **settings):
    return hwcfg.estimate_memory(model, seq_len=seq_len, micro_batch=2, **settings)


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"\n\n{TEXT}\n\n".replace("\n", "\r\n").encode(),
        json.dumps(LLAMA | dict.fromkeys([*OPTIONAL_KEYS, "text_config", "num_experts"])).encode(),
        json.dumps(LLAMA | {"model_type": "LLaMA", "hidden_size": 2048.0}).encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "nulls", "spelling"],
)
def test_encodings_nulls_and_spellings_do_not_change_the_estimate(tmp_path, contents):
    path = tmp_path / "config.json"
    path.write_bytes(contents)
    assert estimate(path) == estimate(str(path)) == estimate(tmp_path) == estimate(LLAMA)


def test_an_object_with_to_dict_is_a_config():
    assert estimate(types.SimpleNamespace(to_dict=lambda: LLAMA)) == estimate(LLAMA)


def test_a_nested_text_config_is_the_model():
    nested = estimate({"model_type": "llava", "hidden_size": 8, "text_config": LLAMA})
    assert nested.breakdown == estimate(LLAMA).breakdown
    assert nested.model.endswith("the language model only")


def test_a_nested_config_inherits_weight_tying_unless_it_sets_its_own():
    inner = LLAMA | {"tie_word_embeddings": None}
    outer = {"model_type": "llava", "tie_word_embeddings": True, "text_config": inner}
    assert estimate(outer).parameters == estimate(LLAMA).parameters
    inner["tie_word_embeddings"] = False
    assert estimate(outer).parameters == estimate(LLAMA).parameters + 128256 * 2048


def test_a_nested_config_may_leave_out_sizes_that_are_the_default():
    config = {"model_type": "llava", "text_config": {"model_type": "llama"}}
    assert estimate(config).parameters == 6_738_415_616


def test_null_key_heads_mean_one_for_each_query_head_and_not_the_default():
    omitted, null, eight, all_heads = (
        estimate(tiny("mistral", **changes)).parameters
        for changes in ({}, *({"num_key_value_heads": n} for n in (None, 8, 32)))
    )
    assert omitted == eight < null == all_heads


def test_a_sliding_window_needs_a_mask_once_the_sequence_is_as_long():
    def peak(seq_len, **changes):
        return estimate(tiny("mistral", **changes), seq_len, attention_mask=False).peak_bytes

    assert peak(4095) == peak(4095, sliding_window=None)
    assert peak(4096) > peak(4096, sliding_window=None)


def test_layer_types_say_which_layers_have_a_window():
    def peak(**changes):
        config = tiny("qwen2", use_sliding_window=True, sliding_window=64, **changes)
        return estimate(config, attention_mask=False).peak_bytes

    listed = peak(layer_types=["full_attention", "sliding_attention"])
    assert peak() < listed == peak(max_window_layers=1) < peak(max_window_layers=0)


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(("double", "name"), [(False, "nf4"), (True, "nf4-double")])
def test_a_4_bit_checkpoint_is_estimated_in_its_own_format(double, name):
    config = LLAMA | {"quantization_config": BNB | {"bnb_4bit_use_double_quant": double}}
    asked = estimate(LLAMA, lora_rank=8, quantization=name)
    assert (
        estimate(config, lora_rank=8) == estimate(config, lora_rank=8, quantization=name) == asked
    )
    nested = estimate({"model_type": "llava", "text_config": config}, lora_rank=8)
    assert nested.breakdown == asked.breakdown


@pytest.mark.parametrize(
    ("given", "settings", "cause"),
    [
        (BNB, {}, "needs lora_rank"),
        (BNB, {"lora_rank": 8, "quantization": "nf4-double"}, "quantization=.*quantization_config"),
        ({"bits": 4}, {}, "quantization_config"),
        ({"quant_method": "gptq", "bits": 4}, {"lora_rank": 8}, "quantization_config.*'gptq'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {"lora_rank": 8}, "4-bit"),
        (BNB | {"llm_int8_skip_modules": ["mlp"]}, {"lora_rank": 8}, "llm_int8_skip_modules"),
        ("nf4", {}, "'quantization_config' must be an object"),
    ],
)
def test_an_unsupported_or_contradicted_quantization_config_is_refused(given, settings, cause):
    with pytest.raises(ValueError, match=cause):
        estimate(LLAMA | {"quantization_config": given}, **settings)


def without(key):
    return {name: value for name, value in LLAMA.items() if name != key}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "'model_type' is missing"),
        (without("hidden_size"), "'hidden_size' is missing"),
        (without("vocab_size"), "'vocab_size' is missing"),
        (LLAMA | {"num_hidden_layers": None}, "'num_hidden_layers' is missing"),
        ({"model_type": "gpt2"}, "'n_embd' is missing"),
        (LLAMA | {"model_type": "mamba"}, "'mamba' is not one of llama, mistral"),
        (LLAMA | {"model_type": ["llama"]}, "must be a name, not a list"),
        (LLAMA | {"model_type": "mixtral", "num_experts_per_tok": 9}, "exceeds the 8 experts"),
        (LLAMA | {"model_type": "mixtral", "output_router_logits": True}, "'output_router_logits'"),
        (LLAMA | {"model_type": "qwen3_moe", "mlp_only_layers": 3}, "must be a list of layers"),
        (LLAMA | {"architectures": "LlamaForCausalLM"}, "must be a list of class names"),
        (LLAMA | {"num_local_experts": 8}, "mixture of experts, and model_type 'llama' has none"),
        ({"model_type": "llama4", "text_config": {"model_type": "llama4_text"}}, "'llama4_text'"),
        (LLAMA | {"hidden_size": "2048"}, "'hidden_size' must be a whole number"),
        (LLAMA | {"hidden_size": float("inf")}, "'hidden_size' must be a whole number"),
        (LLAMA | {"num_attention_heads": 0}, "'num_attention_heads' must be a whole number"),
        (LLAMA | {"num_attention_heads": 24}, "24 attention heads do not divide"),
        (LLAMA | {"num_key_value_heads": 5}, "'num_key_value_heads' .5. does not divide"),
        (LLAMA | {"tie_word_embeddings": "false"}, "'tie_word_embeddings' must be true or false"),
        (LLAMA | {"attention_dropout": 10}, "'attention_dropout' must be a number from 0 to 1"),
        (LLAMA | {"hidden_act": "prelu"}, "'hidden_act' must be one of .* not 'prelu'"),
        (CONFIGS["gpt2-124m"] | {"add_cross_attention": True}, "'add_cross_attention'"),
    ],
)
def test_an_unusable_config_names_the_cause_and_offers_a_size(config, cause):
    with pytest.raises(ValueError, match=f"{cause}.*size in billions"):
        estimate(config, method="formula")


@pytest.mark.parametrize(
    "contents", ["", "{", "[]", "[" * 100_000, '{"model_type": "t5"}'], ids=len
)
def test_the_error_for_a_broken_file_names_the_file(tmp_path, contents):
    (tmp_path / "config.json").write_text(contents)
    with pytest.raises(ValueError, match=r"config\.json: "):
        estimate(tmp_path, method="formula")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
KEYS = sorted(
    {key for config in CONFIGS.values() for key in config} | {"layer_types", "text_config"}
)


@given(st.sampled_from(list(CONFIGS.values())), st.sampled_from(KEYS), JSON_VALUES)
def test_any_value_gives_an_estimate_or_a_clear_error(config, key, value):
    try:
        assert estimate(config | {key: value}, method="formula").peak_bytes > 0
    except ValueError as error:
        assert "size in billions" in str(error)
