"""Tests a plan's time, MFU and run length, and a count before the name of a card."""

import json
import pickle

import pytest

import hwcfg
from support import health, sim
from support.models import CONFIGS
from support.plans import lines
from support.process import evaluate, run_hwcfg

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"vocab_size": 128256}
SMALL = CONFIGS["llama-1b"]


def test_mfu_agrees_with_a_published_figure():
    """llm-foundry gives 46.44% for MPT-7B at 10,643 tokens a second on each of eight H100s."""
    mpt = {"model_type": "gpt2", "n_embd": 4096, "n_layer": 32, "n_head": 32}
    mpt |= {"vocab_size": 50368, "n_positions": 2048}
    plan = hwcfg.plan(mpt, seq_len=2048, global_batch=48, gpu="8xH100")
    assert plan.mfu(6 * 2048 / 10643) == pytest.approx(0.4644, rel=0.005)


@pytest.mark.parametrize(
    ("gpu", "precision", "tflops"),
    [("2xA100-80GB", "bf16-true", 624), ("A100-80GB", "32-true", 19.5), ("T4", "16-mixed", 65)],
)
def test_the_peak_is_that_of_every_gpu_in_the_plans_precision(gpu, precision, tflops):
    assert hwcfg.plan(SMALL, gpu=gpu, precision=precision).peak_flops == tflops * 1e12


def test_mfu_checks_its_argument_and_warns_above_the_peak():
    plan = hwcfg.plan(SMALL, gpu="H100")
    for wrong in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="step_seconds"):
            plan.mfu(wrong)
    with pytest.raises(TypeError, match="step_seconds"):
        plan.mfu("1.5")
    with pytest.warns(RuntimeWarning, match="above 100%"):
        assert plan.mfu(plan.step_flops / plan.peak_flops / 2) == pytest.approx(2)


@pytest.mark.parametrize(
    ("hardware", "cause"),
    [
        ({"device": "cpu"}, "does not run on an NVIDIA or AMD GPU"),
        ({"gpu_memory_gib": 80}, "no rates for this card"),
        ({"gpu": "T4", "precision": "bf16-true"}, "no native rate"),
    ],
)
def test_without_rates_there_is_work_but_no_time(hardware, cause):
    plan = hwcfg.plan(SMALL, tokens=1e9, **hardware)
    assert plan.step_flops == hwcfg.plan(SMALL, gpu="H100").step_flops
    assert (plan.step_seconds, plan.peak_flops, plan.mfu(1)) == (None, None, None)
    assert plan.step_seconds_range == plan.run_seconds_range == (None, None)
    assert cause in lines(plan, "step time")[0]
    assert lines(plan, "run time") == ["1,000,000,000 tokens take 7,630 steps"]


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"gpu": "2x4090"}, "PCIe"),
        ({"gpu": "2xH100 PCIe"}, "PCIe"),
        ({"gpu": "10x4090", "gpu_count": 10}, "PCIe"),
        ({"gpu": "16xH100"}, "network"),
        ({"gpu": "H100", "gpu_count": 16}, "links between"),
        ({"gpu": "2xH100 NVL"}, "links between"),
        ({"gpu": "H100", "gpu_count": 2, "world_size": 4}, "network"),
        ({"gpu": "GH200", "world_size": 2}, "network"),
        ({"gpu": "76xGB200"}, "network"),
        ({"gpu": "MI300X"}, "vendor"),
        ({"gpu": "H100", "trainer": "grpo"}, "generating"),
    ],
)
def test_there_is_only_a_best_case_where_something_unknown_decides(job, cause):
    plan = hwcfg.plan(SMALL, tokens=1e9, **job)
    low, high = plan.step_seconds_range
    assert (plan.step_seconds, high, plan.run_seconds_range[1]) == (None, None, None)
    assert 0 < plan.mfu(low) < 1
    assert cause in lines(plan, "step time")[0] and "at least" in lines(plan, "run time")[0]


def test_pcie_does_not_decide_if_the_ranks_exchange_only_adapters():
    one, two = (hwcfg.plan(SMALL, gpu=gpu, lora_rank=8) for gpu in ("4090", "2x4090"))
    assert two.step_seconds == pytest.approx(one.step_seconds / 2, rel=0.02)
    assert hwcfg.plan(SMALL, gpu="2x4090", lora_rank=8, zero=3).step_seconds is None


def test_a_rack_with_nvlink_is_assumed_and_said_to_be():
    rack, node = (hwcfg.plan(LLAMA, gpu=gpu) for gpu in ("64xGB200", "4xGB200"))
    assert rack.step_seconds < node.step_seconds
    assert ["one rack" in " ".join(plan.assumptions) for plan in (rack, node)] == [True, False]


def test_a_plan_that_does_not_fit_has_a_time():
    plan = hwcfg.plan(LLAMA, gpu="T4")
    low, high = plan.step_seconds_range
    assert not plan.fits and low < plan.step_seconds < high <= 2.5 * low
    assert lines(plan, "step time")[0].startswith("if the job fitted, about")


def test_a_step_is_no_quicker_than_its_traffic():
    """An H800 is an H100 with 200 GB/s of NVLink in each direction."""
    job = {"seq_len": 128, "micro_batch": 1, "grad_accum": 4, "precision": "bf16-true"}
    weight_bytes = 2 * hwcfg.plan(70, gpu="8xH800").memory.parameters
    sharded, replicated = (hwcfg.plan(70, gpu="8xH800", zero=zero, **job) for zero in (3, 0))
    assert sharded.step_seconds_range[0] > 4 * 3 * weight_bytes * 7 / 8 / 200e9
    alone = hwcfg.plan(70, gpu="H800", **job)
    assert replicated.step_seconds - alone.step_seconds > 2 * weight_bytes * 7 / 8 / 200e9


def test_grpos_best_case_reads_the_weights_for_every_token():
    job = {"trainer": "grpo", "gpu": "L4", "lora_rank": 8, "seq_len": 512, "global_batch": 8}
    short, long = (hwcfg.plan(LLAMA, completion_len=length, **job) for length in (1, 401))
    extra = long.step_seconds_range[0] - short.step_seconds_range[0]
    assert 1 < extra / (400 * 15e9 / 300e9) < 1.3


@pytest.mark.parametrize(("gpu", "is_quicker"), [("H100", True), ("A100-80GB", False)])
def test_newer_torch_has_quicker_attention_on_hopper(gpu, is_quicker, tmp_path):
    code = f"result = hwcfg.plan(1, seq_len=32768, gpu={gpu!r}).step_seconds"
    old, new = (
        evaluate(code, env=sim.torch_build(tmp_path / version, version=version))
        for version in ("2.10.0", "2.11.0")
    )
    assert new < 0.8 * old if is_quicker else new == old


@pytest.mark.parametrize(
    "tokens", [2_000_000_000, 2e9, "2B", "2b", " 2 B ", "2000M", ".002T", "2e9", "2,000,000,000"]
)
def test_tokens_give_the_runs_duration(tokens):
    plan = hwcfg.plan(LLAMA, gpu="8xH100", seq_len=4096, global_batch=256, tokens=tokens)
    steps = 1908  # The last of them is not full.
    assert plan.tokens == 2_000_000_000
    assert plan.run_seconds_range == tuple(steps * end for end in plan.step_seconds_range)
    hours = lines(plan, "run time")[0].partition(", or ")[2].partition(" GPU-hours")[0]
    expected = [8 * end / 3600 for end in plan.run_seconds_range]
    assert [*map(float, hours.split(" to "))] == pytest.approx(expected, rel=0.05)
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert json.loads(json.dumps(plan.to_dict()))["run_seconds_range"] == [*plan.run_seconds_range]


def test_both_sequences_of_a_pair_count_as_tokens():
    plan = hwcfg.plan(SMALL, gpu="H100", trainer="dpo", seq_len=500, global_batch=10, tokens=1e6)
    assert "take 100 steps" in lines(plan, "run time")[0]


@pytest.mark.parametrize(
    "tokens", [0, -1, 1.5, float("nan"), float("inf"), 10**19, "", "B", "2X", "1,5B", "1.5", "1e99"]
)
def test_a_wrong_number_of_tokens_is_named(tokens):
    with pytest.raises(ValueError, match="tokens must be a whole number"):
        hwcfg.plan(1, gpu="H100", tokens=tokens)


@pytest.mark.parametrize(
    ("gpu", "keywords"),
    [
        ("8xH100", {"gpu": "H100", "gpu_count": 8}),
        ("2x4090", {"gpu": "RTX 4090", "gpu_count": 2}),
        (" 4 X a100-80gb", {"gpu": "A100-80GB", "gpu_count": 4}),
        ("1\u00d7T4", {"gpu": "T4", "gpu_count": 1}),
        ("2xRX 7900 XTX", {"gpu": "RX 7900 XTX", "gpu_count": 2}),
        ("7900XTX", {"gpu": "RX 7900 XTX"}),
        ("7900 XT", {"gpu": "RX 7900 XT"}),
        ("32xH100", {"gpu": "H100", "gpu_count": 8, "world_size": 32}),
        ("8xGB200", {"gpu": "GB200", "gpu_count": 4, "world_size": 8}),
    ],
)
def test_a_count_can_come_before_the_card(gpu, keywords):
    assert hwcfg.plan(SMALL, gpu=gpu) == hwcfg.plan(SMALL, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gpu": "0xH100"}, "count in gpu must be a whole number .* not 0"),
        ({"gpu": "-2xH100"}, "not -2"),
        ({"gpu": "1.5xH100"}, "not 1.5"),
        ({"gpu": "12xH100"}, "12 cards in gpu are not whole nodes of 8"),
        ({"gpu": "8xH100", "gpu_count": 4}, "gpu_count=4 contradicts the 8 cards"),
        ({"gpu": "16xH100", "world_size": 8}, "world_size=8 contradicts the 16 cards"),
        ({"gpu": "8xH100", "world_size": 4}, "world_size=4 contradicts the 8 cards"),
        ({"gpu": "8xH101"}, "'H101' is not a known card"),
        ({"gpu": "8x"}, "'8x' is not a known card"),
    ],
)
def test_a_wrong_count_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        hwcfg.plan(1, **keywords)


LINKED = {"links": 12, "switch_links": 12}
DOWN = LINKED | {"links_down": 12}
PAIR = [sim.A100.but(bus=0xF0 + n) for n in range(2)]


def planned_on(cards, tmp_path, ranks, env=None):
    job = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    code = "result = hwcfg.plan(0.2, ram_gib=1024).to_dict()"
    return evaluate(
        code, env=sim.environment(cards) | sim.torch_build(tmp_path) | job | (env or {})
    )


@pytest.mark.parametrize(("second", "has_time"), [(LINKED, True), (DOWN, False)])
def test_detected_cards_have_a_time_only_if_their_nvlink_is_up(tmp_path, second, has_time):
    links, capture = health.of_cards(LINKED, second), tmp_path / "machine.json"
    live = planned_on(PAIR, tmp_path, 2, links)
    assert run_hwcfg("capture", capture, env=sim.environment(PAIR) | links).returncode == 0
    replayed = hwcfg.plan(0.2, ram_gib=1024, sysroot=capture)
    assert bool(live["step_seconds"]) == has_time
    assert replayed.step_seconds == pytest.approx(live["step_seconds"])


@pytest.mark.parametrize(("links", "has_time"), [(LINKED, True), (DOWN, False)])
def test_a_rank_that_sees_one_card_has_a_time_only_if_its_nvlink_is_up(tmp_path, links, has_time):
    env = health.of_cards(links, links) | {"CUDA_VISIBLE_DEVICES": "0"}
    plan = planned_on(PAIR, tmp_path, 2, env)
    assert bool(plan["step_seconds"]) == has_time
    assert any("links are up" in text for text in plan["assumptions"]) == has_time


def test_cards_with_only_some_of_their_links_up_have_only_a_best_case(tmp_path):
    """An A100 has 12 links. Sharding makes these two exchange their weights for each sequence."""
    env = sim.environment(PAIR) | sim.torch_build(tmp_path)
    env |= {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    code = "result = hwcfg.plan(3, zero=3, micro_batch=1, seq_len=512).step_seconds_range"
    healthy, degraded = (
        evaluate(code, env=env | health.of_cards(LINKED, LINKED | {"links_down": down}))
        for down in (0, 11)
    )
    assert healthy[1] and degraded[1] is None and 0 < degraded[0] <= healthy[0]


def test_a_node_of_16_linked_cards_has_a_time(tmp_path):
    cards = [sim.A100.but(bus=0xE0 + n) for n in range(16)]
    assert planned_on(cards, tmp_path, 16, health.of_cards(*[LINKED] * 16))["step_seconds"]


def test_a_best_case_over_pcie_says_that_it_assumes_no_bridge():
    assert "no NVLink bridge joins the GPUs" in hwcfg.plan(SMALL, gpu="2xA40").assumptions


def test_a_size_alone_has_a_range_that_holds_the_real_models_time():
    low, high = hwcfg.plan("8B", gpu="8xH100").step_seconds_range
    assert low < hwcfg.plan(LLAMA, gpu="8xH100").step_seconds < high


def test_the_slowest_card_sets_the_pace_and_all_count_towards_the_peak(tmp_path):
    plan = planned_on([sim.H100, sim.L4], tmp_path, 2)
    slow = hwcfg.plan(0.2, gpu="2xL4", micro_batch=plan["micro_batch"])
    assert plan["step_seconds_range"] == [pytest.approx(slow.step_seconds_range[0]), None]
    assert plan["peak_flops"] == (989 + 121) * 1e12


def test_ranks_that_share_cards_do_not_count_them_twice(tmp_path):
    plan = planned_on(PAIR, tmp_path, 4, health.of_cards(LINKED, LINKED))
    assert (plan["peak_flops"], plan["step_seconds"]) == (2 * 312e12, None)
