import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwcfg
from support.models import CONFIGS, GIB, TRACES, script

FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox"}
PRECISIONS = ["32-true", "bf16-true", "bf16-mixed", "16-mixed"]


def states(estimate):
    return sum(estimate.breakdown[name] for name in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize("case", TRACES, ids=[f"{n}-{c['model']}" for n, c in enumerate(TRACES, 1)])
def test_estimate_agrees_with_the_trace(case):
    estimate = script("trace_memory").estimate(CONFIGS[case["model"]], case)
    adapters = estimate.trainable_parameters if case.get("lora_rank") else 0
    assert estimate.parameters + adapters == case["traced"]["parameters"]
    assert estimate.peak_bytes == pytest.approx(case["traced"]["peak_bytes"], rel=0.05)


def test_traces_cover_every_family_and_moment():
    covered = {
        (CONFIGS[case["model"]]["model_type"], case["precision"], case["checkpointing"])
        for case in TRACES
    }
    assert covered >= {(f, p, c) for f in FAMILIES for p in PRECISIONS[:2] for c in (False, True)}
    moments = {case["traced"]["moment"] for case in TRACES}
    assert moments == {"forward", "loss", "backward", "embedding", "optimizer"}


@pytest.mark.parametrize(
    ("world_size", "gigabytes"),
    [
        (1, (120, 120, 120)),
        (4, (52.5, 41.3, 30)),
        (16, (35.6, 21.6, 7.5)),
        (64, (31.4, 16.6, 1.88)),
        (256, (30.4, 15.4, 0.47)),
    ],
)
def test_model_states_are_those_of_the_zero_paper(world_size, gigabytes):
    """Table 1 of arXiv 1910.02054, which gives three digits."""
    for zero, published in enumerate(gigabytes, start=1):
        estimate = hwcfg.estimate_memory(
            7.5, seq_len=1, micro_batch=1, zero=zero, world_size=world_size
        )
        assert states(estimate) / 1e9 == pytest.approx(published, rel=0.003)


def test_torchtunes_measurement_lies_between_a_masked_and_an_unmasked_run():
    """Its README has 60.0 GiB on an A100, for packed sequences and without accumulation."""
    peaks = []
    for attention_mask in (False, True):
        estimate = hwcfg.estimate_memory(
            CONFIGS["llama-3b"],
            seq_len=4096,
            micro_batch=2,
            precision="bf16-true",
            attention_mask=attention_mask,
        )
        peaks.append((estimate.peak_bytes - estimate.breakdown["gradients"]) / GIB)
    assert estimate.parameters == 3_212_749_824
    assert 57 < peaks[0] < 60.0 < peaks[1] < 63


@pytest.mark.parametrize(
    ("model", "seq_len", "moment"),
    [
        ("llama-3b", 4096, "loss"),
        ("llama-3b", 16, "embedding"),
        ("llama-8b", 16, "optimizer"),
        ("llama-bytes", 4096, "backward"),
    ],
)
def test_the_peak_is_one_moment_and_not_a_sum(model, seq_len, moment):
    estimate = hwcfg.estimate_memory(
        CONFIGS[model], seq_len=seq_len, micro_batch=1, precision="bf16-true"
    )
    assert estimate.peak_moment == moment
    assert (estimate.breakdown["logits"] > 0) == (moment == "loss")


@pytest.mark.parametrize(
    ("precision", "zero", "per_parameter"),
    [
        ("32-true", 0, (4, 4, 8)),
        ("bf16-true", 0, (2, 2, 4)),
        ("bf16-mixed", 0, (4, 4, 8)),
        ("16-mixed", 0, (4, 4, 8)),
        ("16-mixed", 1, (2, 2, 12)),
    ],
)
def test_layout_of_each_precision(precision, zero, per_parameter):
    estimate = hwcfg.estimate_memory(1, seq_len=8, micro_batch=1, precision=precision, zero=zero)
    assert list(estimate.breakdown.values())[:3] == [size * 10**9 for size in per_parameter]


def test_data_parallel_ranks_hold_their_gradients_twice():
    alone, together = (
        hwcfg.estimate_memory(1, seq_len=1024, micro_batch=1, world_size=size) for size in (1, 8)
    )
    assert together.peak_bytes - alone.peak_bytes == alone.breakdown["gradients"]


def test_stage_3_holds_the_weights_that_it_has_gathered():
    estimate = hwcfg.estimate_memory(
        CONFIGS["llama-8b"], seq_len=8192, micro_batch=1, zero=3, world_size=128
    )
    embedding_and_head, layer = 2 * 128256 * 4096 + 4096, 218_112_000
    assert estimate.breakdown["buffers"] > 2 * (embedding_and_head // 2 + layer)


def test_lora_keeps_state_for_float32_adapters_only():
    estimate = hwcfg.estimate_memory(
        CONFIGS["llama-8b"], seq_len=512, micro_batch=1, precision="bf16-true", lora_rank=16
    )
    assert (estimate.parameters, estimate.trainable_parameters) == (8_030_261_248, 41_943_040)
    assert states(estimate) == 2 * 8_030_261_248 + 16 * 41_943_040


@given(
    model=st.sampled_from(list(CONFIGS.values())) | st.floats(1e-4, 1e5),
    seq_len=st.integers(1, 1 << 17),
    micro_batch=st.integers(1, 512),
    precision=st.sampled_from(PRECISIONS),
    checkpointing=st.booleans(),
    zero=st.integers(0, 3),
    world_size=st.integers(1, 4096),
    lora_rank=st.none() | st.integers(1, 256),
    attention_mask=st.booleans(),
)
def test_breakdown_adds_up_and_grows_with_the_batch(model, micro_batch, **settings):
    estimate = hwcfg.estimate_memory(model, micro_batch=micro_batch, **settings)
    assert all(type(size) is int and size >= 0 for size in estimate.breakdown.values())
    assert sum(estimate.breakdown.values()) == estimate.peak_bytes
    larger = hwcfg.estimate_memory(model, micro_batch=micro_batch + 1, **settings)
    assert larger.peak_bytes > estimate.peak_bytes


def test_a_size_names_the_shape_assumed():
    estimate = hwcfg.estimate_memory(7, seq_len=2048, micro_batch=1)
    assert estimate.parameters == 7 * 10**9
    assert estimate.model.startswith("assumed to be llama with")


def test_an_estimate_is_a_value():
    estimate = hwcfg.estimate_memory(1, seq_len=8, micro_batch=1)
    assert {pickle.loads(pickle.dumps(estimate))} == {estimate}
    assert json.loads(json.dumps(estimate.to_dict()))["breakdown"] == estimate.breakdown
    with pytest.raises(AttributeError):
        estimate.peak_bytes = 0


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("model", True, TypeError),
        ("model", None, TypeError),
        ("model", [7], TypeError),
        ("model", 0, ValueError),
        ("model", float("nan"), ValueError),
        ("model", 7e9, ValueError),
        ("seq_len", 0, ValueError),
        ("seq_len", 10**400, ValueError),
        ("micro_batch", 1.5, TypeError),
        ("precision", "fp8", ValueError),
        ("precision", 32, TypeError),
        ("checkpointing", "no", TypeError),
        ("zero", 4, ValueError),
        ("zero", True, TypeError),
        ("world_size", 0, ValueError),
        ("lora_rank", 0, ValueError),
        ("attention_mask", None, TypeError),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_wrong_argument_is_named(name, value, error):
    with pytest.raises(error, match=name):
        hwcfg.estimate_memory(**{"model": 1, "seq_len": 8, "micro_batch": 1, name: value})
