"""A model's dimensions, from its Hugging Face config or from its size alone."""

import errno
import numbers
import os
from collections.abc import Mapping

from hwcfg._base import Record
from hwcfg._base.arguments import finite_number
from hwcfg._training.planning.families import ACTIVATIONS, FAMILIES, USUAL_NAMES

_LARGEST_DIMENSION = 1 << 24
_SIZE_RANGE_BILLIONS = (1e-4, 1e5)
_CONFIG_LIMIT_MIB = 16
# save_pretrained always writes these, so a config without one is damaged, not brief.
_SIZE_FIELDS = ("hidden", "layers", "heads", "mlp", "vocabulary")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")

Linear = tuple[int, int, bool]  # inputs, outputs, bias


class Shape(Record):
    description: str
    parameters: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    mlp: int
    vocabulary: int
    positions: int  # rows of a learned position table; 0 for rotary positions
    window: int | None
    window_layers: int
    tied: bool
    activation: str
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    attention_dropout: float
    residual_dropout: float
    embedding_dropout: float
    rms_norm: bool
    gated: bool
    fused_qkv: bool
    head_norms: bool
    parallel_residual: bool

    def linears(self) -> list[Linear]:
        """One layer's matrices, in the order of the model's parameters."""
        queries, keys = self.heads * self.head_dim, self.key_heads * self.head_dim
        widths = [queries + 2 * keys] if self.fused_qkv else [queries, keys, keys]
        return [
            *((self.hidden, width, self.qkv_bias) for width in widths),
            (queries, self.hidden, self.output_bias),
            *[(self.hidden, self.mlp, self.mlp_bias)] * (2 if self.gated else 1),
            (self.mlp, self.hidden, self.mlp_bias),
        ]

    def layer_parameters(self) -> int:
        norms = 2 * self._norm_parameters() + 2 * self.head_dim * self.head_norms
        return norms + sum((inputs + bias) * outputs for inputs, outputs, bias in self.linears())

    def outer_parameters(self) -> int:
        """Those outside the layers: embeddings, the last norm and the head."""
        rows = self.vocabulary * (1 if self.tied else 2) + self.positions
        return rows * self.hidden + self._norm_parameters()

    def _norm_parameters(self) -> int:
        return self.hidden * (1 if self.rms_norm else 2)


class _Unusable(Exception):
    """Why a config cannot be planned for."""


def read_shape(model: object) -> Shape:
    if isinstance(model, numbers.Real):
        return _typical_shape(finite_number("model", model))
    source = "model config"
    if isinstance(model, str | os.PathLike):
        source = os.fspath(model)
        if os.path.isdir(source):
            source = os.path.join(source, "config.json")
        model = _read_file(source)
    elif not isinstance(model, Mapping) and hasattr(model, "to_dict"):
        model = model.to_dict()
    if not isinstance(model, Mapping):
        raise TypeError(
            "model must be a config (a dict, a config.json, its folder or an object with "
            f"to_dict()) or a size in billions, not {type(model).__name__}"
        )
    try:
        return _configured_shape(model)
    except _Unusable as cause:
        raise ValueError(
            f"{source}: {cause}. For a typical dense model's figures, "
            "give the size in billions of parameters instead, such as 7"
        ) from None


def _read_file(path: str) -> Mapping[str, object]:
    from hwcfg._base.user_files import read_json_object  # json takes longer to import than a plan

    try:
        return read_json_object(path, limit_mib=_CONFIG_LIMIT_MIB)
    except FileNotFoundError:
        advice = "no such file; give a local config.json, its folder, or a size in billions"
        raise FileNotFoundError(errno.ENOENT, advice, path) from None


def _typical_shape(billions: float) -> Shape:
    least, most = _SIZE_RANGE_BILLIONS
    if not least <= billions <= most:
        raise ValueError(
            f"model is a size in billions of parameters, from {least:g} to {most:,.0f}, "
            f"not {billions:g}"
        )
    parameters = round(billions * 1e9)
    # A layer has about 12 * hidden^2 parameters, and published models about hidden / 100 layers.
    heads = max(round((parameters * 100 / 12) ** (1 / 3) / 64), 1)
    hidden = heads * 64
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "intermediate_size": hidden * 8 // 3,
        "vocab_size": min(50304, parameters // (3 * hidden)),
        "tie_word_embeddings": billions < 1,
    }
    shape = _configured_shape(config)
    layers = max(round((parameters - shape.outer_parameters()) / shape.layer_parameters()), 1)
    shape = _configured_shape(config | {"num_hidden_layers": layers})
    assumed = {"parameters": parameters, "description": f"assumed to be {shape.description}"}
    return Shape(**shape._asdict() | assumed)


def _configured_shape(config: Mapping[str, object]) -> Shape:
    text_config = config.get("text_config")
    nested = False
    if isinstance(text_config, Mapping) and text_config:
        nested = True
        inherited = {key: config.get(key) for key in ("model_type", "tie_word_embeddings")}
        own = {k: v for k, v in text_config.items() if v is not None or k not in inherited}
        config = inherited | own
    name = _family_name(config)
    # Older releases of transformers left every default out of a nested config.
    fields = {
        field: _read_field(config, field, rule, required=field in _SIZE_FIELDS and not nested)
        for field, rule in FAMILIES[name].items()
    }
    use_window, first_layer = fields.pop("use_window", True), fields.pop("first_window_layer", None)
    given = Shape(**fields)
    if not given.head_dim and given.hidden % given.heads and name in ("llama", "gpt2", "gpt_neox"):
        raise _Unusable(f"{given.heads} attention heads do not divide hidden size {given.hidden}")
    if not given.head_dim and given.hidden < given.heads:
        raise _Unusable(f"{given.heads} attention heads exceed hidden size {given.hidden}")
    if given.key_heads and config.get("num_key_value_heads") and given.heads % given.key_heads:
        raise _Unusable(
            f"'num_key_value_heads' ({given.key_heads}) does not divide "
            f"'num_attention_heads' ({given.heads})"
        )
    windowed = given.window and use_window
    fields |= {
        "key_heads": given.key_heads or given.heads,
        "head_dim": given.head_dim or given.hidden // given.heads,
        "mlp": given.mlp or 4 * given.hidden,
        "window_layers": _window_layers(config, given.layers, first_layer) if windowed else 0,
    }
    shape = Shape(**fields)
    description = (
        f"{name} with {shape.layers} layers, hidden size {shape.hidden}, "
        f"MLP {shape.mlp} and vocabulary {shape.vocabulary}"
    )
    if nested:
        description += ", the language model only"
    if config.get("quantization_config"):
        description += ", taken as not quantized"
    parameters = shape.layers * shape.layer_parameters() + shape.outer_parameters()
    return Shape(**fields, parameters=parameters, description=description)


def _family_name(config: Mapping[str, object]) -> str:
    given = config.get("model_type")
    if given is None:
        raise _Unusable("the key 'model_type' is missing")
    name = given.strip().lower() if isinstance(given, str) else ""
    experts = any(config.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS)
    if experts or "moe" in name or name == "mixtral":
        raise _Unusable(f"{_quoted(given)} is a mixture-of-experts model, which is not supported")
    if name not in FAMILIES:
        raise _Unusable(f"model_type {_quoted(given)} is not one of {', '.join(FAMILIES)}")
    if config.get("add_cross_attention"):
        raise _Unusable("'add_cross_attention' is not supported")
    return name


def _read_field(config: Mapping[str, object], field: str, rule: object, required: bool) -> object:
    if not isinstance(rule, tuple):
        return rule
    key, default = rule
    if key in USUAL_NAMES and config.get(USUAL_NAMES[key]) is not None:
        key = USUAL_NAMES[key]
    value = config.get(key)
    if value is None:
        if required and default is not None:
            raise _Unusable(f"the key {key!r} is missing")
        # For these two, transformers takes null to mean "none of that", whatever the default.
        return None if key in config and field in ("key_heads", "window") else default

    least = 0 if field in ("window", "first_window_layer") else 1
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if isinstance(default, bool):
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif isinstance(default, str):
        if isinstance(value, str) and value.lower() in ACTIVATIONS:
            return value.lower()
        expected = f"one of {', '.join(ACTIVATIONS)}"
    elif isinstance(default, float):
        if number and 0 <= value <= 1:  # type: ignore[operator]
            return value
        expected = "a number from 0 to 1"
    else:
        if number and least <= value <= _LARGEST_DIMENSION and not value % 1:  # type: ignore[operator]
            return int(value)  # type: ignore[call-overload]
        expected = f"a whole number from {least} to {_LARGEST_DIMENSION}"
    raise _Unusable(f"{key!r} must be {expected}, not {_quoted(value)}")


def _window_layers(config: Mapping[str, object], layers: int, first_layer: object) -> int:
    if not isinstance(first_layer, int):
        return layers
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        return kinds[:layers].count("sliding_attention")
    return max(layers - first_layer, 0)


def _quoted(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
