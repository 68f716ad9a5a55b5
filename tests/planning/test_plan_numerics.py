"""Tests that plans use only precisions, kernels and formats that the model and GPU support."""

import json

import pytest

import hwcfg
from hwcfg._cli import main
from hwcfg._model import tracing
from hwcfg._model.float16 import overflowing_family
from support import sim
from support.models import CONFIGS, GIB, PUBLISHED, tiny
from support.plans import lines
from support.process import evaluate

GEMMA_3_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
GPT_OSS_20B = PUBLISHED["gpt-oss-20b"] | {"quantization_config": MXFP4}


def test_gemma_3_is_trained_in_float32_on_a_card_without_bfloat16():
    job = {"lora_rank": 16, "quantization": "nf4", "seq_len": 512}
    plan = hwcfg.plan(GEMMA_3_4B, gpu="T4", **job)
    assert "float16 overflows for this family" in lines(plan, "precision=32-true")[0]
    assert plan.fits and not plan.hf_args()["fp16"]
    assert plan.model_args()["quantization_config"]["bnb_4bit_compute_dtype"] == "float32"
    assert hwcfg.plan(GEMMA_3_4B, gpu="L4", **job).precision == "bf16-true"
    assert hwcfg.plan(CONFIGS["llama-3b"], gpu="T4", **job).precision == "16-mixed"
    pinned = hwcfg.plan(GEMMA_3_4B, gpu="T4", **job, precision="16-mixed")
    assert "NaN" in lines(pinned, "precision")[0]


@pytest.mark.parametrize(
    ("config", "overflows"),
    [
        ({"model_type": "t5", "feed_forward_proj": "gated-gelu"}, True),
        ({"model_type": "t5", "feed_forward_proj": "relu", "is_gated_act": False}, False),
        ({"model_type": "mt5"}, True),
        ({"model_type": "blip-2", "text_config": {"model_type": "t5", "is_gated_act": True}}, True),
        ({"model_type": "blip-2", "text_config": {"model_type": "opt"}}, False),
        ({"model_type": "gemma3n"}, True),
        ({"model_type": "gemma2"}, False),
    ],
    ids=str,
)
def test_which_model_families_overflow_in_float16(config, overflows):
    assert bool(overflowing_family(config)) == overflows


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_float16_is_planned_only_if_the_real_weights_give_a_finite_loss(
    name, one_thread_and_no_lasting_state
):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    question = "translate English to German: How old are you?"
    batch = tokenizer(question, text_target="Wie alt sind Sie?", return_tensors="pt")
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        expected = "16-mixed" if model(**batch).loss.isfinite() else "32-true"
    assert (expected == "32-true") == ("flan" in name)
    for given in (name, model):
        assert hwcfg.plan(given, gpu="T4", seq_len=16, global_batch=1).precision == expected
    assert model(**batch).loss.isfinite()  # the model is left as it was


@pytest.mark.parametrize(
    ("kernel", "card", "runs"),
    [
        ("flash_attention_3", "B200", False),
        ("flash_attention_3", "RTX 5090", False),
        ("flash_attention_3", "H100", True),
        ("flash_attention_3", "A100", True),
        ("flash_attention_2", "B200", True),
        ("flash_attention_2", "V100", False),
        ("flash_attention_2", "MI300X", True),
    ],
)
def test_a_pinned_kernel_must_run_on_the_card(kernel, card, runs):
    if runs:
        assert hwcfg.plan(0.1, gpu=card, attn_implementation=kernel).fits
    else:
        with pytest.raises(ValueError, match=f"{kernel}.*{card}.*compute capability"):
            hwcfg.plan(0.1, gpu=card, attn_implementation=kernel)


def test_a_pinned_kernel_must_run_on_a_detected_card_too(tmp_path):
    code = """
        result, pins = [], {"precision": "bf16-true", "attn_implementation": "flash_attention_2"}
        for device in ("cuda", "cpu"):
            try:
                hwcfg.plan(1, device=device, **pins)
            except ValueError as error:
                result.append(str(error))
    """
    card, cpu = evaluate(code, env=sim.environment([sim.T4]) | sim.torch_build(tmp_path))
    assert "this GPU has 7.5" in card and "needs an NVIDIA or AMD GPU" in cpu


def test_no_card_is_offered_that_cannot_run_the_pinned_kernel(capsys):
    pin = {"attn_implementation": "flash_attention_3"}
    assert lines(hwcfg.plan(8, gpu="H100"), "would fit")[-1].endswith("the B200")
    assert "B200" not in lines(hwcfg.plan(8, gpu="H100", **pin), "would fit")[-1]
    main(["plan", "1B", "--compare-gpus", "--attn-implementation=flash_attention_3", "--json"])
    counts = {row["gpu"]: row["gpu_count"] for row in json.loads(capsys.readouterr().out)["gpus"]}
    assert (counts["H100"], counts["B200"]) == (1, None)


def test_a_vision_tower_is_left_out_only_on_request(monkeypatch):
    monkeypatch.setattr(tracing, "available", lambda: False)
    config = GEMMA_3_4B | {"vision_config": {"model_type": "siglip_vision_model"}}
    with pytest.raises(ValueError, match=r"tower.*hwcfg\[trace\].*method='formula'"):
        hwcfg.plan(config, gpu="H100")
    assert "tower is left out" in hwcfg.plan(config, gpu="H100", method="formula").assumptions[0]


def test_gpt_oss_is_planned_with_dequantized_weights():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    job = {"lora_rank": 8, "global_batch": 1}
    plan = hwcfg.plan(GPT_OSS_20B, gpu="A100-80GB", **job, checkpointing=True)
    assert plan.fits and (plan.precision, plan.quantization) == ("bf16-true", None)
    assert round(plan.memory.parameters / 1e9, 1) == 20.9
    assert plan.memory.breakdown["weights"] > 2 * plan.memory.parameters > 24 * GIB
    assert not hwcfg.plan(GPT_OSS_20B, gpu="rtx 3090", **job).fits
    with pytest.raises(ValueError, match=r"quantization='nf4' contradicts .* MXFP4"):
        hwcfg.plan(GPT_OSS_20B, gpu="rtx 3090", **job, quantization="nf4")


def test_an_mxfp4_checkpoint_loads_as_trainable_weights(tmp_path, one_thread_and_no_lasting_state):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from safetensors.torch import save_file

    sizes = tiny("gpt_oss", intermediate_size=64, num_local_experts=4, head_dim=8)
    config = transformers.AutoConfig.for_model(**sizes)
    weights = transformers.GptOssForCausalLM(config).bfloat16().state_dict()
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = experts, outputs, inputs // 32
        # Each 4-bit half of 0x22 encodes 1.0, and a scale of 126 multiplies it by 0.5.
        weights[f"{name}_blocks"] = torch.full((*blocks, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(blocks, 126, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    config.quantization_config = MXFP4
    config.save_pretrained(tmp_path)

    plan = hwcfg.plan(tmp_path, device="cpu", precision="bf16-true", seq_len=8, global_batch=1)
    arguments = plan.model_args()
    assert arguments["quantization_config"].dequantize
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **arguments)
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    assert stack.requires_grad and stack.dtype == torch.bfloat16 and (stack == 0.5).all()
    assert sum(p.nbytes for p in model.parameters()) == plan.memory.breakdown["weights"]
    transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **plan.hf_args()))
