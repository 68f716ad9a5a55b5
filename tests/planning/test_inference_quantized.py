"""The sizes of checkpoints that are quantized already.

quantized_checkpoints.json has the config and the bytes of the tensors that compressed-tensors 0.21,
bitsandbytes 0.51 and transformers 5.27 made of the model below.
"""

import json
import re

import pytest

import hwcfg
from hwcfg._cost.inference.weights import ModelWeights
from hwcfg._model.language_model import describe_language_model
from support import REPOSITORY
from support.models import CONFIGS, tiny
from support.plans import lines

RECORDED = json.loads((REPOSITORY / "tests/planning/quantized_checkpoints.json").read_bytes())
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
MODEL = tiny("llama", **SIZES, num_key_value_heads=2)
FP8 = {"quant_method": "fp8"}


def stored_bytes(settings, model=MODEL):
    weights = ModelWeights(
        describe_language_model(model | {"quantization_config": settings}, "auto"), 2
    )
    return sum(weights.layer_bytes) + weights.outer_bytes


def plan(settings, model=CONFIGS["llama-8b"], **keywords):
    config = model | {"quantization_config": settings}
    return hwcfg.plan_inference(config, **{"context": 64, "gpu": "H100"} | keywords)


@pytest.mark.parametrize("name", RECORDED)
def test_a_checkpoint_is_sized_as_its_library_stores_it(name):
    """bitsandbytes also stores about 1 KiB of tables with each matrix, which shows at this size."""
    expected = pytest.approx(RECORDED[name]["stored"], rel=0.01 if "nf4" in name else 0.0005)
    assert stored_bytes(RECORDED[name]["quantization_config"]) == expected


@pytest.mark.parametrize(("method", "index_bytes"), [("gptq", 4), ("AWQ", 0)])
def test_gptq_and_awq_have_a_scale_and_a_zero_point_for_each_group(method, index_bytes):
    """These are the tensors qweight, scales, qzeros and, in GPTQ, g_idx."""
    shapes = [(256, 256)] * 2 + [(128, 256)] * 2 + [(512, 256)] * 2 + [(256, 512)]
    packed = sum(
        o * i // 2 + o * i // 64 * 2 + o * i // 64 // 2 + i * index_bytes for o, i in shapes
    )
    saved = 2 * (2 * sum(o * i for o, i in shapes) - packed)
    settings = {"quant_method": method, "bits": 4.0, "group_size": 64}
    assert stored_bytes(settings) == stored_bytes(None) - saved


@pytest.mark.parametrize(
    "patterns",
    [
        ["model.layers.1.mlp"],
        [".layers.1.mlp."],
        ["*.1.mlp.*"],
        ["model.language_model.layers.1.mlp"],
        [f"language_model.model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")],
        [r"re:.*layers\.1\.mlp"],
        [r"model\.layers\.[1-9]\.mlp"],
        ["*.layers.1.mlp", "model.layers.*.self_attn.q"],
        ["layers.1.mlp", "gate", "model.layers.10", "lm_head"],
    ],
)
def test_modules_that_are_left_out_are_found_however_they_are_written(patterns):
    one_mlp = 3 * 256 * 512 - 4 * (2 * 512 + 256)  # less the scales that it no longer has
    assert stored_bytes(FP8 | {"modules_to_not_convert": patterns}) == stored_bytes(FP8) + one_mlp


def test_experts_are_quantized_unless_they_are_listed_or_the_format_is_bitsandbytes():
    model = tiny("mixtral", **SIZES, num_key_value_heads=2)
    experts = 8 * 3 * 256 * 512  # of one layer
    listed = FP8 | {"ignored_layers": ["model.layers.0.block_sparse_moe.experts.3.w1"]}
    assert stored_bytes(listed, model) - stored_bytes(FP8, model) == pytest.approx(
        experts, rel=0.02
    )
    assert stored_bytes({"load_in_4bit": True}, model) > 2 * 2 * experts
    saved = stored_bytes(None, model) - stored_bytes({"quant_method": "mxfp4"}, model)
    assert saved == 2 * experts * (2 - 4.25 / 8)


def test_gptq_follows_its_rules_for_single_modules():
    gptq = {"quant_method": "gptq", "bits": 4}
    wider, skipped = ({"dynamic": {key: {"bits": 8}}} for key in ("+:.*mlp.*", "-:.*mlp.*"))
    attention = {"modules_in_block_to_quantize": [[f"self_attn.{n}_proj" for n in "qkvo"]]}
    assert stored_bytes(gptq | {"lm_head": True}) < stored_bytes(gptq) < stored_bytes(gptq | wider)
    assert (
        stored_bytes(gptq | wider) < stored_bytes(gptq | skipped) == stored_bytes(gptq | attention)
    )


@pytest.mark.parametrize(
    ("name", "keywords", "cause"),
    [
        ("finegrained_fp8", {}, None),
        ("finegrained_fp8", {"gpu": "A100-80GB"}, "8.9 or later"),
        ("finegrained_fp8", {"gpu": "A100-80GB", "engine": "vllm"}, None),
        ("finegrained_fp8", {"gpu": None, "device": "cpu", "dtype": "bfloat16"}, "8.9 or later"),
        ("w8a8", {}, "in its first forward pass"),
        ("w8a8", {"engine": "vllm"}, None),
    ],
)
def test_weights_that_transformers_expands_take_their_full_size(name, keywords, cause):
    result = plan(RECORDED[name]["quantization_config"], **keywords)
    assert (result.weights_bytes > 16e9) == bool(cause) and result.weights_bytes > 9e9
    assert [cause in warning for warning in lines(result, "quantization")] == [True] * bool(cause)


def test_transformers_has_room_to_expand_the_largest_quantized_matrix():
    assert plan({"quant_method": "awq"}).breakdown["buffers"] == 4 * 14336 * 4096


def test_a_config_can_ask_transformers_to_expand_its_weights():
    assert plan(FP8 | {"dequantize": True}).weights_bytes > 16e9


def test_what_transformers_cannot_run_is_refused():
    with pytest.raises(ValueError, match="experts in awq cannot be planned for transformers"):
        plan({"quant_method": "awq"}, CONFIGS["qwen3-moe-30b"])
    with pytest.raises(ValueError, match=r"only on GPUs of compute capability 9\.0"):
        plan({"quant_method": "fbgemm_fp8"}, gpu="A100-80GB")


def test_a_checkpoint_can_ask_vllm_for_an_fp8_cache():
    settings = RECORDED["w8a8"]["quantization_config"] | {"kv_cache_scheme": {"num_bits": 8}}
    assert plan(settings, engine="vllm").kv_dtype_name == "fp8"
    assert plan(settings).kv_dtype_name == "bfloat16"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "aqlm"}, "quant_method 'aqlm' is not one of awq,"),
        ({"bits": 4}, "it has no 'quant_method'"),
        ({"quant_method": "gptq"}, "'bits' must be a whole number from 1 to 8, not None"),
        ({"quant_method": "awq", "group_size": "128"}, "'group_size' must be a whole number"),
        (FP8 | {"weight_block_size": [128, 0]}, "'weight_block_size' must be a whole number"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "is not a list of names"),
        (FP8 | {"modules_to_not_convert": ["re:("]}, "is malformed"),
        (FP8 | {"modules_to_not_convert": ["re:(.*)*x"]}, "is too complex"),
        (FP8 | {"modules_to_not_convert": ["re:" + ".?" * 29 + "x" * 28]}, "is too complex"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {1: {}}}, "'dynamic' is not an object"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "x"}}, "are sparse"),
        ("fp8", "must be an object"),
    ],
)
def test_a_format_that_cannot_be_sized_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan(settings)
