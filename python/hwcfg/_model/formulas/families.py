"""The model families that have formulas, and the activation functions that they can use.

The keys and defaults are those of transformers 5.27's configuration classes (December 2026).
"""

from typing import NamedTuple


class ConfigKey(NamedTuple):
    """A key of a config, and the default that transformers uses if the key is absent.

    If the default is None, the feature is off or its value follows from the other keys.
    """

    name: str
    default: object


class ModuleNames(NamedTuple):
    """The names of a layer's modules, against which lora_targets is matched.

    `layer` is the prefix of all the others but `embedding` and `after_embedding`, which are all the
    modules with tensors outside the layers. The experts' matrices are not modules, and their names
    are the ones that peft accepts for them.
    """

    layer: str
    qkv: tuple[str, ...]
    attention_output: str
    mlp_inputs: tuple[str, ...]
    mlp_output: str
    embedding: str = "model.embed_tokens"
    after_embedding: tuple[str, ...] = ("model.rotary_emb", "model.norm", "lm_head")
    expert_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    expert_output: str = "down_proj"


_LLAMA_NAMES = ModuleNames(
    "model.layers.*",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj",
)

# Each entry of a family sets a field of Shape, either to a constant or from a key of the config.
# A few entries are not fields, and say which layers have a sliding window or experts:
#   use_sliding_window       If it is False, no layer has a window.
#   first_window_layer       The layers from this index on have a window.
#   window_interval          Every n-th layer has a window.
#   full_attention_interval  Every n-th layer has no window, and all the others have one.
#   moe_interval             Every n-th layer has experts.
_LLAMA: dict[str, object] = {
    "hidden_size": ConfigKey("hidden_size", 4096),
    "num_layers": ConfigKey("num_hidden_layers", 32),
    "num_heads": ConfigKey("num_attention_heads", 32),
    "intermediate_size": ConfigKey("intermediate_size", 11008),
    "vocab_size": ConfigKey("vocab_size", 32000),
    "num_kv_heads": ConfigKey("num_key_value_heads", None),
    "head_dim": ConfigKey("head_dim", None),
    "learned_positions": 0,
    "trained_positions": ConfigKey("max_position_embeddings", None),
    "sliding_window": None,
    "tied_head": ConfigKey("tie_word_embeddings", False),
    "activation": ConfigKey("hidden_act", "silu"),
    "qkv_bias": ConfigKey("attention_bias", False),
    "attention_output_bias": ConfigKey("attention_bias", False),
    "mlp_bias": ConfigKey("mlp_bias", False),
    "attention_dropout": ConfigKey("attention_dropout", 0.0),
    "residual_dropout": 0.0,
    "embedding_dropout": 0.0,
    "norm": "rms",
    "pre_norms": True,
    "post_norms": False,
    "qk_norms": None,
    "gated_mlp": True,
    "fused_qkv": False,
    "fused_gate_up": False,
    "parallel_residual": False,
    "float32_softmax": True,
    "attention_softcap": None,
    "logit_softcap": None,
    "num_experts": 0,
    "experts_per_token": 0,
    "moe_intermediate_size": 0,
    "module_names": _LLAMA_NAMES,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": ConfigKey("intermediate_size", 14336),
    "num_kv_heads": ConfigKey("num_key_value_heads", 8),
    "sliding_window": ConfigKey("sliding_window", 4096),
    "qkv_bias": False,
    "attention_output_bias": False,
    "mlp_bias": False,
}
_QWEN2 = _MISTRAL | {
    "intermediate_size": ConfigKey("intermediate_size", 22016),
    "vocab_size": ConfigKey("vocab_size", 151936),
    "num_kv_heads": ConfigKey("num_key_value_heads", 32),
    "use_sliding_window": ConfigKey("use_sliding_window", False),
    "first_window_layer": ConfigKey("max_window_layers", 28),
    "qkv_bias": True,
}
_QWEN3 = _QWEN2 | {
    "head_dim": ConfigKey("head_dim", 128),
    "qkv_bias": ConfigKey("attention_bias", False),
    "attention_output_bias": ConfigKey("attention_bias", False),
    "qk_norms": "head",
}
_QWEN3_MOE = _QWEN3 | {
    "hidden_size": ConfigKey("hidden_size", 2048),
    "num_layers": ConfigKey("num_hidden_layers", 24),
    "intermediate_size": ConfigKey("intermediate_size", 6144),
    "num_kv_heads": ConfigKey("num_key_value_heads", 4),
    "head_dim": ConfigKey("head_dim", None),
    "first_window_layer": None,
    "num_experts": ConfigKey("num_experts", 128),
    "experts_per_token": ConfigKey("num_experts_per_tok", 8),
    "moe_intermediate_size": ConfigKey("moe_intermediate_size", 768),
    "moe_interval": ConfigKey("decoder_sparse_step", 1),
}
_MIXTRAL = _MISTRAL | {
    "sliding_window": ConfigKey("sliding_window", None),
    "num_experts": ConfigKey("num_local_experts", 8),
    "experts_per_token": ConfigKey("num_experts_per_tok", 2),
    "moe_intermediate_size": ConfigKey("intermediate_size", 14336),
    "module_names": _LLAMA_NAMES._replace(expert_inputs=("w1", "w3"), expert_output="w2"),
}
_SMOLLM3 = _LLAMA | {
    "hidden_size": ConfigKey("hidden_size", 2048),
    "num_layers": ConfigKey("num_hidden_layers", 36),
    "num_heads": ConfigKey("num_attention_heads", 16),
    "vocab_size": ConfigKey("vocab_size", 128256),
    "num_kv_heads": ConfigKey("num_key_value_heads", 4),
    "tied_head": ConfigKey("tie_word_embeddings", True),
    "sliding_window": ConfigKey("sliding_window", None),
    "use_sliding_window": ConfigKey("use_sliding_window", False),
    "window_interval": ConfigKey("no_rope_layer_interval", 4),
}
_OLMO2 = _LLAMA | {
    "vocab_size": ConfigKey("vocab_size", 50304),
    "mlp_bias": False,
    "norm": "rms-float32",
    "pre_norms": False,
    "post_norms": True,
    "qk_norms": "projection",
}
_PHI3 = _MISTRAL | {
    "hidden_size": ConfigKey("hidden_size", 3072),
    "intermediate_size": ConfigKey("intermediate_size", 8192),
    "vocab_size": ConfigKey("vocab_size", 32064),
    "num_kv_heads": ConfigKey("num_key_value_heads", None),
    "sliding_window": ConfigKey("sliding_window", None),
    "residual_dropout": ConfigKey("resid_pdrop", 0.0),
    "fused_qkv": True,
    "fused_gate_up": True,
    "module_names": _LLAMA_NAMES._replace(
        qkv=("self_attn.qkv_proj",), mlp_inputs=("mlp.gate_up_proj",)
    ),
}
_GEMMA2 = _LLAMA | {
    "hidden_size": ConfigKey("hidden_size", 2304),
    "num_layers": ConfigKey("num_hidden_layers", 26),
    "num_heads": ConfigKey("num_attention_heads", 8),
    "intermediate_size": ConfigKey("intermediate_size", 9216),
    "vocab_size": ConfigKey("vocab_size", 256000),
    "num_kv_heads": ConfigKey("num_key_value_heads", 4),
    "head_dim": ConfigKey("head_dim", 256),
    "sliding_window": ConfigKey("sliding_window", 4096),
    "full_attention_interval": 2,
    "tied_head": ConfigKey("tie_word_embeddings", True),
    "activation": ConfigKey("hidden_activation", "gelu_pytorch_tanh"),
    "mlp_bias": False,
    "norm": "rms-float32",
    "post_norms": True,
    "attention_softcap": ConfigKey("attn_logit_softcapping", 50.0),
    "logit_softcap": ConfigKey("final_logit_softcapping", 30.0),
}
_GEMMA3 = _GEMMA2 | {
    "vocab_size": ConfigKey("vocab_size", 262208),
    "full_attention_interval": ConfigKey("sliding_window_pattern", 6),
    "qk_norms": "head",
    "attention_softcap": None,
    "logit_softcap": ConfigKey("final_logit_softcapping", None),
}
_GPT_NEOX = _LLAMA | {
    "hidden_size": ConfigKey("hidden_size", 6144),
    "num_layers": ConfigKey("num_hidden_layers", 44),
    "num_heads": ConfigKey("num_attention_heads", 64),
    "intermediate_size": ConfigKey("intermediate_size", 24576),
    "vocab_size": ConfigKey("vocab_size", 50432),
    "num_kv_heads": None,
    "head_dim": None,
    "activation": ConfigKey("hidden_act", "gelu"),
    "qkv_bias": ConfigKey("attention_bias", True),
    "attention_output_bias": ConfigKey("attention_bias", True),
    "mlp_bias": True,
    "residual_dropout": ConfigKey("hidden_dropout", 0.0),
    "embedding_dropout": ConfigKey("hidden_dropout", 0.0),
    "norm": "layer",
    "gated_mlp": False,
    "fused_qkv": True,
    "parallel_residual": ConfigKey("use_parallel_residual", True),
    "module_names": ModuleNames(
        "gpt_neox.layers.*",
        ("attention.query_key_value",),
        "attention.dense",
        ("mlp.dense_h_to_4h",),
        "mlp.dense_4h_to_h",
        "gpt_neox.embed_in",
        ("gpt_neox.rotary_emb", "gpt_neox.final_layer_norm", "lm_head"),
    ),
}
_GPT2 = _GPT_NEOX | {
    "hidden_size": ConfigKey("n_embd", 768),
    "num_layers": ConfigKey("n_layer", 12),
    "num_heads": ConfigKey("n_head", 12),
    "intermediate_size": ConfigKey("n_inner", None),
    "vocab_size": ConfigKey("vocab_size", 50257),
    "learned_positions": ConfigKey("n_positions", 1024),
    "tied_head": ConfigKey("tie_word_embeddings", True),
    "activation": ConfigKey("activation_function", "gelu_new"),
    "qkv_bias": True,
    "attention_output_bias": True,
    "attention_dropout": ConfigKey("attn_pdrop", 0.1),
    "residual_dropout": ConfigKey("resid_pdrop", 0.1),
    "embedding_dropout": ConfigKey("embd_pdrop", 0.1),
    "parallel_residual": False,
    "float32_softmax": False,
    "module_names": ModuleNames(
        "transformer.h.*",
        ("attn.c_attn",),
        "attn.c_proj",
        ("mlp.c_fc",),
        "mlp.c_proj",
        "transformer.wte",
        ("transformer.wpe", "transformer.ln_f", "lm_head"),
    ),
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

# transformers accepts an alias for each of these keys, and prefers the alias if a config has both.
KEY_ALIASES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "num_experts": "num_local_experts",
    "num_local_experts": "num_experts",
}

# Each of these keys turns on a feature that the formulas do not cover.
KEYS_WITHOUT_FORMULA = (
    "add_cross_attention",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "reorder_and_upcast_attn",
    "router_jitter_noise",
    "use_bidirectional_attention",
)


class ActivationFunction(NamedTuple):
    """The memory of an activation function, counted in tensors of the same size as its input.

    A function that transformers writes as several torch operations needs more than a single kernel.

    Attributes:
        saved_tensors: The tensors that it saves for backward, other than its output.
        backward_tensors: The most tensors that its backward pass holds at once beside those.
        saves_output: Whether it also saves its output.
    """

    saved_tensors: int
    backward_tensors: int
    saves_output: bool = False

    @property
    def is_one_kernel(self) -> bool:
        return self.backward_tensors == _ONE_KERNEL.backward_tensors


_ONE_KERNEL = ActivationFunction(saved_tensors=1, backward_tensors=2)
ACTIVATION_FUNCTIONS = {
    "silu": _ONE_KERNEL,
    "swish": _ONE_KERNEL,
    "gelu": _ONE_KERNEL,
    "gelu_pytorch_tanh": _ONE_KERNEL,
    "mish": _ONE_KERNEL,
    "leaky_relu": _ONE_KERNEL,
    "relu": ActivationFunction(saved_tensors=0, backward_tensors=2, saves_output=True),
    "relu2": ActivationFunction(saved_tensors=1, backward_tensors=4),
    "quick_gelu": ActivationFunction(saved_tensors=2, backward_tensors=3),
    "gelu_new": ActivationFunction(saved_tensors=4, backward_tensors=3),
    "gelu_fast": ActivationFunction(saved_tensors=7, backward_tensors=3),
}
