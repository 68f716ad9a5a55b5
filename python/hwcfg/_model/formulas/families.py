"""What planning knows of each of transformers' model families and activation functions.

The keys and defaults are those of transformers 5.27's configuration classes (December 2026).
"""

from typing import NamedTuple


class Names(NamedTuple):
    """The modules' names, which lora_targets matches."""

    layer: str
    qkv: tuple[str, ...]
    output: str
    mlp_inputs: tuple[str, ...]
    mlp_output: str
    head: str = "lm_head"
    experts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # as peft knows them


_LLAMA_NAMES = Names(
    "model.layers.*",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj",
)

# Each entry sets a field of Shape: to a constant, or from a (config key, transformers' default).
# A default of None is derived from the other fields.
_LLAMA: dict[str, object] = {
    "hidden": ("hidden_size", 4096),
    "layers": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "mlp": ("intermediate_size", 11008),
    "vocabulary": ("vocab_size", 32000),
    "key_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "positions": 0,
    "trained_positions": ("max_position_embeddings", None),
    "window": None,
    "tied": ("tie_word_embeddings", False),
    "activation": ("hidden_act", "silu"),
    "qkv_bias": ("attention_bias", False),
    "output_bias": ("attention_bias", False),
    "mlp_bias": ("mlp_bias", False),
    "attention_dropout": ("attention_dropout", 0.0),
    "residual_dropout": 0.0,
    "embedding_dropout": 0.0,
    "norm": "rms",
    "pre_norms": True,
    "post_norms": False,
    "query_norms": None,
    "gated": True,
    "fused_qkv": False,
    "fused_gate": False,
    "parallel_residual": False,
    "float32_softmax": True,
    "score_cap": None,
    "logit_cap": None,
    "experts": 0,
    "active_experts": 0,
    "expert_mlp": 0,
    "names": _LLAMA_NAMES,
}
_MISTRAL = _LLAMA | {
    "mlp": ("intermediate_size", 14336),
    "key_heads": ("num_key_value_heads", 8),
    "window": ("sliding_window", 4096),
    "qkv_bias": False,
    "output_bias": False,
    "mlp_bias": False,
}
_QWEN2 = _MISTRAL | {
    "mlp": ("intermediate_size", 22016),
    "vocabulary": ("vocab_size", 151936),
    "key_heads": ("num_key_value_heads", 32),
    "use_window": ("use_sliding_window", False),
    "first_window_layer": ("max_window_layers", 28),
    "qkv_bias": True,
}
_QWEN3 = _QWEN2 | {
    "head_dim": ("head_dim", 128),
    "qkv_bias": ("attention_bias", False),
    "output_bias": ("attention_bias", False),
    "query_norms": "head",
}
_QWEN3_MOE = _QWEN3 | {
    "hidden": ("hidden_size", 2048),
    "layers": ("num_hidden_layers", 24),
    "mlp": ("intermediate_size", 6144),
    "key_heads": ("num_key_value_heads", 4),
    "head_dim": ("head_dim", None),
    "first_window_layer": None,
    "experts": ("num_experts", 128),
    "active_experts": ("num_experts_per_tok", 8),
    "expert_mlp": ("moe_intermediate_size", 768),
    "sparse_step": ("decoder_sparse_step", 1),
}
_MIXTRAL = _MISTRAL | {
    "window": ("sliding_window", None),
    "experts": ("num_local_experts", 8),
    "active_experts": ("num_experts_per_tok", 2),
    "expert_mlp": ("intermediate_size", 14336),
    "names": _LLAMA_NAMES._replace(experts=("w1", "w3", "w2")),
}
_SMOLLM3 = _LLAMA | {
    "hidden": ("hidden_size", 2048),
    "layers": ("num_hidden_layers", 36),
    "heads": ("num_attention_heads", 16),
    "vocabulary": ("vocab_size", 128256),
    "key_heads": ("num_key_value_heads", 4),
    "tied": ("tie_word_embeddings", True),
    "window": ("sliding_window", None),
    "use_window": ("use_sliding_window", False),
    "window_step": ("no_rope_layer_interval", 4),
}
_OLMO2 = _LLAMA | {
    "vocabulary": ("vocab_size", 50304),
    "mlp_bias": False,
    "norm": "rms-float32",
    "pre_norms": False,
    "post_norms": True,
    "query_norms": "projection",
}
_PHI3 = _MISTRAL | {
    "hidden": ("hidden_size", 3072),
    "mlp": ("intermediate_size", 8192),
    "vocabulary": ("vocab_size", 32064),
    "key_heads": ("num_key_value_heads", None),
    "window": ("sliding_window", None),
    "residual_dropout": ("resid_pdrop", 0.0),
    "fused_qkv": True,
    "fused_gate": True,
    "names": _LLAMA_NAMES._replace(qkv=("self_attn.qkv_proj",), mlp_inputs=("mlp.gate_up_proj",)),
}
_GEMMA2 = _LLAMA | {
    "hidden": ("hidden_size", 2304),
    "layers": ("num_hidden_layers", 26),
    "heads": ("num_attention_heads", 8),
    "mlp": ("intermediate_size", 9216),
    "vocabulary": ("vocab_size", 256000),
    "key_heads": ("num_key_value_heads", 4),
    "head_dim": ("head_dim", 256),
    "window": ("sliding_window", 4096),
    "full_step": 2,
    "tied": ("tie_word_embeddings", True),
    "activation": ("hidden_activation", "gelu_pytorch_tanh"),
    "mlp_bias": False,
    "norm": "rms-float32",
    "post_norms": True,
    "score_cap": ("attn_logit_softcapping", 50.0),
    "logit_cap": ("final_logit_softcapping", 30.0),
}
_GEMMA3 = _GEMMA2 | {
    "vocabulary": ("vocab_size", 262208),
    "full_step": ("sliding_window_pattern", 6),
    "query_norms": "head",
    "score_cap": None,
    "logit_cap": ("final_logit_softcapping", None),
}
_GPT_NEOX = _LLAMA | {
    "hidden": ("hidden_size", 6144),
    "layers": ("num_hidden_layers", 44),
    "heads": ("num_attention_heads", 64),
    "mlp": ("intermediate_size", 24576),
    "vocabulary": ("vocab_size", 50432),
    "key_heads": None,
    "head_dim": None,
    "activation": ("hidden_act", "gelu"),
    "qkv_bias": ("attention_bias", True),
    "output_bias": ("attention_bias", True),
    "mlp_bias": True,
    "residual_dropout": ("hidden_dropout", 0.0),
    "embedding_dropout": ("hidden_dropout", 0.0),
    "norm": "layer",
    "gated": False,
    "fused_qkv": True,
    "parallel_residual": ("use_parallel_residual", True),
    "names": Names(
        "gpt_neox.layers.*",
        ("attention.query_key_value",),
        "attention.dense",
        ("mlp.dense_h_to_4h",),
        "mlp.dense_4h_to_h",
    ),
}
_GPT2 = _GPT_NEOX | {
    "hidden": ("n_embd", 768),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "mlp": ("n_inner", None),
    "vocabulary": ("vocab_size", 50257),
    "positions": ("n_positions", 1024),
    "tied": ("tie_word_embeddings", True),
    "activation": ("activation_function", "gelu_new"),
    "qkv_bias": True,
    "output_bias": True,
    "attention_dropout": ("attn_pdrop", 0.1),
    "residual_dropout": ("resid_pdrop", 0.1),
    "embedding_dropout": ("embd_pdrop", 0.1),
    "parallel_residual": False,
    "float32_softmax": False,
    "names": Names("transformer.h.*", ("attn.c_attn",), "attn.c_proj", ("mlp.c_fc",), "mlp.c_proj"),
}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "phi3": _PHI3,
    "granite": _LLAMA,
    "olmo2": _OLMO2,
    "smollm3": _SMOLLM3,
    "mixtral": _MIXTRAL,
    "qwen3_moe": _QWEN3_MOE,
}

# transformers reads these keys under another name too, and prefers that.
OTHER_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "num_experts": "num_local_experts",
    "num_local_experts": "num_experts",
}

# With one of these set, a model does what no formula describes.
UNDESCRIBED_KEYS = (
    "add_cross_attention",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "reorder_and_upcast_attn",
    "router_jitter_noise",
    "use_bidirectional_attention",
)

# Tensors of the MLP's width: those kept for backward besides the output, those alive at once
# during backward, and whether the output is kept. Functions written out in Python keep the most.
_ONE_KERNEL = (1, 2, False)
ACTIVATIONS = {
    "silu": _ONE_KERNEL,
    "swish": _ONE_KERNEL,
    "gelu": _ONE_KERNEL,
    "gelu_pytorch_tanh": _ONE_KERNEL,
    "mish": _ONE_KERNEL,
    "leaky_relu": _ONE_KERNEL,
    "relu": (0, 2, True),
    "relu2": (1, 4, False),
    "quick_gelu": (2, 3, False),
    "gelu_new": (4, 3, False),
    "gelu_fast": (7, 3, False),
}
