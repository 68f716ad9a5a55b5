"""Reads a decoder's dimensions from its Hugging Face config."""

import numbers
from collections.abc import Mapping
from typing import Any

from hwcfg._model.formulas.families import (
    ACTIVATIONS,
    FAMILIES,
    OTHER_NAMES,
    UNDESCRIBED_KEYS,
)
from hwcfg._model.formulas.shape import Shape, Task

Config = Mapping[str, object]

_LARGEST_DIMENSION = 1 << 24
# save_pretrained always writes these, so a config without one is damaged, not brief.
_SIZE_FIELDS = ("hidden", "layers", "heads", "mlp", "vocabulary")
# For these, transformers takes null to mean "none of that", whatever the default.
_NULLABLE_FIELDS = ("key_heads", "window", "score_cap", "logit_cap")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TASKS: dict[str, Task] = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}


class BadConfig(Exception):
    """Why a config describes no model."""


class NoFormula(Exception):
    """Why no formula describes a config, which a trace may."""


def read_shape(config: Config) -> Shape:
    """The model, or the language model that its `text_config` describes."""
    text_config = config.get("text_config")
    nested = False
    if isinstance(text_config, Mapping) and text_config:
        nested = True
        keys = ("model_type", "tie_word_embeddings")
        inherited = {key: config.get(key) for key in keys}
        own = {k: v for k, v in text_config.items() if v is not None or k not in inherited}
        head = {k: config[k] for k in ("architectures", "id2label", "num_labels") if config.get(k)}
        config = inherited | own | head
    family = _family(config)
    task = head_task(config) or "CAUSAL_LM"
    # Older releases of transformers left every default out of a nested config.
    fields: dict[str, Any] = {
        field: _read_field(config, field, rule, required=field in _SIZE_FIELDS and not nested)
        for field, rule in FAMILIES[family].items()
    }
    hidden, heads, key_heads = fields["hidden"], fields["heads"], fields["key_heads"]
    if not fields["head_dim"] and hidden % heads and family in ("llama", "gpt2", "gpt_neox"):
        raise BadConfig(f"{heads} attention heads do not divide hidden size {hidden}")
    if not fields["head_dim"] and hidden < heads:
        raise BadConfig(f"{heads} attention heads exceed hidden size {hidden}")
    if key_heads and config.get("num_key_value_heads") and heads % key_heads:
        raise BadConfig(
            f"'num_key_value_heads' ({key_heads}) does not divide 'num_attention_heads' ({heads})"
        )
    if fields["active_experts"] > fields["experts"]:
        raise BadConfig(
            f"'num_experts_per_tok' ({fields['active_experts']}) exceeds "
            f"the {fields['experts']} experts"
        )
    fields |= {
        "family": family,
        "task": task,
        "labels": 0 if task == "CAUSAL_LM" else _labels(config),
        "tied": fields["tied"] and task == "CAUSAL_LM",
        "key_heads": key_heads or heads,
        "head_dim": fields["head_dim"] or hidden // heads,
        "mlp": fields["mlp"] or 4 * hidden,
        "window_layers": _window_layers(config, fields) if fields["window"] else 0,
        "windows_last": "first_window_layer" in fields,
        "sparse_layers": _sparse_layers(config, fields) if fields["experts"] else 0,
    }
    return Shape(**{name: fields[name] for name in Shape._fields})


def head_task(config: Config) -> Task | None:
    """The task of the head that `architectures` names, or None for one without a formula."""
    names = config.get("architectures")
    if not names:
        return "CAUSAL_LM"
    if not isinstance(names, list | tuple) or not isinstance(names[0], str):
        raise BadConfig(f"'architectures' must be a list of class names, not {_quoted(names)}")
    return next((task for end, task in _TASKS.items() if names[0].endswith(end)), None)


def _family(config: Config) -> str:
    given = config.get("model_type")
    if given is None:
        raise BadConfig("the key 'model_type' is missing")
    if not isinstance(given, str):
        raise BadConfig(f"'model_type' must be a name, not {_quoted(given)}")
    name = given.strip().lower()
    if name not in FAMILIES:
        raise NoFormula(f"model_type {_quoted(given)} is not one of {', '.join(FAMILIES)}")
    experts = any(config.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS)
    if experts and not FAMILIES[name]["experts"]:
        raise BadConfig(f"the config has a mixture of experts, and model_type {name!r} has none")
    for key in UNDESCRIBED_KEYS:
        if config.get(key):
            raise NoFormula(f"no formula covers {key!r}")
    return name


def _read_field(config: Config, field: str, rule: object, required: bool = False) -> Any:
    if type(rule) is not tuple:
        return rule
    key, default = rule
    if key in OTHER_NAMES and config.get(OTHER_NAMES[key]) is not None:
        key = OTHER_NAMES[key]
    value: Any = config.get(key)
    if value is None:
        if required and default is not None:
            raise BadConfig(f"the key {key!r} is missing")
        return None if key in config and field in _NULLABLE_FIELDS else default

    least = 0 if field in ("window", "first_window_layer") else 1
    number = isinstance(value, int | numbers.Real) and not isinstance(value, bool)
    if isinstance(default, bool):
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif isinstance(default, str):
        if isinstance(value, str) and value.lower() in ACTIVATIONS:
            return value.lower()
        cause = f"{key!r} must be one of {', '.join(ACTIVATIONS)}, not {_quoted(value)}"
        raise NoFormula(cause) if isinstance(value, str) else BadConfig(cause)
    elif field.endswith("_cap"):
        if number and value > 0:
            return value
        expected = "a number above 0"
    elif isinstance(default, float):
        if number and 0 <= value <= 1:
            return value
        expected = "a number from 0 to 1"
    else:
        most = _LARGEST_DIMENSION << 16 if field == "trained_positions" else _LARGEST_DIMENSION
        if number and least <= value <= most and not value % 1:
            return int(value)
        expected = f"a whole number from {least} to {most}"
    raise BadConfig(f"{key!r} must be {expected}, not {_quoted(value)}")


def _labels(config: Config) -> int:
    names = config.get("id2label")
    default = len(names) if isinstance(names, Mapping) and names else 2
    labels: int = _read_field(config, "labels", ("num_labels", default))
    return labels


def _window_layers(config: Config, fields: dict[str, Any]) -> int:
    layers: int = fields["layers"]
    first, full_step, step = map(fields.get, ("first_window_layer", "full_step", "window_step"))
    kinds = config.get("layer_types")
    if not fields.get("use_window", True) and not (step and kinds):
        return 0
    if (first, full_step, step) == (None, None, None):
        return layers
    if isinstance(kinds, list):
        return kinds[:layers].count("sliding_attention")
    if full_step:
        return layers - layers // int(full_step)
    return layers // int(step) if step else max(layers - int(first or 0), 0)


def _sparse_layers(config: Config, fields: dict[str, Any]) -> int:
    layers: int = fields["layers"]
    if "sparse_step" not in fields:
        return layers
    step: int = fields["sparse_step"]
    dense = config.get("mlp_only_layers") or []
    if not isinstance(dense, list | tuple) or not all(isinstance(n, int) for n in dense):
        raise BadConfig(f"'mlp_only_layers' must be a list of layers, not {_quoted(dense)}")
    return layers // step - sum(0 <= n < layers and not (n + 1) % step for n in set(dense))


def _quoted(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
