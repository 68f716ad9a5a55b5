"""Traces of transformers' models, against real steps, traces of every layer and the formulas."""

import copy
import json
import os
import sys
from unittest import mock

import pytest

import hwcfg
from hwcfg._model.description import PassSettings
from hwcfg._model.formulas.families import FAMILIES
from hwcfg._model.sources import describe
from support.models import CONFIGS, PUBLISHED, TRACES, script, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

real_steps, trace_memory = script("real_steps"), script("trace_memory")
shrunken, Tracer = real_steps.shrunken, real_steps.Tracer


def estimate(config, **keywords):
    return hwcfg.estimate_memory(config, **{"seq_len": 128, "micro_batch": 2} | keywords)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("MixtralForCausalLM", "Checkpointed"),
        ("DebertaV2ForTokenClassification", "Checkpointed"),
        ("T5ForConditionalGeneration", "32-true"),
        ("ViTForImageClassification", "LoRA, bf16-true"),
        ("WhisperForConditionalGeneration", "32-true"),
        ("LlavaForConditionalGeneration", "bf16-mixed"),
    ],
)
def test_a_real_step_peaks_where_the_trace_does(name, setting):
    if "LoRA" in setting:
        pytest.importorskip("peft")
    assert abs(real_steps.error_of(name, real_steps.SETTINGS[setting])) <= 0.05


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("BloomForCausalLM", "bf16-mixed"),
        ("T5ForConditionalGeneration", "Checkpointed"),
        ("LlavaForConditionalGeneration", "LoRA, bf16-true"),
    ],
)
def test_trainers_evaluation_peaks_where_the_trace_does(name, setting):
    pytest.importorskip("peft")
    with mock.patch.dict(os.environ):  # where TrainingArguments leaves its precision
        assert abs(real_steps.evaluation_error_of(name, real_steps.SETTINGS[setting])) <= 0.01


def test_evaluation_makes_the_full_logits_even_with_ligers_loss():
    """Liger's forward skips the logits only in training, or where no metric is computed."""
    model = trace_memory.traced_model(tiny("llama", vocab_size=50_000))
    logits = 4 * 128 * 50_000 * 4
    for loss, copies in (("plain", 2), ("chunked", 2), ("fused", 1)):
        settings = PassSettings(seq_len=128, loss=loss)
        peak = model.inference_profile(settings, 4).peak_bytes(4)
        assert peak == pytest.approx(copies * logits, rel=0.01)


@pytest.mark.parametrize(
    ("model_type", "has_own_head"),
    [("t5", True), ("t5", False), ("mt5", True), ("umt5", True), ("longt5", True)],
)
def test_a_head_is_untied_where_from_pretrained_unties_it(model_type, has_own_head, tmp_path):
    fields = shrunken("T5ForConditionalGeneration") | {"model_type": model_type, "num_layers": 1}
    del fields["architectures"]
    fields["tie_word_embeddings"] = not has_own_head
    auto = transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(transformers.AutoConfig.for_model(**fields))
    if has_own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(fields))  # as it was published
    expected = auto.from_pretrained(tmp_path).num_parameters()
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert [describe(form).parameters for form in (tmp_path, config)] == [expected] * 2


def test_flan_t5_small_has_its_own_head():
    sizes = {"d_model": 512, "d_ff": 1024, "d_kv": 64, "num_heads": 6, "num_layers": 8}
    config = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    assert describe(config | sizes).parameters == 76_961_152


def built_on_meta(fields):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    with torch.device("meta"):
        return getattr(transformers, fields["architectures"][0])._from_config(config)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_train_with_lora_on_an_h100(name):
    settings = {"lora_rank": 8, "precision": "bf16-true", "checkpointing": True, "micro_batch": 1}
    attention = "eager" if "gpt-oss" in name else "sdpa"
    found = estimate(PUBLISHED[name], seq_len=1024, attn_implementation=attention, **settings)
    assert found.parameters == built_on_meta(PUBLISHED[name]).num_parameters()
    assert name != "Qwen3-VL-8B" or found.parameters == 8_767_123_696
    assert 2 * found.parameters < found.peak_bytes < 75 << 30


@pytest.mark.parametrize("family", FAMILIES)
def test_formula_and_trace_agree(family):
    """scripts/oldest_check.sh leaves out the families whose code differs in old releases."""
    case = next(c for c in TRACES if CONFIGS[c["model"]]["model_type"] == family)
    formula, trace = (
        estimate(CONFIGS[case["model"]], seq_len=1024, micro_batch=4, method=method)
        for method in ("formula", "trace")
    )
    assert (formula.method, trace.method) == ("formula", "trace")
    assert trace.parameters == formula.parameters
    assert trace.peak_bytes == pytest.approx(formula.peak_bytes, rel=0.02)
    assert trace.breakdown["activations"] == pytest.approx(
        formula.breakdown["activations"], rel=0.02
    )


@pytest.mark.parametrize("attention_mask", [False, True])
def test_formula_and_trace_agree_where_attentions_backward_is_the_peak(attention_mask):
    settings = {"precision": "bf16-true", "checkpointing": True, "attention_mask": attention_mask}
    formula, trace = (
        estimate(CONFIGS["qwen3-bytes"], seq_len=1024, micro_batch=16, method=method, **settings)
        for method in ("formula", "trace")
    )
    assert trace.peak_bytes == pytest.approx(formula.peak_bytes, rel=0.005)


@pytest.mark.parametrize(
    ("name", "changes", "checkpointing"),
    [
        ("DeepseekV3ForCausalLM", {"num_hidden_layers": 7}, True),
        ("MixtralForCausalLM", {"num_hidden_layers": 6, "output_router_logits": True}, True),
        ("T5ForConditionalGeneration", {"num_layers": 5}, False),
        ("AlbertForMaskedLM", {"num_hidden_layers": 8, "num_hidden_groups": 4}, False),
        ("Gemma3ForConditionalGeneration", {}, False),
    ],
)
def test_skipping_identical_layers_changes_nothing(name, changes, checkpointing):
    case = {"seq_len": 128, "micro_batch": 8, "checkpointing": checkpointing}
    skipping, every_layer = (
        trace_memory.estimate_of(
            trace_memory.traced_model(shrunken(name) | changes, every_layer=flag), case
        )
        for flag in (False, True)
    )
    assert skipping.peak_bytes == pytest.approx(every_layer.peak_bytes, rel=0.001)


@pytest.mark.parametrize(
    ("config", "case"),
    [
        (
            {"model_type": "xlm", "emb_dim": 64, "n_heads": 2, "n_layers": 8},
            {"precision": "bf16-true", "attn_implementation": "eager"},
        ),
        (
            {"model_type": "recurrent_gemma", "hidden_size": 64, "intermediate_size": 128}
            | {"num_attention_heads": 2, "num_hidden_layers": 6},
            {"checkpointing": True, "attn_implementation": "eager"},
        ),
    ],
    ids=["inputs made between the layers", "a state stored on the layer"],
)
def test_a_layer_that_only_looks_identical_is_not_skipped(config, case):
    case = case | {"seq_len": 8, "micro_batch": 256}
    skipping, every_layer = (
        trace_memory.estimate_of(
            trace_memory.traced_model(config | {"vocab_size": 64}, every_layer=flag), case
        )
        for flag in (False, True)
    )
    assert skipping.peak_bytes == pytest.approx(every_layer.peak_bytes, rel=0.001)


@pytest.mark.parametrize(
    "name", [f"{m}ForConditionalGeneration" for m in ("Llava", "Gemma3", "Qwen2VL")]
)
def test_a_vision_tower_is_counted(name):
    config = shrunken(name)
    tower = config["vision_config"]
    depth = "depth" if "depth" in tower else "num_hidden_layers"
    deeper = config | {"vision_config": tower | {depth: 2 * tower[depth]}}
    first, second = estimate(config), estimate(deeper)
    assert "one image of" in first.assumptions[0]
    assert second.breakdown["activations"] > first.breakdown["activations"]


def pixels(config, seq_len):
    return Tracer(config, None).sample(seq_len, padded=True).inputs["pixel_values"]


def test_an_image_of_any_size_is_as_large_as_the_text_allows():
    patches = len(pixels(shrunken("Qwen2VLForConditionalGeneration"), 1024))
    assert 0.95 * 1024 < patches / 4 < 1024  # four patches make a token


@pytest.mark.parametrize(("seq_len", "tiles"), [(128, 7), (1024, 13)])
def test_an_image_has_as_many_tiles_as_its_processor_cuts(seq_len, tiles):
    """InternVL's processor cuts up to twelve and adds a thumbnail. Here a tile takes 16 tokens."""
    text = shrunken("LlavaForConditionalGeneration")["text_config"]
    config = {"model_type": "internvl", "image_token_id": 500, "text_config": text}
    config["vision_config"] = real_steps._VISION
    assert pixels(config, seq_len).numel() == tiles * 3 * 64 * 64


@pytest.mark.parametrize(
    ("name", "side"), [("DetrForObjectDetection", 1333), ("SegformerForSemanticSegmentation", 512)]
)
def test_an_image_has_the_size_that_its_processor_gives_by_default(name, side):
    config = {"model_type": getattr(transformers, name).config_class.model_type}
    if name.startswith("Detr"):
        backbone = {"model_type": "resnet", "depths": [1, 1, 1, 1], "out_features": ["stage4"]}
        config |= {"backbone_config": backbone, "encoder_layers": 1, "decoder_layers": 1}
    from hwcfg._model.tracing import building, inputs

    sample, *_ = inputs.SampleMaker(
        building.from_config(config | {"architectures": [name]})
    ).media_candidates()
    assert sample.inputs["pixel_values"].shape[-2:] == (side, side)


def test_a_model_that_fails_on_its_image_is_not_traced_with_text_alone():
    config = shrunken("Gemma3ForConditionalGeneration") | {"mm_tokens_per_image": 256}  # 64 exist
    with pytest.raises(ValueError, match=r"where a sample has one image .* Give example"):
        estimate(config)


def test_a_text_too_short_for_its_image_is_refused():
    with pytest.raises(ValueError, match=r"seq_len=32 is too short.* 64 tokens"):
        estimate(shrunken("LlavaForConditionalGeneration"), seq_len=32)


def test_the_head_is_the_one_that_architectures_names():
    config = tiny("phi", vocab_size=50_000, num_attention_heads=4)  # and no padding token
    language, classifier = (
        estimate(config | {"architectures": [f"PhiFor{task}"]})
        for task in ("CausalLM", "SequenceClassification")
    )
    assert language.parameters - classifier.parameters == 129 * 50_000 - 128 * 2
    assert language.breakdown["logits"] >= 2 * 128 * 50_000 * 4
    assert classifier.breakdown["logits"] == 0


def test_grouped_keys_are_detected():
    for keys in (2, 32):
        config = tiny("phi", num_key_value_heads=keys)
        assert trace_memory.traced_model(config).grouped_keys == (keys < 32)


def test_the_assumptions_are_reported():
    assert estimate(shrunken("DeepseekV3ForCausalLM")).assumptions == (
        "use_cache is off, as Trainer sets it",
        "tokens are routed evenly among the experts",
    )
    dropping = shrunken("BartForConditionalGeneration") | {"encoder_layerdrop": 0.1}
    assert "no layer is dropped at random" in estimate(dropping).assumptions
    assert "one image of 64 by 64" in estimate(shrunken("ViTForImageClassification")).assumptions[0]
    assert "the config names none" in estimate(tiny("bert")).assumptions[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bret"}, "has no model_type 'bret'"),
        ({"architectures": ["GPT2LMHeadModel"]}, "none of transformers' classes for bert"),
        ({"num_hidden_layers": 10**9}, "'num_hidden_layers' must be from 0 to 4,096"),
        ({"num_labels": 10**9}, "'num_labels' must be from 0"),
        ({"hidden_size": "wide"}, "got str"),
        ({"num_attention_heads": 7}, "not a multiple"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        estimate(tiny("bert") | changes)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"hwcfg\[trace\]"):
        estimate(tiny("bert"))
    with pytest.raises(ImportError, match="'trace' extra"):
        estimate(tiny("llama"), method="trace")
