"""Reads a decoder's dimensions from its Hugging Face config."""

import numbers
from collections.abc import Mapping
from typing import Any

from hwcfg._model.formulas.families import (
    ACTIVATION_FUNCTIONS,
    FAMILIES,
    KEY_ALIASES,
    KEYS_WITHOUT_FORMULA,
    ConfigKey,
)
from hwcfg._model.formulas.shape import LayerSet, Shape, Task

Config = Mapping[str, object]

_MAX_DIMENSION = 1 << 24
_MAX_TRAINED_POSITIONS = 1 << 40
# save_pretrained() always writes these, so a config that lacks one of them is damaged.
_REQUIRED_FIELDS = ("hidden_size", "num_layers", "num_heads", "intermediate_size", "vocab_size")
_SOFTCAP_FIELDS = ("attention_softcap", "logit_softcap")
# For these, an explicit null turns the feature off. For the others, it selects the default.
_NULLABLE_FIELDS = ("num_kv_heads", "sliding_window", *_SOFTCAP_FIELDS)
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TASKS_BY_CLASS_SUFFIX: dict[str, Task] = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}


class BadConfig(Exception):
    """The config is invalid, or asks for something that cannot be planned at all."""


class NoFormula(Exception):
    """No formula covers the config, but a trace may be able to describe it."""


def read_shape(config: Config) -> Shape:
    """Returns the shape of the model or, if the config has a `text_config`, of its language model.

    Raises BadConfig or NoFormula.
    """
    language_config = _language_model_config(config)
    # Older releases of transformers left every default value out of a nested config.
    required_fields = () if language_config else _REQUIRED_FIELDS
    config = language_config or config
    family = _read_family(config)
    task = read_task(config) or "CAUSAL_LM"
    fields: dict[str, Any] = dict(FAMILIES[family])
    for field, key in FAMILIES[family].items():
        if isinstance(key, ConfigKey):
            fields[field] = _read_field(config, field, key, is_required=field in required_fields)
    _check_consistency(config, family, fields)

    hidden_size, num_heads = fields["hidden_size"], fields["num_heads"]
    windowed = _sliding_window_layers(config, fields)
    fields |= {
        "family": family,
        "task": task,
        "num_labels": 0 if task == "CAUSAL_LM" else _count_labels(config),
        "tied_head": fields["tied_head"] and task == "CAUSAL_LM",
        "num_kv_heads": fields["num_kv_heads"] or num_heads,
        "head_dim": fields["head_dim"] or hidden_size // num_heads,
        "intermediate_size": fields["intermediate_size"] or 4 * hidden_size,
        "sliding_window_layers": windowed.size,
        "sliding_window_layers_last": "first_window_layer" in fields,
        # Unlike some families' attention, the cache always follows `layer_types`.
        "window_caches": (windowed.size and _listed_window_layers(config, fields)) or windowed,
        "expert_layers": _expert_layers(config, fields),
    }
    return Shape._make([fields[name] for name in Shape._fields])


def read_task(config: Config) -> Task | None:
    """Returns the task of the class that `architectures` names, or None if it has no formula."""
    classes = config.get("architectures")
    if not classes:
        return "CAUSAL_LM"
    if not isinstance(classes, list | tuple) or not isinstance(classes[0], str):
        raise BadConfig(f"'architectures' must be a list of class names, not {_brief(classes)}")
    for suffix, task in _TASKS_BY_CLASS_SUFFIX.items():
        if classes[0].endswith(suffix):
            return task
    return None


def _language_model_config(config: Config) -> Config | None:
    """Returns the nested `text_config`, if any, with the keys that it takes from the outer one."""
    text_config = config.get("text_config")
    if not isinstance(text_config, Mapping) or not text_config:
        return None
    merged = dict(text_config)
    for key in ("model_type", "tie_word_embeddings"):
        if merged.get(key) is None:
            merged[key] = config.get(key)
    for key in ("architectures", "id2label", "num_labels"):  # The outer model has the head.
        if config.get(key):
            merged[key] = config[key]
    return merged


def _read_family(config: Config) -> str:
    model_type = config.get("model_type")
    if model_type is None:
        raise BadConfig("the key 'model_type' is missing")
    if not isinstance(model_type, str):
        raise BadConfig(f"'model_type' must be a name, not {_brief(model_type)}")
    family = model_type.strip().lower()
    if family not in FAMILIES:
        raise NoFormula(f"model_type {_brief(model_type)} is not one of {', '.join(FAMILIES)}")
    has_experts = any(config.get(key) not in (None, 0, 1) for key in _EXPERT_COUNT_KEYS)
    if has_experts and not FAMILIES[family]["num_experts"]:
        raise BadConfig(f"the config has a mixture of experts, and model_type {family!r} has none")
    for key in KEYS_WITHOUT_FORMULA:
        if config.get(key):
            raise NoFormula(f"no formula covers {key!r}")
    return family


def _read_field(config: Config, field: str, key: ConfigKey, *, is_required: bool = False) -> Any:
    """Returns the validated value of a key. The type of its default says what is valid."""
    name, default = key
    if name in KEY_ALIASES and config.get(KEY_ALIASES[name]) is not None:
        name = KEY_ALIASES[name]
    value: Any = config.get(name)
    if value is None:
        if is_required and default is not None:
            raise BadConfig(f"the key {name!r} is missing")
        return None if name in config and field in _NULLABLE_FIELDS else default

    # `int` comes first because it is much faster to check than the abstract class.
    is_number = isinstance(value, int | numbers.Real) and not isinstance(value, bool)
    if field == "activation":
        if isinstance(value, str) and value.lower() in ACTIVATION_FUNCTIONS:
            return value.lower()
        cause = f"{name!r} must be one of {', '.join(ACTIVATION_FUNCTIONS)}, not {_brief(value)}"
        raise NoFormula(cause) if isinstance(value, str) else BadConfig(cause)
    if field in _SOFTCAP_FIELDS:
        if is_number and value > 0:
            return value
        expected = "a number above 0"
    elif isinstance(default, bool):
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif isinstance(default, float):
        if is_number and 0 <= value <= 1:
            return value
        expected = "a number from 0 to 1"
    else:
        minimum = 0 if field in ("sliding_window", "first_window_layer") else 1
        maximum = _MAX_TRAINED_POSITIONS if field == "trained_positions" else _MAX_DIMENSION
        if is_number and minimum <= value <= maximum and value % 1 == 0:
            return int(value)
        expected = f"a whole number from {minimum} to {maximum}"
    raise BadConfig(f"{name!r} must be {expected}, not {_brief(value)}")


def _check_consistency(config: Config, family: str, fields: dict[str, Any]) -> None:
    """Raises BadConfig if values that are each valid contradict one another."""
    hidden_size, heads, kv_heads = (
        fields["hidden_size"],
        fields["num_heads"],
        fields["num_kv_heads"],
    )
    if not fields["head_dim"]:
        # The other families round the size of a head down.
        if hidden_size % heads and family in ("llama", "gpt2", "gpt_neox"):
            raise BadConfig(f"{heads} attention heads do not divide hidden size {hidden_size}")
        if hidden_size < heads:
            raise BadConfig(f"{heads} attention heads exceed hidden size {hidden_size}")
    if kv_heads and config.get("num_key_value_heads") and heads % kv_heads:
        raise BadConfig(
            f"'num_key_value_heads' ({kv_heads}) does not divide 'num_attention_heads' ({heads})"
        )
    if fields["experts_per_token"] > fields["num_experts"]:
        raise BadConfig(
            f"'num_experts_per_tok' ({fields['experts_per_token']}) exceeds "
            f"the {fields['num_experts']} experts"
        )


def _count_labels(config: Config) -> int:
    id2label = config.get("id2label")
    default = len(id2label) if isinstance(id2label, Mapping) and id2label else 2
    count: int = _read_field(config, "num_labels", ConfigKey("num_labels", default))
    return count


def _listed_window_layers(config: Config, fields: dict[str, Any]) -> LayerSet | None:
    layer_types = config.get("layer_types")
    if not isinstance(layer_types, list):
        return None
    numbered = enumerate(layer_types[: fields["num_layers"]])
    return LayerSet(frozenset(index for index, kind in numbered if kind == "sliding_attention"))


def _every(interval: int, layers: int) -> range:
    """Returns the last layer of each run of `interval` layers."""
    return range(interval - 1, layers, interval)


def _sliding_window_layers(config: Config, fields: dict[str, Any]) -> LayerSet:
    if not fields["sliding_window"]:
        return LayerSet()
    layers: int = fields["num_layers"]
    first_window_layer: int | None = fields.get("first_window_layer")
    full_attention_interval: int | None = fields.get("full_attention_interval")
    window_interval: int | None = fields.get("window_interval")
    layer_types = config.get("layer_types")
    # In SmolLM3, the family with a window_interval, `layer_types` overrides use_sliding_window.
    if not fields.get("use_sliding_window", True) and not (window_interval and layer_types):
        return LayerSet()
    # A family with no pattern of layers ignores `layer_types`, and has a window in every layer.
    if first_window_layer is None and not full_attention_interval and not window_interval:
        return LayerSet(range(layers))
    if listed := _listed_window_layers(config, fields):
        return listed
    if full_attention_interval:
        return LayerSet(range(layers), without=_every(full_attention_interval, layers))
    if window_interval:
        return LayerSet(_every(window_interval, layers))
    return LayerSet(range(first_window_layer or 0, layers))


def _expert_layers(config: Config, fields: dict[str, Any]) -> LayerSet:
    if not fields["num_experts"]:
        return LayerSet()
    layers: int = fields["num_layers"]
    if "moe_interval" not in fields:
        return LayerSet(range(layers))
    dense = config.get("mlp_only_layers") or []
    if not isinstance(dense, list | tuple) or not all(isinstance(index, int) for index in dense):
        raise BadConfig(f"'mlp_only_layers' must be a list of layers, not {_brief(dense)}")
    sparse = _every(fields["moe_interval"], layers)
    return LayerSet(sparse, without=frozenset(index for index in dense if index in sparse))


def _brief(value: object) -> str:
    """Formats a config's value for an error message, in 60 characters at most."""
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
