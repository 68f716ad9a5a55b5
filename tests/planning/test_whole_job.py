"""Tests the peaks outside a training step, and the modules that LoRA trains in full."""

import json

import pytest

import hwcfg
from hwcfg._cost.step import TrainingStep
from hwcfg._cost.workload import read_workload
from hwcfg._model.sources import describe
from support.models import CONFIGS

LLAMA = CONFIGS["llama-8b"]
PARAMETERS, HEAD = 8_030_261_248, 128_256 * 4096
LORA = {"seq_len": 512, "micro_batch": 1, "precision": "bf16-true", "lora_rank": 8}
BOTH = ["embed_tokens", "lm_head"]


def test_saving_is_the_peak_if_the_gpu_shares_the_ram_in_which_the_model_is_gathered():
    model = describe(LLAMA)
    settings = {"seq_len": 128, "zero": 3, "world_size": 16, "checkpointing": True}
    workload = read_workload(model, settings)
    assert TrainingStep(model, workload).at_peak(1)[0] != "saving"
    moment, terms = TrainingStep(model, workload._replace(in_ram=True)).at_peak(1)
    # AdamW's state is larger than the model.
    collected = {term.label: term.size for term in terms}["the tensors collected so far"]
    assert (moment, collected) == ("saving", 8 * PARAMETERS)


def test_loading_is_the_peak_if_dpo_hashes_a_large_tensor_in_ram():
    job = LORA | {"seq_len": 16, "trainer": "dpo", "precompute_ref_log_probs": True}
    memory = hwcfg.plan(LLAMA, **job, device="cpu", ram_gib=64).memory
    assert (memory.peak_moment, memory.peak_bytes) == ("loading", 2 * PARAMETERS + 8 * HEAD)


def test_gathering_a_sharded_model_to_save_it_counts_against_host_ram():
    job = {"gpu": "H100", "gpu_count": 8, "zero": 3, "trainer": "sft"}
    plan = hwcfg.plan(LLAMA, **job, ram_gib=64)
    assert plan.host_bytes > 8 * PARAMETERS and not plan.fits
    assert "too little RAM to save" in str(plan) and hwcfg.plan(LLAMA, **job, ram_gib=128).fits


def test_a_saved_module_is_copied_and_trained_in_the_weights_type():
    plain = hwcfg.estimate_memory(LLAMA, **LORA)
    saved = hwcfg.estimate_memory(LLAMA, **LORA, lora_modules_to_save=BOTH)
    assert saved.trainable_parameters - plain.trainable_parameters == 2 * HEAD
    added = {name: saved.breakdown[name] - plain.breakdown[name] for name in saved.breakdown}
    assert (added["weights"], added["gradients"], added["optimizer"]) == (
        4 * HEAD,
        4 * HEAD,
        8 * HEAD,
    )


def test_a_saved_adapters_modules_are_the_default(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(LLAMA))
    adapter = {"base_model_name_or_path": str(tmp_path / "base"), "modules_to_save": BOTH}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    assert hwcfg.plan(tmp_path, gpu="H100").lora_args()["modules_to_save"] == BOTH


def test_fsdp_cannot_shard_the_copies_of_a_tied_embedding():
    job = {
        "gpu": "H100",
        "gpu_count": 2,
        "lora_rank": 8,
        "lora_modules_to_save": "lm_head",
        "zero": 3,
    }
    assert hwcfg.plan(LLAMA, **job).fits
    with pytest.raises(ValueError, match=r"zero=3 contradicts lora_modules_to_save.* tied"):
        hwcfg.plan(LLAMA | {"tie_word_embeddings": True}, **job)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"lora_rank": None}, ValueError, r"lora_modules_to_save needs lora_rank"),
        ({"lora_modules_to_save": ["wte"]}, ValueError, r"'wte', .*: embed_tokens, lm_head"),
        ({"lora_modules_to_save": ["norm"]}, ValueError, r"'norm', which is none of"),
        ({"lora_modules_to_save": [1]}, TypeError, r"lora_modules_to_save must be module names"),
        ({"lora_targets": ["lm_head"]}, ValueError, r"both lora_targets and lora_modules_to_save"),
    ],
    ids=str,
)
def test_a_module_that_cannot_be_saved_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        hwcfg.estimate_memory(LLAMA, **LORA | {"lora_modules_to_save": BOTH} | keywords)
