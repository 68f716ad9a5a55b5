"""What planning knows of each of transformers' model families and activation functions."""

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
    "window": None,
    "tied": ("tie_word_embeddings", False),
    "activation": ("hidden_act", "silu"),
    "qkv_bias": ("attention_bias", False),
    "output_bias": ("attention_bias", False),
    "mlp_bias": ("mlp_bias", False),
    "attention_dropout": ("attention_dropout", 0.0),
    "residual_dropout": 0.0,
    "embedding_dropout": 0.0,
    "rms_norm": True,
    "gated": True,
    "fused_qkv": False,
    "head_norms": False,
    "parallel_residual": False,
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
    "head_norms": True,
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
    "rms_norm": False,
    "gated": False,
    "fused_qkv": True,
    "parallel_residual": ("use_parallel_residual", True),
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
}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
}

# transformers reads GPT-2's keys under the usual names too, and prefers those.
USUAL_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}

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
