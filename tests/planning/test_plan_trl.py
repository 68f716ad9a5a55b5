"""Tests plans for TRL's trainers: their keywords, rules, arguments, remedies and errors."""

import json
import math
import os
import pickle
import random
import sys
from unittest import mock

import pytest

import hwcfg
from hwcfg._cli.command import main
from hwcfg._plan.choices import settings
from hwcfg._plan.choices.decision import decide
from hwcfg._plan.hardware.keywords import read_hardware
from hwcfg._plan.hardware.machine import describe_machine
from hwcfg._plan.request import read_request
from support.models import CONFIGS, GIB
from support.plans import lines, remedy_changes

LLAMA = CONFIGS["llama-8b"]
SMALL = CONFIGS["llama-1.1b"]
PARAMETERS = 8_030_261_248
STEP = {"seq_len": 1024, "micro_batch": 2, "grad_accum": 4, "precision": "bf16-true"}


def estimate(model=LLAMA, **keywords):
    return hwcfg.estimate_memory(model, **STEP | keywords)


@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        ("trainer", "TrainingArguments"),
        ("sft", "SFTConfig"),
        ("dpo", "DPOConfig"),
        ("grpo", "GRPOConfig"),
    ],
)
def test_the_page_names_the_config_class(trainer, name):
    plan = hwcfg.plan(SMALL, gpu="H100", trainer=trainer)
    assert plan.fits and f"give hf_args() to {name}" in " ".join(str(plan).split())
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert json.loads(json.dumps(plan.to_dict()))["trainer"] == trainer


@pytest.mark.parametrize("loss", [None, "chunked"])
def test_sft_gets_its_length_and_trls_own_loss(loss):
    plan = hwcfg.plan(LLAMA, gpu="H100", trainer="sft", seq_len=4096, lora_rank=8, loss=loss)
    arguments = plan.hf_args()
    assert (plan.loss, arguments["max_length"]) == ("chunked", 4096)
    assert "use_liger_kernel" not in arguments
    # TRL would load a name in float32, and would turn on bf16 autocast by itself.
    assert arguments["model_init_kwargs"]["dtype"] == "bfloat16" and arguments["bf16"] is False


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ({"trainer": "sft", "seq_len": 1024}, "auto"),
        ({"trainer": "dpo", "seq_len": 1000}, None),
        ({"trainer": "grpo", "seq_len": 1024, "completion_len": 256}, "auto"),
        ({"trainer": "grpo", "seq_len": 1024, "completion_len": 200}, None),
    ],
)
def test_padding_to_128_tokens_is_turned_off_where_it_would_exceed_the_plan(lengths, expected):
    assert hwcfg.plan(SMALL, gpu="H100", **lengths).hf_args()["pad_to_multiple_of"] == expected


def test_a_tile_of_logits_stops_growing_with_the_batch():
    def logits(micro_batch):
        job = {"trainer": "sft", "micro_batch": micro_batch, "seq_len": 2048, "lora_rank": 8}
        return estimate(CONFIGS["mini-llama"], **job).breakdown["logits"]

    assert (logits(1), logits(2), logits(3)) == (128 << 20, 256 << 20, 256 << 20)


def test_the_loss_needs_far_more_memory_on_a_gpu_without_triton(monkeypatch):
    job = {"model": SMALL, "gpu": "H100", "trainer": "sft", "lora_rank": 8, "checkpointing": True}
    machine = describe_machine(read_hardware(job))._replace(described=False)
    peaks = []
    for packages in (["torch", "triton"], ["torch"]):
        monkeypatch.setattr(settings, "find_module", packages.__contains__)
        peaks.append(decide(read_request(job | STEP), machine).option.peak_bytes)
    assert peaks[1] > peaks[0] + GIB


def test_dpo_keeps_a_second_model_unless_it_has_adapters_or_precomputes():
    def weights(**keywords):
        return estimate(trainer="dpo", **keywords).breakdown["weights"]

    assert weights() == 2 * 2 * PARAMETERS
    assert weights(precompute_ref_log_probs=True) == 2 * PARAMETERS
    assert weights(lora_rank=8) == estimate(trainer="sft", lora_rank=8).breakdown["weights"]


def test_a_pair_takes_the_activations_of_two_sequences():
    pairs = estimate(trainer="dpo", precompute_ref_log_probs=True, micro_batch=2)
    assert pairs.peak_bytes == estimate(trainer="sft", micro_batch=4).peak_bytes
    plan = hwcfg.plan(SMALL, gpu="H100", trainer="dpo", seq_len=1024, global_batch_tokens=1 << 16)
    assert plan.global_batch == 32 and "32 pairs (65,536 tokens)" in str(plan)
    with pytest.raises(ValueError, match=r"seq_len 1024 x 2 sequences in a pair.*is 2048"):
        hwcfg.plan(SMALL, gpu="H100", trainer="dpo", seq_len=1024, global_batch_tokens=1024)


def test_trl_keeps_a_frozen_copy_of_an_adapter_that_was_trained_before(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(LLAMA))
    adapter = {"base_model_name_or_path": str(tmp_path / "base"), "r": 8, "target_modules": None}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    new, continued = estimate(trainer="dpo", lora_rank=8), estimate(tmp_path, trainer="dpo")
    assert continued.peak_bytes - new.peak_bytes == 4 * new.trainable_parameters


def test_precomputing_is_dpos_first_remedy():
    job = {"model": CONFIGS["llama-3b"], "gpu_memory_gib": 68, "trainer": "dpo"}
    assert remedy_changes(lambda: hwcfg.plan(**job))[0] == {"precompute_ref_log_probs": True}
    plan = hwcfg.plan(**job, precompute_ref_log_probs=True)
    assert plan.fits and plan.hf_args()["precompute_ref_log_probs"] is True


def test_grpo_needs_a_reference_only_with_a_kl_term():
    assert estimate(trainer="grpo").breakdown["weights"] == 2 * PARAMETERS
    assert estimate(trainer="grpo", beta=0.04).breakdown["weights"] == 2 * 2 * PARAMETERS


def test_grpo_gets_trls_defaults_unless_the_sequence_is_short():
    names = "beta", "num_generations", "generation_batch_size", "max_completion_length"
    for seq_len, completion_len in ((2048, 512), (256, 128)):
        arguments = hwcfg.plan(SMALL, gpu="H100", trainer="grpo", seq_len=seq_len).hf_args()
        assert [arguments[name] for name in names] == [0, 8, 64, completion_len]


def test_a_sliding_windows_cache_stops_growing():
    job = {"trainer": "grpo", "lora_rank": 8, "checkpointing": True, "grad_accum": 256}
    short, long = (
        estimate(CONFIGS["mistral-7b"], **job, seq_len=n, completion_len=n - 8)
        for n in (4096, 8192)
    )
    assert long.peak_moment == "generation" and long.peak_bytes < 1.01 * short.peak_bytes


def test_grpos_cache_grows_with_the_accumulation_steps():
    job = {"trainer": "grpo", "lora_rank": 8, "checkpointing": True, "completion_len": 1000}
    few, many = estimate(**job, grad_accum=64), estimate(**job, grad_accum=128)
    assert few.peak_moment == many.peak_moment == "generation"
    # Each of 32 layers caches a key and a value, of 8 heads of 128 elements in bfloat16.
    cache_bytes = 2 * 64 * 1024 * 32 * 2 * 8 * 128 * 2
    assert cache_bytes < many.peak_bytes - few.peak_bytes < 1.03 * cache_bytes
    assert "generation is transformers' own; a colocated vLLM is not counted" in few.assumptions


def test_generating_during_a_step_has_the_gradients_in_memory():
    job = {"trainer": "grpo", "checkpointing": True, "generation_batch_size": 256}
    between, during = estimate(**job, grad_accum=128), estimate(**job, grad_accum=256)
    assert (between.breakdown["gradients"], during.breakdown["gradients"]) == (0, 2 * PARAMETERS)


def test_an_estimate_says_what_it_assumes_if_grpos_accumulation_is_not_given():
    assumed = estimate(trainer="grpo", grad_accum=None)
    assert assumed.peak_bytes == estimate(trainer="grpo", grad_accum=4).peak_bytes
    assert "generates 8 completions at once" in assumed.assumptions[-1]


def test_a_smaller_generation_is_grpos_first_remedy():
    job = {"model": LLAMA, "gpu": "H100", "trainer": "grpo", "lora_rank": 8, "global_batch": 512}
    (size,) = remedy_changes(lambda: hwcfg.plan(**job))[0].values()
    plan = hwcfg.plan(**job, generation_batch_size=size)
    assert plan.fits and plan.hf_args()["generation_batch_size"] == size
    assert not hwcfg.plan(**job, generation_batch_size=2 * size).fits


def random_job(rng):
    trainer = rng.choice(["sft", "dpo", "grpo", "grpo"])
    job = {"trainer": trainer, "gpu": rng.choice(["T4", "L4", "A100-40GB", "H100"])}
    job |= {"gpu_count": rng.choice([1, 1, 2, 3, 8]), "seq_len": rng.choice([500, 2048, 8192])}
    job |= {"model": CONFIGS[rng.choice(["llama-1b", "llama-8b", "gpt2-124m", "qwen3-moe-bytes"])]}
    optional = {"lora_rank": 16, "micro_batch": 2, "ram_gib": 64}
    if trainer == "grpo":
        optional |= {
            "num_generations": 6,
            "beta": 0.1,
            "generation_batch_size": 48,
            "eval_batch": 24,
        }
    return job | {name: value for name, value in optional.items() if rng.random() < 0.3}


@pytest.mark.parametrize("seed", range(40))
def test_every_remedy_fits_and_every_plan_keeps_trls_rules(seed):
    job = random_job(random.Random(seed))
    plans = [hwcfg.plan(**job)]
    for changes in remedy_changes(lambda: hwcfg.plan(**job)):
        hardware = {"gpu": None} if "gpu_memory_gib" in changes else {}
        if hardware and job["gpu"] == "T4":  # A card that is given by its size has bfloat16.
            continue
        plans.append(hwcfg.plan(**job | changes | hardware))
        assert plans[-1].fits, changes
    for plan in plans:
        assert not plan.fits or plan.memory.peak_bytes <= plan.budget_bytes
        if group := plan.num_generations:
            unit = math.lcm(group, plan.micro_batch * plan.world_size)
            assert plan.generation_batch_size % unit == 0
            assert plan.eval_batch * plan.world_size % group == 0
            assert 0 < plan.completion_len < plan.seq_len


def test_with_no_room_for_logits_trl_evaluates_only_its_own_metrics():
    plan = hwcfg.plan(LLAMA, gpu="H100", trainer="sft", lora_rank=8, seq_len=65536, gpu_count=8)
    assert plan.fits and plan.hf_args()["prediction_loss_only"] is True
    assert "compute_metrics" in lines(plan, "evaluation")[0]


def test_under_ddp_trl_loads_a_model_into_ram_on_every_rank():
    job = {"model": SMALL | {"dtype": "bfloat16"}, "gpu": "H100", "gpu_count": 8}
    trainer, dpo = hwcfg.plan(**job), hwcfg.plan(**job, trainer="dpo")
    assert dpo.zero == 0 and dpo.host_bytes == 8 * (4 * dpo.memory.parameters + GIB)
    assert trainer.host_bytes < dpo.host_bytes / 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trainer": "ppo"}, r"trainer must be one of .*grpo"),
        ({"trainer": "sft", "loss": "plain"}, r"loss='plain' contradicts trainer='sft'"),
        ({"trainer": "dpo", "loss": "fused"}, r"loss='fused' contradicts trainer='dpo'"),
        ({"trainer": "sft", "keep_logits": True}, r"keep_logits contradicts trainer='sft'"),
        (
            {"trainer": "grpo", "attention_mask": False},
            r"attention_mask=False contradicts trainer=",
        ),
        ({"trainer": "sft", "num_generations": 4}, r"num_generations contradicts trainer='sft'"),
        ({"completion_len": 64}, r"completion_len contradicts trainer='trainer'.*of 'grpo'"),
        ({"trainer": "sft", "beta": 0.0}, r"beta contradicts trainer='sft'.*'dpo' and 'grpo'"),
        ({"trainer": "grpo", "precompute_ref_log_probs": True}, r"precompute.* trainer='grpo'"),
        ({"trainer": "sft", "lora_rank": 8, "lora_targets": ["lm_head"]}, r"lora_targets .*'sft'"),
        ({"trainer": "grpo", "completion_len": 1024}, r"completion_len=1024 .* seq_len=1024"),
        ({"trainer": "grpo", "num_generations": 1}, r"num_generations must be at least 2"),
        ({"trainer": "grpo", "beta": -1}, r"beta must"),
        ({"trainer": "grpo", "num_generations": 3}, r"'grpo' needs .* num_generations 3.* be 12"),
        ({"trainer": "grpo", "generation_batch_size": 12}, r"generation_batch_size .* be 16"),
        ({"trainer": "grpo", "eval_batch": 4}, r"eval_batch=4 contradicts trainer='grpo'"),
    ],
    ids=str,
)
def test_a_setting_that_the_trainer_cannot_take_is_named_with_it(keywords, message):
    with pytest.raises(ValueError, match=message):
        hwcfg.plan(SMALL, gpu="H100", **STEP | keywords)
    with pytest.raises(ValueError, match=message):
        estimate(SMALL, **keywords)


def test_trl_needs_a_causal_language_model():
    classifier = SMALL | {"architectures": ["LlamaForSequenceClassification"]}
    with pytest.raises(ValueError, match=r"trainer='dpo' .* needs a causal language model"):
        hwcfg.plan(classifier, gpu="H100", trainer="dpo")


def test_an_older_trl_is_refused(installed):
    plan = hwcfg.plan(SMALL, gpu="H100", trainer="sft")
    installed("0.29.1", "trl")
    for call in (
        plan.hf_args,
        lambda: estimate(trainer="sft"),
        lambda: hwcfg.plan(1, trainer="sft"),
    ):
        with pytest.raises(ValueError, match=r"'sft' needs trl 1\.21 or later; trl 0\.29\.1 is"):
            call()
    assert hwcfg.plan(SMALL, gpu="H100").hf_args()


def test_trls_version_is_read_from_its_metadata(tmp_path, monkeypatch):
    for name, text in {
        "trl/__init__.py": '__version__ = version("trl")\n',
        "trl-1.20.0.dist-info/METADATA": "Metadata-Version: 2.4\nName: trl\nVersion: 1.20.0\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.delitem(sys.modules, "trl", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"trl 1\.20\.0 is installed"):
        estimate(trainer="dpo")


def test_grpo_needs_a_newer_transformers_than_the_others(installed):
    installed("5.26.0")
    assert estimate(trainer="dpo").peak_bytes
    with pytest.raises(ValueError, match=r"'grpo' needs transformers 5\.27 or later"):
        estimate(trainer="grpo")


def test_the_command_takes_the_trainers_keywords_as_flags(capsys):
    flags = "--trainer grpo --beta 0.04 --completion-len 1K --num-generations 4"
    flags += " --generation-batch-size 16 --lora-rank 8 --lora-modules-to-save embed_tokens,lm_head"
    assert main(["plan", "1B", "--gpu", "H100", "--json", *flags.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    names = "beta", "completion_len", "num_generations", "generation_batch_size"
    assert [plan[name] for name in names] == [0.04, 1024, 4, 16]
    assert plan["lora_modules_to_save"] == ["embed_tokens", "lm_head"]
    assert main(["plan", "1B", "--trainer", "sft", "--precompute-ref-log-probs"]) == 2
    assert "--precompute-ref-log-probs contradicts --trainer='sft'" in capsys.readouterr().err


def test_trl_loads_through_ram_on_one_gpu_only_under_a_launcher():
    job = {"model": SMALL | {"dtype": "bfloat16"}, "gpu": "T4", "lora_rank": 8, "trainer": "sft"}
    plan = hwcfg.plan(**job)
    assert plan.host_bytes == 4 * plan.memory.parameters + GIB
    request = read_request(job)
    machine = describe_machine(read_hardware(job))._replace(described=False)
    assert decide(request, machine).option.host_ram.node_bytes < plan.host_bytes / 3
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        assert decide(request, machine).option.host_ram.node_bytes == plan.host_bytes


def test_every_rank_hashes_the_model_before_it_precomputes():
    job = {"gpu": "H100", "gpu_count": 8, "trainer": "dpo", "lora_rank": 16}
    plan = hwcfg.plan(LLAMA, **job, precompute_ref_log_probs=True)
    # A rank holds the embedding in float32, and those bytes once more.
    assert plan.host_bytes == 8 * (2 * 4 * 128_256 * 4096 + GIB)
    with pytest.raises(ValueError, match="zero=3 contradicts precompute_ref_log_probs=True"):
        hwcfg.plan(LLAMA, **job, precompute_ref_log_probs=True, zero=3)


def test_trl_decides_whether_ddp_looks_for_unused_parameters():
    job = {"model": SMALL, "gpu": "H100", "gpu_count": 2}
    assert hwcfg.plan(**job).hf_args()["ddp_find_unused_parameters"] is False
    assert "ddp_find_unused_parameters" not in hwcfg.plan(**job, trainer="sft").hf_args()


def test_more_gpus_come_with_a_generation_that_trl_takes(capsys):
    job = {"model": "4B", "trainer": "grpo", "gpu": "A100-40GB", "micro_batch": 1, "grad_accum": 4}
    offered = remedy_changes(lambda: hwcfg.plan(**job, world_size=2))
    more_gpus = next(changes for changes in offered if "world_size" in changes)
    assert more_gpus["world_size"] == 3 and hwcfg.plan(**job | more_gpus).fits

    flags = "4B --trainer grpo --micro-batch 1 --grad-accum 4 --compare-gpus --json"
    assert main(["plan", *flags.split()]) == 0
    for row in json.loads(capsys.readouterr().out)["gpus"]:
        if row["gpu_count"]:
            names = ("gpu", "gpu_count", "generation_batch_size")
            assert hwcfg.plan(**job | {name: row[name] for name in names}).fits


def test_the_error_for_grpos_global_batch_names_one_that_keeps_every_rule():
    with pytest.raises(ValueError, match="the next that is would be 72"):
        hwcfg.plan(SMALL, gpu="H100", gpu_count=3, trainer="grpo", global_batch=64)


def test_no_remedy_adds_to_a_smaller_generation_that_is_enough_by_itself():
    job = {"model": LLAMA, "gpu": "H100", "gpu_count": 8, "trainer": "grpo", "global_batch": 512}
    offered = remedy_changes(lambda: hwcfg.plan(**job, seq_len=16384, completion_len=8192))
    assert [len(changes) for changes in offered if "generation_batch_size" in changes] == [1]


def test_a_plan_warns_that_dpo_turns_the_adapters_dropout_off():
    plan = hwcfg.plan(SMALL, gpu="H100", trainer="dpo", lora_rank=8, lora_dropout=0.1)
    assert lines(plan, "lora_dropout") == ["DPOTrainer turns dropout off"]
