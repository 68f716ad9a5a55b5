"""Compares the copies of experts that a GRPO plan counts with transformers' own choice."""

import types
from unittest import mock

import pytest

import hwcfg
from hwcfg._cost.expert_copies import copied_bytes
from hwcfg._model.sources import describe

QWEN = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
QWEN |= {"num_hidden_layers": 2, "num_attention_heads": 32, "vocab_size": 1024}
QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
EXPERT_BYTES = 2 * 3 * 2048 * 768


@pytest.mark.parametrize("method", ["formula", "trace"])
@pytest.mark.parametrize("bandwidth", [300e9, 2039e9])
def test_the_bound_is_the_most_that_transformers_copies(method, bandwidth):
    torch = pytest.importorskip("torch")
    moe = pytest.importorskip("transformers.integrations.moe")
    if not hasattr(moe, "get_best_experts_implementation"):
        pytest.skip("needs transformers 5.27")

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    stacks = {"gate_up_proj": empty(128, 1536, 2048), "down_proj": empty(128, 2048, 768)}
    experts = types.SimpleNamespace(has_gate=True, **stacks)
    model, most = describe(QWEN, method, None), 0
    with mock.patch.dict(moe._DEVICE_STRATEGIES, meta=lambda _: (bandwidth, False)):
        for tokens in range(1, 129):
            choice = moe.get_best_experts_implementation(
                experts, empty(tokens, 1), empty(tokens, 8)
            )
            if choice == "batched_mm":
                most = tokens * 8 * EXPERT_BYTES
            assert copied_bytes(model, tokens, 2, bandwidth) == most


def test_a_grpo_plan_counts_them_at_its_cards_bandwidth():
    job = {"trainer": "grpo", "seq_len": 32, "micro_batch": 1, "grad_accum": 128}
    job |= {"lora_rank": 1, "lora_targets": ["q_proj"], "precision": "bf16-true", "eval_batch": 8}
    slow, fast = (hwcfg.plan(QWEN, gpu=gpu, **job).memory for gpu in ("A100-80GB", "H100"))
    assert slow.peak_moment == fast.peak_moment == "generation"
    model = describe(QWEN, "formula", None)
    extra = copied_bytes(model, 128, 2, 3350e9) - copied_bytes(model, 128, 2, 2039e9)
    assert fast.peak_bytes - slow.peak_bytes == extra > 1e9
