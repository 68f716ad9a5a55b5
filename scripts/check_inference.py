"""Compares inference plans with real calls of generate() by small models on the CPU.

A call's peak is the CPU allocator's, as torch's profiler reports it, plus the weights. The script
fails if `kv_bytes` is more than 2% off the real cache, or if a real peak is more than 5% above the
plan's.
"""

import sys
import warnings
from typing import Any, NamedTuple

import _forked
import hwcfg
from trace_memory import allocator_peak

CACHE_TOLERANCE, PEAK_TOLERANCE = 0.02, 0.05


class Call(NamedTuple):
    concurrency: int
    prompt_len: int
    context: int
    dtype: str
    padded: bool = False


CALLS = {
    "one long prompt": Call(1, 500, 504, "float32"),
    "a padded batch": Call(5, 300, 303, "bfloat16", padded=True),
    "long answers": Call(6, 8, 80, "bfloat16"),
}

# Small enough to run, and shaped so that the activations and the cache outweigh the weights.
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOWS = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = (
    _TEXT
    | _EXPERTS
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    }
)
_DELTA_NET = _GROUPED | {
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 64}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}

ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "Whole or grouped keys": {
        "llama": _GROUPED,
        "qwen3": _GROUPED,
        "phi3": _GROUPED,
        "olmo2": _TEXT,
        "gpt2": {"n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 512},
        "gpt_neox": _TEXT,
        "mixtral": _GROUPED | _EXPERTS | {"num_local_experts": 4},
        "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 8, "mlp_only_layers": [1]},
        "falcon": _TEXT | {"multi_query": True},
        "opt": _TEXT | {"ffn_dim": 192, "word_embed_proj_dim": 64},
    },
    "Sliding windows": {
        "mistral": _GROUPED | {"sliding_window": 64},
        "qwen2": _GROUPED | _WINDOWS | {"use_sliding_window": True},
        "gemma2": _GROUPED | {"sliding_window": 64},
        "gemma3_text": _GROUPED | {"sliding_window": 64, "sliding_window_pattern": 3},
        "gpt_oss": _GROUPED | _WINDOWS | _EXPERTS | {"num_local_experts": 4},
        "cohere2": _GROUPED | _WINDOWS,
        "gemma3": {
            "text_config": _GROUPED | _WINDOWS,
            "vision_config": _VISION,
            "image_token_index": 500,
            "mm_tokens_per_image": 16,
        },
    },
    "Latent attention": {"deepseek_v2": _LATENT, "deepseek_v3": _LATENT},
    "Sparse attention": {
        "deepseek_v32": _LATENT | _INDEXER,
        "deepseek_v4": _TEXT
        | _EXPERTS
        | _INDEXER
        | {"head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
        | {"n_routed_experts": 4, "sliding_window": 32},
        "qwen4_text": _DELTA_NET
        | {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 32},
    },
    "Recurrent state": {
        "mamba2": _TEXT | {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1},
        "lfm2": _GROUPED | {"full_attn_idxs": [2]},
        "qwen3_5_text": _DELTA_NET,
        "qwen3_next": _DELTA_NET
        | _EXPERTS
        | {"num_experts": 4, "shared_expert_intermediate_size": 32},
        "bamba": _GROUPED | _MAMBA | {"attn_layer_indices": [1]},
        "falcon_h1": _GROUPED | _MAMBA | {"mamba_d_ssm": 128},
    },
}
KINDS = {name: kind for kind, models in ARCHITECTURES.items() for name in models}


def config_of(name: str) -> dict[str, Any]:
    return {"model_type": name, **ARCHITECTURES[KINDS[name]][name]}


def storage_bytes(tensors: list[Any]) -> int:
    """Counts each storage once, and all of it even if only a view of a part is kept."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def generate(model: Any, batch: int, prompt_len: int, context: int, *, padded: bool) -> Any:
    """Samples from random prompts up to the context, and returns the cache."""
    import torch

    tokens = torch.randint(3, 200, (batch, prompt_len), device=model.device)
    mask = torch.ones_like(tokens)
    mask[1:, :3] = not padded
    output = model.generate(
        tokens,
        attention_mask=mask,
        min_length=context,
        max_length=context,
        do_sample=True,
        top_p=0.9,
        return_dict_in_generate=True,
    )
    assert output.sequences.shape[1] == context
    return output.get("cache") or output.get("past_key_values")


def cache_bytes(cache: Any, device: Any) -> int:
    from hwcfg._model.tracing.tensor import tensors_in

    tensors = tensors_in([vars(layer) for layer in cache.layers])
    return storage_bytes([tensor for tensor in tensors if tensor.device == device])


def errors_of(config: dict[str, Any], call: Call) -> tuple[float, float]:
    """Returns the errors of the plan's cache and of its peak, as shares of the real ones."""
    import torch
    import transformers

    sizes: dict[str, Any] = {
        "context": call.context,
        "concurrency": call.concurrency,
        "prompt_len": call.prompt_len,
    }
    plan = hwcfg.plan_inference(config, device="cpu", dtype=call.dtype, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config),
        dtype=call.dtype,
        attn_implementation=plan.attn_implementation,
    ).eval()
    weight_bytes = storage_bytes([*model.parameters()])
    assert plan.weights_bytes == weight_bytes or model._keep_in_fp32_modules_strict
    caches, lengths = [], (call.concurrency, call.prompt_len, call.context)
    peak = allocator_peak(lambda: caches.append(generate(model, *lengths, padded=call.padded)))
    cache_error = plan.kv_bytes / cache_bytes(caches[0], model.device) - 1
    return cache_error, plan.peak_bytes / (weight_bytes + peak) - 1


def check(name: str) -> _forked.Outcome:
    errors = {label: errors_of(config_of(name), call) for label, call in CALLS.items()}
    passed = all(
        abs(cache) <= CACHE_TOLERANCE and 1 / (1 + peak) <= 1 + PEAK_TOLERANCE
        for cache, peak in errors.values()
    )
    return {"passed": passed, "errors": errors}


def main() -> int:
    import torch
    import transformers

    args = _forked.parser_for(__doc__).parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    errors_of(config_of("opt"), Call(1, 2, 4, "float32"))  # The forks then share its imports.
    print(f"{'The errors of the cache and peak':<38}" + "".join(f"{c:>18}" for c in CALLS))
    failed = 0
    for name, outcome in _forked.outcomes(check, KINDS, args):
        cells = (
            f"{cache:+10.1%}{peak:+8.1%}" for cache, peak in outcome.get("errors", {}).values()
        )
        mark = "" if outcome["passed"] else f"  FAILED {outcome.get('error', '')}"
        print(f"{KINDS[name]:<24}{name:<14}{''.join(cells)}{mark}", flush=True)
        failed += not outcome["passed"]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
