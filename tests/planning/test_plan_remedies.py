"""Tests the remedies that a plan suggests if it does not fit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwcfg
from support.models import CONFIGS
from support.plans import lines, plan, remedy_changes

MODELS = [CONFIGS[name] for name in ("llama-1b", "llama-8b", "qwen3-8b", "gpt2-1.5b", "neox-6.9b")]
RECIPES = [
    {},
    {"optimizer": "adamw-foreach", "keep_logits": True},
    {"lora_rank": 64},
    {"lora_rank": 8, "quantization": "nf4", "precision": "bf16-mixed"},
    {"zero": 2, "micro_batch": 4, "attn_implementation": "eager"},
    {"grad_accum": 2, "checkpointing": False},
]


@settings(max_examples=80)
@given(
    model=st.sampled_from([*MODELS, 70]),
    recipe=st.sampled_from(RECIPES),
    gpu_count=st.sampled_from([1, 2, 8]),
    gpu_memory_gib=st.integers(4, 80),
    ram_gib=st.sampled_from([None, 16, 64]),
    seq_len=st.sampled_from([512, 4096, 32768]),
    eval_batch=st.sampled_from([None, None, 8, 512]),
)
def test_every_suggested_remedy_really_fits(model, recipe, **job):
    job |= recipe
    offered = remedy_changes(lambda: hwcfg.plan(model, **job))
    assert bool(offered) != hwcfg.plan(model, **job).fits
    for changes in offered:
        more = {"gpu_count": min(job["gpu_count"], changes.get("world_size", 8))}
        assert hwcfg.plan(model, **job | more | changes).fits, changes


@pytest.mark.parametrize(
    "machine", [{"gpu": "H100", "gpu_count": 8, "ram_gib": 16}, {"device": "cpu", "ram_gib": 16}]
)
def test_a_remedy_for_training_also_leaves_room_for_a_pinned_evaluation(machine):
    job = {"model": "7B", "eval_batch": 512} | machine
    offered = remedy_changes(lambda: hwcfg.plan(**job))
    assert offered and all(changes["eval_batch"] < 512 for changes in offered)
    assert all(hwcfg.plan(**job | changes).fits for changes in offered)


def test_a_plan_shards_to_make_room_for_a_pinned_evaluation():
    job = {"model": CONFIGS["llama-8b"], "lora_rank": 8, "seq_len": 4096}
    job |= {"gpu_count": 2, "gpu_memory_gib": 60}
    assert hwcfg.plan(**job).zero == 0
    plan = hwcfg.plan(**job, eval_batch=8)
    assert plan.fits and (plan.zero, plan.memory.peak_moment) == (3, "evaluation")

    job |= {"eval_batch": 8, "ram_gib": 16}
    unsharded, *_, more_ram = offered = remedy_changes(lambda: hwcfg.plan(**job))
    assert unsharded["eval_batch"] < 8 and more_ram.keys() == {"ram_gib"}
    assert all(hwcfg.plan(**job | changes).fits for changes in offered)


def test_remedies_come_cheapest_first_and_hardware_last():
    job = {"gpu": "RTX 4090", "seq_len": 4096, "optimizer": "adamw-foreach"}
    offered = remedy_changes(lambda: hwcfg.plan(CONFIGS["llama-1b"], **job))
    assert [next(iter(changes)) for changes in offered] == [
        *("optimizer", "precision", "optimizer", "lora_rank"),
        *("world_size", "gpu_memory_gib"),
    ]
    assert [offered[0]["optimizer"], offered[2]["optimizer"]] == ["adamw-8bit", "adafactor"]


def test_a_remedy_says_what_it_costs():
    (qlora, *_) = lines(hwcfg.plan(CONFIGS["llama-8b"], gpu="RTX 4080"), "would fit")
    assert qlora.startswith("lora_rank=16, precision='bf16-true', quantization='nf4'")
    assert "4 bits" in qlora and "bitsandbytes" in qlora


def test_liger_is_offered_only_for_models_that_it_supports():
    def offered(name):
        return " ".join(lines(plan(CONFIGS[name], 1, 13, seq_len=4096), "would fit"))

    assert "loss=" in offered("qwen2-0.5b") and "loss=" not in offered("gpt2-1.5b")


def test_the_fewest_whole_nodes_are_offered():
    (more,) = [line for line in lines(plan(70), "would fit") if "like these" in line]
    assert more == "24 GPUs like these, in 3 nodes, with global_batch_tokens=2113536"
    assert plan(70, world_size=24, global_batch_tokens=2113536).fits
    assert not plan(70, world_size=16).fits


def test_the_offered_gpu_count_and_memory_are_the_smallest_that_fit():
    job = {"model": CONFIGS["llama-8b"], "gpu_memory_gib": 32}
    *_, count, size = remedy_changes(lambda: hwcfg.plan(**job))
    for changes in (count, size):
        ((name, least),) = changes.items()
        assert hwcfg.plan(**job | changes).fits and not hwcfg.plan(**job | {name: least - 1}).fits


def test_the_offered_ram_is_the_smallest_that_fits():
    job = {"model": 1, "gpus": 0, "gib": None, "world_size": 2}
    enough = remedy_changes(lambda: plan(**job, ram_gib=8))[-1]["ram_gib"]
    assert lines(plan(**job, ram_gib=8), "would fit")[-1] == f"{enough} GiB of RAM"
    assert plan(**job, ram_gib=enough).fits and not plan(**job, ram_gib=enough - 1).fits
