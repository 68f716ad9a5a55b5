"""Tests the choices, reasons and errors of plan() for hardware that is given by keywords."""

import json
import pickle
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwcfg
from support.models import CONFIGS, GIB, tiny
from support.plans import lines, plan

CHOICES = [
    "device",
    "seq_len",
    "global_batch",
    "precision",
    "micro_batch",
    "grad_accum",
    "world_size",
    "checkpointing",
    "zero",
    "attn_implementation",
    "num_threads",
    "dataloader_workers",
]


def test_a_larger_model_gets_a_smaller_micro_batch():
    small, large = plan(CONFIGS["llama-135m"]), plan(13)
    assert (small.micro_batch, small.zero, small.checkpointing) == (16, 0, False)
    assert large.fits and large.micro_batch <= 2 and large.zero > 0


@pytest.mark.parametrize(
    ("model", "seq_len", "zero", "checkpointing"),
    [
        (1, 2048, 0, False),
        (7, 2048, 2, False),
        (CONFIGS["phi3-14b"], 3072, 3, False),
        (CONFIGS["llama-1.1b"], 32768, 0, True),
        (27, 2048, 3, True),
    ],
)
def test_sharding_and_checkpointing_are_used_only_as_needed(model, seq_len, zero, checkpointing):
    chosen = plan(model, seq_len=seq_len)
    assert (chosen.fits, chosen.zero, chosen.checkpointing) == (True, zero, checkpointing)
    order = [(recompute, stage) for recompute in (False, True) for stage in (0, 2, 3)]
    for recompute, stage in order[: order.index((checkpointing, zero))]:
        assert not plan(model, seq_len=seq_len, zero=stage, checkpointing=recompute).fits


@settings(max_examples=60)
@given(
    model=st.sampled_from(list(CONFIGS.values())) | st.floats(0.01, 200),
    gpus=st.integers(1, 16),
    gib=st.floats(0.5, 200),
    seq_len=st.integers(1, 16384),
    per_rank=st.integers(1, 400),
    lora_rank=st.none() | st.just(8),
    attention_mask=st.booleans(),
)
def test_every_plan_keeps_the_global_batch_and_uses_the_largest_micro_batch(
    model, gpus, gib, per_rank, **job
):
    result = plan(model, gpus, gib, sequences=per_rank * gpus, **job)
    assert result.micro_batch * result.grad_accum == per_rank
    assert result.world_size == gpus

    def estimate(micro_batch):
        chosen = ("precision", "checkpointing", "zero", "world_size")
        same = job | {name: getattr(result, name) for name in (*chosen, "attn_implementation")}
        split = {"micro_batch": micro_batch, "grad_accum": per_rank // micro_batch}
        return hwcfg.estimate_memory(model, fsdp_version=2, **split, **same)

    assert result.memory == estimate(result.micro_batch)
    too_long = any("will fail" in line for line in lines(result, "seq_len"))
    assert result.fits == (result.memory.peak_bytes <= result.budget_bytes and not too_long)
    assert result.zero != 1
    assert (result.optimizer, result.loss, result.quantization) == ("adamw", "plain", None)
    assert result.budget_bytes <= max(0.9 * gib - 1, 0) * GIB + 1
    larger = [size for size in range(result.micro_batch + 1, per_rank + 1) if per_rank % size == 0]
    assert not (larger and result.fits) or estimate(larger[0]).peak_bytes > result.budget_bytes
    assert bool(lines(result, "would fit")) != result.fits


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"global_batch_tokens": 2_000_000}, "nearest that can be kept is 1998848, and .* 2015232"),
        ({"global_batch_tokens": 2_015_000}, "nearest that can be kept is 2015232, and .* 1998848"),
        ({"global_batch_tokens": 100}, "nearest that can be kept is 16384$"),
        ({"micro_batch": 3}, "x micro_batch 3; the nearest that can be kept is 2113536"),
        ({"grad_accum": 3}, "x grad_accum 3; the nearest that can be kept is 2113536"),
        ({"micro_batch": 2, "grad_accum": 2}, "not equal to .* kept is 65536$"),
    ],
)
def test_an_indivisible_global_batch_names_the_nearest_valid_size(keywords, message):
    with pytest.raises(ValueError, match=message) as caught:
        plan(1, **keywords)
    nearest = int(re.search(r"kept is (\d+)", str(caught.value))[1])
    kept = plan(1, **keywords | {"global_batch_tokens": nearest})
    assert kept.micro_batch * kept.grad_accum * 8 * 2048 == nearest


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("precision", "16-mixed"),
        ("micro_batch", 2),
        ("grad_accum", 64),
        ("world_size", 32),
        ("checkpointing", True),
        ("zero", 3),
        ("attn_implementation", "eager"),
        ("num_threads", 7),
        ("dataloader_workers", 0),
        ("device", "cpu"),
    ],
)
def test_any_choice_can_be_pinned(name, value):
    assert getattr(plan(1), name) != value
    pinned = plan(1, **{name: value})
    assert getattr(pinned, name) == value
    assert pinned.micro_batch * pinned.grad_accum * pinned.world_size == 1024


def test_checkpointing_is_turned_on_to_fit_a_pinned_micro_batch():
    model = CONFIGS["llama-1.1b"]
    assert not plan(model).checkpointing
    large = plan(model, micro_batch=32)
    assert large.fits and large.checkpointing
    too_large = plan(model, micro_batch=32, checkpointing=False)
    assert not too_large.fits and too_large.micro_batch == 32
    assert lines(too_large, "would fit")[0] == "zero=0, checkpointing=False, micro_batch=1"


def test_each_choice_has_exactly_one_reason():
    result = plan(7)
    assert not any("\n" in line for line in result.reasons)
    for name in CHOICES:
        start = f"{name}={getattr(result, name)}: "
        assert sum(line.startswith(start) for line in result.reasons) == 1
    assert "10% for fragmentation and 1 GiB for the CUDA context" in result.reasons[-1]


@pytest.mark.parametrize(
    ("gib", "per_rank", "micro_batch", "reason"),
    [
        (30, 64, 1, "only 1 sequence fits at a time"),
        (80, 1, 1, "a rank's whole share of the global batch fits at once"),
        (80, 61, 1, "sequences fit at a time, but the micro batch must divide a rank's 61"),
    ],
)
def test_the_micro_batchs_reason_says_what_limits_it(gib, per_rank, micro_batch, reason):
    result = plan(CONFIGS["llama-1.1b"], 1, gib, sequences=per_rank, checkpointing=False)
    assert reason in lines(result, f"micro_batch={micro_batch}")[0]


def test_lora_fits_a_7b_model_on_one_small_card():
    assert not plan(CONFIGS["mistral-7b"], 1, 24).fits
    result = plan(CONFIGS["mistral-7b"], 1, 24, lora_rank=16)
    assert (result.fits, result.precision) == (True, "bf16-true")


@pytest.mark.parametrize(
    ("keywords", "threads", "workers"),
    [
        ({"cpu_count": 96}, 8, 4),
        ({"cpu_count": 16}, 1, 1),
        ({"cpu_count": 4}, 1, 0),
        ({"cpu_count": 32, "num_threads": 3}, 3, 1),
        ({"cpu_count": 32, "dataloader_workers": 1}, 3, 1),
        ({"cpu_count": 96, "world_size": 64}, 8, 4),
        ({"cpu_count": 96, "device": "cpu", "ram_gib": 512}, 12, 0),
    ],
)
def test_local_ranks_share_the_cpus(keywords, threads, workers):
    result = plan(1, **keywords)
    assert (result.num_threads, result.dataloader_workers) == (threads, workers)


@pytest.mark.parametrize("record", [hwcfg.Plan, hwcfg.MemoryEstimate])
def test_every_field_of_a_result_is_required(record):
    fields = plan(1)._asdict() if record is hwcfg.Plan else plan(1).memory._asdict()
    for name in fields:
        with pytest.raises(TypeError, match=name):
            record(**{other: value for other, value in fields.items() if other != name})


def test_a_plan_is_hashable_and_serializable():
    result = plan(7)
    assert {pickle.loads(pickle.dumps(result))} == {result}
    assert json.loads(json.dumps(result.to_dict())) == result.to_dict()
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert {"fits", "dtype_name", "memory", "reasons", *CHOICES} <= result.to_dict().keys()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("global_batch_tokens", 0, ValueError),
        ("global_batch_tokens", "2M", TypeError),
        ("device", "cuda:0", ValueError),
        ("global_batch", 1.5, TypeError),
        ("precision", "bf16", ValueError),
        ("precision", "16-true", ValueError),
        ("optimizer", "sgd", ValueError),
        ("method", "guess", ValueError),
        ("gpu", 100, TypeError),
        ("sysroot", "absent", ValueError),
        ("micro_batch", 0, ValueError),
        ("grad_accum", -1, ValueError),
        ("world_size", 0, ValueError),
        ("checkpointing", 1, TypeError),
        ("zero", -1, ValueError),
        ("attn_implementation", "flash", ValueError),
        ("num_threads", 0, ValueError),
        ("dataloader_workers", -1, ValueError),
        ("gpu_count", -1, ValueError),
        ("gpu_count", 0, ValueError),
        ("gpu_memory_gib", float("inf"), ValueError),
        ("gpu_memory_gib", 80e9, ValueError),
        ("gpu_memory_gib", 1e-30, ValueError),
        ("ram_gib", 0, ValueError),
        ("cpu_count", 0, ValueError),
    ],
)
def test_an_invalid_argument_is_named_in_the_error(name, value, error):
    job = {"seq_len": 8, "global_batch_tokens": 64, "gpu_count": 1, "gpu_memory_gib": 80}
    with pytest.raises(error, match=name):
        hwcfg.plan(1, **job | {name: value})


@pytest.mark.parametrize(
    ("keywords", "names"),
    [
        ({"quantization": "nf4"}, "quantization.*lora_rank"),
        ({"lora_targets": ["q_proj"]}, "lora_targets.*lora_rank"),
        ({"loss": "chunked", "keep_logits": True}, "keep_logits.*loss"),
        ({"gpu": "T4", "gpu_memory_gib": 40}, "gpu contradicts gpu_memory_gib"),
        ({"gpu": "T4", "gpu_count": 0}, "gpu_count=0 contradicts gpu"),
        ({"gpu": "T4", "device": "cpu"}, "device.*gpu"),
        ({"gpu": "T4", "attn_implementation": "flash_attention_2"}, "attn_implementation.*gpu"),
        ({"global_batch": 8, "global_batch_tokens": 8}, "global_batch=8.*global_batch_tokens"),
        ({"zero": 3, "optimizer": "adamw-8bit"}, "zero=3.*optimizer"),
        ({"zero": 2, "optimizer": "adafactor"}, "zero=2.*optimizer"),
        (
            {"zero": 3, "lora_rank": 8, "quantization": "nf4", "precision": "bf16-mixed"},
            "zero=3.*quantization.*precision",
        ),
    ],
)
def test_conflicting_arguments_are_both_named_in_the_error(keywords, names):
    with pytest.raises(ValueError, match=names) as caught:
        hwcfg.plan(1, **{"gpu": "H100"} | keywords)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "loss"), [("gpt2", "chunked"), ("gpt2", "fused"), ("granite", "chunked")]
)
def test_plans_and_estimates_both_refuse_a_loss_that_liger_lacks(model_type, loss):
    config = CONFIGS["gpt2-124m"] if model_type == "gpt2" else tiny(model_type)
    for function in (plan, hwcfg.estimate_memory):
        with pytest.raises(ValueError, match=rf"loss='{loss}'.*Liger.*{model_type}"):
            function(config, seq_len=512, micro_batch=1, loss=loss)


def test_an_attention_that_the_model_lacks_is_refused():
    gemma = tiny("gemma2", num_key_value_heads=4)
    assert plan(gemma).attn_implementation == "eager"
    with pytest.raises(ValueError, match=r"attn_implementation='sdpa'.*only.*eager"):
        plan(gemma, attn_implementation="sdpa")


def test_the_plan_follows_the_configs_quantization():
    quantization_config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
    }
    config = CONFIGS["llama-8b"] | {"quantization_config": quantization_config}
    assert plan(config, lora_rank=8).quantization == "nf4"
    with pytest.raises(ValueError, match="quantization_config needs lora_rank"):
        plan(config)


@pytest.mark.parametrize(("storage", "can_shard"), [("uint8", False), ("bfloat16", True)])
def test_a_quantized_checkpoint_is_sharded_only_if_it_is_stored_as_floats(storage, can_shard):
    stored = {"load_in_4bit": True, "bnb_4bit_quant_storage": storage}
    result = plan(CONFIGS["llama-8b"] | {"quantization_config": stored}, gib=8, lora_rank=8)
    assert ("stored as uint8" in lines(result, f"zero={result.zero}")[0]) != can_shard


@pytest.mark.parametrize(("key_heads", "keeps_scores"), [(32, False), (8, True)])
def test_only_grouped_keys_make_an_unpadded_batch_keep_its_scores(key_heads, keeps_scores):
    """A T4 has no flash kernel, and SDPA's memory-efficient kernel rejects grouped keys."""
    result = hwcfg.plan(tiny("llama", num_key_value_heads=key_heads), gpu="T4")
    assert any("full attention scores" in text for text in result.assumptions) == keeps_scores


def test_the_length_and_the_batch_have_stated_defaults():
    result = hwcfg.plan("1B", gpu="H100")
    assert (result.seq_len, result.global_batch) == (2048, 64)
    assert lines(result, "seq_len=2048") == lines(result, "global_batch=64") == ["the default"]
    assert hwcfg.plan(CONFIGS["gpt2-124m"], gpu="H100").seq_len == 1024
    assert hwcfg.plan(1, gpu="H100", gpu_count=6).global_batch == 66
    assert hwcfg.plan(1, gpu="H100", micro_batch=5).global_batch == 65
    assert hwcfg.plan(1, gpu="H100", micro_batch=3, grad_accum=5).global_batch == 15


def test_the_global_batch_may_be_given_in_sequences():
    node = {"gpu": "H100", "gpu_count": 8, "seq_len": 512}
    in_sequences = hwcfg.plan("7B", global_batch=96, **node)
    in_tokens = hwcfg.plan(7, global_batch_tokens=96 * 512, **node)
    assert in_sequences._replace(reasons=()) == in_tokens._replace(reasons=())
    assert hwcfg.plan(7, global_batch=96, global_batch_tokens=96 * 512, **node).global_batch == 96
    with pytest.raises(ValueError, match=r"global_batch=99 .* world_size 8; .* is 96, .* 104"):
        hwcfg.plan(7, global_batch=99, **node)


def test_a_pinned_stage_1_is_planned_as_trainer_runs_it():
    first, second = (plan(CONFIGS["llama-8b"], zero=zero) for zero in (1, 2))
    assert first.zero == 1 and "Trainer runs it as stage 2" in lines(first, "zero=1")[0]
    assert (first.memory, first.hf_args()) == (second.memory, second.hf_args())


def test_a_batch_that_fits_only_without_accumulation_is_not_split():
    job = {"model": CONFIGS["llama-1b"], "seq_len": 2048, "checkpointing": False}
    whole, accumulating = (
        hwcfg.estimate_memory(**job, micro_batch=4, grad_accum=n).peak_bytes for n in (1, 2)
    )
    gib = ((whole + accumulating) / 2 / GIB + 1) / 0.9
    assert plan(**job, gpus=1, gib=gib, sequences=4).micro_batch == 4
    assert plan(**job, gpus=1, gib=gib, sequences=8).micro_batch == 2


def test_a_plan_warns_if_keeping_the_logits_would_exceed_the_budget():
    job = {"model": CONFIGS["llama-1b"], "seq_len": 4096, "micro_batch": 2, "checkpointing": False}
    dropped, held = (hwcfg.estimate_memory(**job, keep_logits=k).peak_bytes for k in (False, True))
    job |= {"gpus": 1, "gib": ((dropped + held) / 2 / GIB + 1) / 0.9}
    assert f"{held / GIB:.1f} GiB, over the budget" in lines(plan(**job), "keep_logits")[0]
    assert not lines(plan(**job | {"gib": 200}), "keep_logits")
    holding = plan(**job, keep_logits=True)
    assert not holding.fits and any("keep_logits=False" in r for r in lines(holding, "would fit"))


def test_a_length_past_the_position_table_does_not_fit():
    result = plan(CONFIGS["gpt2-124m"], seq_len=2048)
    assert not result.fits and "only 1024 positions" in result.reasons[1]
    assert lines(result, "would fit") == ["seq_len=1024"]
    rotary = plan(CONFIGS["llama-135m"] | {"max_position_embeddings": 1024}, seq_len=2048)
    assert rotary.fits and "at most 1024 positions" in lines(rotary, "seq_len")[0]


def test_host_ram_is_counted_once_per_node(only_loading):
    llama = CONFIGS["llama-8b"]
    result = plan(llama)
    assert result.zero and result.host_bytes == 4 * result.memory.parameters + 8 * GIB
    assert "give ram_gib" in lines(result, "host RAM")[0]
    assert plan(llama, ram_gib=48).fits
    short = plan(llama, ram_gib=32)
    assert not short.fits and "too little RAM" in lines(short, "fits=False")[0]
    assert lines(short, "would fit")[-1] == "43 GiB of RAM per node"
    assert plan(llama, ram_gib=43).fits and not plan(llama, ram_gib=42).fits


def test_nodes_with_different_ram_make_the_same_choices():
    ample, short = (plan(CONFIGS["llama-3b"], seq_len=4096, ram_gib=gib) for gib in (512, 21))
    assert (ample.fits, short.fits) == (True, False)
    assert short.zero == ample.zero == 2 and short.micro_batch == ample.micro_batch


@pytest.mark.parametrize(("version", "gib"), [("1.15.0", 2094), ("1.16.0", 269)])
def test_every_rank_makes_a_float32_copy_before_accelerate_1_16(
    version, gib, installed, only_loading
):
    """70 billion float32 weights take 260.8 GiB.

    scripts/trainer_check.py measures which ranks make the copy.
    """
    installed(version, "accelerate")
    job = {"gpu": "H100", "gpu_count": 8, "world_size": 64, "ram_gib": 1024}
    result = hwcfg.plan("70B", **job)
    assert (round(result.host_bytes / GIB), result.fits) == (gib, gib < 1024)
    assert ("before accelerate 1.16" in lines(result, "host RAM")[0]) == (not result.fits)
    assert hwcfg.plan("70B", **job, precision="bf16-mixed", lora_rank=8).fits


def test_host_ram_includes_saving_a_checkpoint():
    """Adam's two float32 moments are the largest state that FSDP gathers for saving.

    scripts/trainer_check.py measures this.
    """
    llama = CONFIGS["llama-8b"]
    short = plan(llama, ram_gib=48)
    assert short.host_bytes == 8 * short.memory.parameters + 8 * GIB
    assert not short.fits and "too little RAM to save" in lines(short, "fits=False")[0]
    assert lines(short, "would fit")[-1] == "76 GiB of RAM per node"
    assert plan(llama, ram_gib=76).fits and not plan(llama, ram_gib=75).fits
    unsharded = plan(CONFIGS["llama-3b"], gpus=1)
    assert unsharded.host_bytes == 4 * unsharded.memory.parameters + GIB


def test_a_checkpoint_that_needs_a_dtype_conversion_is_counted_per_rank(only_loading):
    job = {"precision": "bf16-true", "zero": 3}
    as_stored, converted = (
        plan(CONFIGS["llama-8b"] | {"torch_dtype": name}, **job) for name in ("bfloat16", "float16")
    )
    assert converted.host_bytes - 8 * GIB == 8 * (as_stored.host_bytes - 8 * GIB)


def test_every_rank_stacks_its_own_copy_of_the_experts(only_loading):
    experts = 32 * 8 * 3 * 14336 * 4096
    result = plan(CONFIGS["mixtral-8x7b"], precision="bf16-true", zero=3)
    assert result.host_bytes == 2 * result.memory.parameters + 7 * 2 * experts + 8 * GIB


def test_each_unsharded_rank_loads_one_tensor_at_a_time(only_loading):
    embedding = 128_256 * 4096
    assert plan(CONFIGS["llama-8b"], zero=0).host_bytes == 8 * (4 * embedding + GIB)


def test_an_unsharded_model_is_saved_in_files_of_50_gb():
    assert plan(20, 1, 1000).host_bytes == 50 * 10**9 + GIB


def test_qlora_fits_a_free_notebook():
    """The notebook has a T4, and less RAM than the model's 16-bit weights need."""
    job = {"gpu": "T4", "ram_gib": 12.7, "seq_len": 512, "lora_rank": 16}
    assert not hwcfg.plan(CONFIGS["mistral-7b"], **job).fits
    assert hwcfg.plan(CONFIGS["mistral-7b"], **job, quantization="nf4").fits
