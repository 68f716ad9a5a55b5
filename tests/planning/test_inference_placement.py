"""Where an inference plan puts the layers, on described GPUs and on simulated ones."""

import types
from collections import Counter

import pytest

import hwcfg
from hwcfg import _core
from hwcfg.device import DeviceDispatcher
from support import sim
from support.models import CONFIGS, GIB, script
from support.plans import lines
from support.process import evaluate

LLAMA_8B = CONFIGS["llama-8b"]
LAYER_BYTES = 2 * 218_112_000
TOKEN_BYTES = 4096  # in one layer


def plan(model=LLAMA_8B, **keywords):
    return hwcfg.plan_inference(model, **{"context": 4096} | keywords)


def test_a_model_that_fits_one_gpu_leaves_the_others_free():
    result = plan(gpu="4xH100")
    assert (result.gpu_count, result.layer_devices) == (1, ("cuda:0",) * 32)
    arguments = {"dtype": "bfloat16", "attn_implementation": "sdpa", "device_map": {"": 0}}
    assert result.model_args() == arguments


def test_layers_are_spread_in_order_and_the_first_gpu_has_fewer():
    result = plan(gpu_memory_gib=10, gpu_count=3)
    assert result.fits and [*result.layer_devices] == sorted(result.layer_devices)
    # The embedding and the head together are as large as five layers.
    assert sorted(Counter(result.layer_devices).values()) in ([7, 12, 13], [8, 12, 12])
    device_map = result.model_args()["device_map"]
    assert [f"cuda:{device_map[f'model.layers.{n}']}" for n in range(32)] == [*result.layer_devices]
    assert device_map["model.embed_tokens"] == device_map["lm_head"] == 0 and "" not in device_map
    assert DeviceDispatcher(result.layer_devices).layer_placement(31).gpu == 2


def test_the_first_gpu_keeps_the_cache_of_the_offloaded_layers_and_room_for_one_of_them():
    """accelerate runs a layer whose device is "cpu" on the first GPU."""
    result = plan(gpu_memory_gib=14, ram_gib=64, concurrency=4, prompt_len=16)
    in_ram = result.layer_devices.count("cpu")
    assert result.fits and result.layer_devices == ("cuda:0",) * (32 - in_ram) + ("cpu",) * in_ram
    assert result.kv_bytes == 32 * 4 * 4096 * TOKEN_BYTES
    assert result.breakdown["buffers"] == LAYER_BYTES
    assert 0 <= result.budget_bytes - result.peak_bytes < LAYER_BYTES
    assert result.host_bytes == in_ram * (LAYER_BYTES + 4 * 4096 * TOKEN_BYTES)
    assert result.model_args()["device_map"]["model.layers.31"] == "cpu"
    assert result.tokens_per_second is None and "which is slow" in lines(result, "speed")[0]
    assert "8-bit GPTQ, or with gpu_count=2" in lines(result, "offloading")[0]


def test_nothing_is_offloaded_to_ram_that_is_unknown_or_too_small():
    for ram_gib, cause in ((None, "the node's RAM is not given"), (4, "there is room for 2.6 GiB")):
        result = plan(gpu_memory_gib=14, ram_gib=ram_gib)
        assert not result.fits and "cpu" not in result.layer_devices
        assert lines(result, "fits=False")[0].endswith(cause)


def test_the_ram_can_limit_the_concurrency():
    job = {"gpu_memory_gib": 14, "context": 64}
    roomy = plan(**job, ram_gib=64)
    tight = plan(**job, ram_gib=(roomy.host_bytes + 1000 + GIB) / 0.9 / GIB)
    assert tight.fits and tight.max_concurrency == 1 < roomy.max_concurrency


def test_offloading_does_not_help_a_cache_that_the_gpu_has_no_room_for():
    assert not plan(gpu="L4", ram_gib=1024, concurrency=64, prompt_len=16).fits


def test_a_quantized_model_is_not_offloaded():
    model = LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert plan(model, gpu_memory_gib=12).fits
    result = plan(model, gpu_memory_gib=7, ram_gib=64)
    assert not result.fits and "cannot be offloaded" in lines(result, "fits=False")[0]


def test_each_gpu_has_the_cache_of_its_own_layers():
    """Only the last four layers have no window."""
    kinds = ["sliding_attention"] * 28 + ["full_attention"] * 4
    model = LLAMA_8B | {"model_type": "mistral", "sliding_window": 64, "layer_types": kinds}
    result = plan(model, gpu_memory_gib=24, gpu_count=2, concurrency=200, prompt_len=16)
    own = [
        k for k, on in zip(kinds, result.layer_devices, strict=True) if on == result.fullest_device
    ]
    tokens = sum(4096 if kind == "full_attention" else 64 for kind in own)
    assert result.fits and result.kv_bytes == 200 * tokens * TOKEN_BYTES
    assert result.layer_devices.count("cuda:0") > 24


@pytest.mark.parametrize(("version", "head"), [("5.13.0", "embed_out"), ("5.14.0", "lm_head")])
def test_the_map_has_the_installed_name_of_gpt_neoxs_head(installed, version, head):
    installed(version)
    result = plan(CONFIGS["neox-6.9b"], context=64, gpu_memory_gib=10, gpu_count=2)
    assert {"embed_out", "lm_head"} & result.device_map.keys() == {head}


def test_an_older_transformers_copies_experts_for_every_sequence(installed):
    job = {"gpu": "8xH100", "concurrency": 64, "context": 64, "prompt_len": 1}
    installed("5.17.0")
    expert_bytes = 3 * 4096 * 14336 * 2
    assert plan(CONFIGS["mixtral-8x7b"], **job).breakdown["buffers"] == 64 * 2 * expert_bytes


def test_before_torch_2_9_the_cpu_keeps_the_scores_of_grouped_keys(monkeypatch):
    def peaks(torch):
        versions = {"torch": torch, "transformers": (5, 27), "accelerate": (1, 16)}
        monkeypatch.setattr("hwcfg._cost.library_versions.installed_version", versions.get)
        machine = {"device": "cpu", "ram_gib": 1024}
        training = hwcfg.plan(LLAMA_8B, seq_len=8192, micro_batch=1, checkpointing=False, **machine)
        return plan(context=8192, **machine).peak_bytes, training.memory.peak_bytes

    scores = 32 * 8191 * 8191 * 4
    assert all(old > new + scores for old, new in zip(peaks((2, 8)), peaks((2, 9)), strict=True))


def test_the_cpu_plans_against_the_ram_that_is_free_now(monkeypatch):
    memory = _core.memory(None)._replace(usable_available_bytes=GIB)
    monkeypatch.setattr(_core, "memory", lambda root: memory)
    result = plan(CONFIGS["llama-135m"], context=64, device="cpu")
    assert not result.fits and "free now" in lines(result, "fits=False")[0]
    assert plan(CONFIGS["llama-135m"], context=64, device="cpu", ram_gib=8).fits


@pytest.fixture
def plan_on(tmp_path):
    def run(cards, env=None, model=LLAMA_8B, **keywords):
        keywords = {"context": 4096, "ram_gib": 256} | keywords
        code = f"result = hwcfg.plan_inference({model!r}, **{keywords!r}).to_dict()"
        changes = {**sim.environment(cards), **sim.torch_build(tmp_path), **(env or {})}
        return types.SimpleNamespace(**evaluate(code, env=changes))

    return run


def test_each_detected_gpu_takes_what_its_free_memory_has_room_for(plan_on):
    result = plan_on([sim.H100.but(used_mib=70000), sim.L4])
    layers = Counter(result.layer_devices)
    assert result.fits and not result.described and layers["cuda:0"] < 10 < layers["cuda:1"]


def test_vllm_takes_the_fewest_detected_gpus_and_needs_its_share_to_be_free(plan_on):
    assert plan_on([sim.L4] * 4, engine="vllm", concurrency=16).gpu_count == 2
    busy = plan_on([sim.H100.but(used_mib=20000)], engine="vllm")
    assert not busy.fits and lines(busy, "would fit") == ["gpu_memory_utilization=0.7"]


def test_a_format_that_the_installed_vllm_has_dropped_is_an_error(plan_on, installed):
    installed("0.36.0", "vllm")  # in the folder that has the stand-in for torch
    model = LLAMA_8B | {"quantization_config": {"quant_method": "gptq", "bits": 3}}
    with pytest.raises(AssertionError, match="no longer runs GPTQ that is not symmetric"):
        plan_on([sim.H100], model=model, engine="vllm")


def test_a_busy_or_an_old_gpu_does_not_hold_back_another(plan_on):
    busy = [sim.H100.but(used_mib=80000), sim.H100]
    assert plan_on(busy).device_map == {"": 1}
    assert lines(plan_on(busy, engine="vllm"), "would fit")[0].startswith(
        "only the idle GPUs, cuda:1"
    )
    assert plan_on([sim.T4, sim.H100]).dtype_name == "bfloat16"


def test_each_rank_plans_for_gpus_of_its_own(plan_on):
    env = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    assert plan_on([sim.H100] * 2, env=env).device_map == {"": 1}
    with pytest.raises(AssertionError, match="vLLM takes the first GPUs that it sees"):
        plan_on([sim.H100] * 2, env=env, engine="vllm")
    assert {*plan_on([sim.T4] * 4, env=env, gpu_count=2, context=64).device_map.values()} == {2, 3}


def test_gpus_that_share_the_ram_divide_it_and_offload_nothing(plan_on):
    result = plan_on([sim.GB10] * 2, ram_gib=16)
    assert (result.fits, result.host_bytes, result.budget_bytes) == (False, None, 5 * GIB)


def test_the_gpu_checks_rows_have_the_placements_that_they_are_named_for_and_can_fail():
    rows = script("gpu_checks.inference")

    def planned(name):
        model, case = rows.CASES[name]
        return plan(CONFIGS[model], **case | ({} if "gpu_memory_gib" in case else {"gpu": "H100"}))

    plans = {name: planned(name) for name in rows.CASES}
    assert all(result.fits for result in plans.values())
    assert {*plans["offloaded"].layer_devices} == {"cuda:0", "cpu"}
    assert {*plans["two-gpus"].layer_devices} == {"cuda:0", "cuda:1"}
    result = plans["one-sequence"]
    figures = result.peak_bytes, result.kv_bytes, result.tokens_per_second
    for factor, met in ((1, True), (1.06, False)):
        assert [row.met for row in rows.compared(result, *(x * factor for x in figures))] == [
            met
        ] * 3
