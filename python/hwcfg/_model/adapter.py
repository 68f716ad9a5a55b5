"""Reads a saved LoRA adapter's config. Its settings become a plan's defaults."""

import re
from collections.abc import Mapping
from typing import Any

from hwcfg._model.description import Model, Parameter
from hwcfg._model.recipe import ALL_LINEAR

AdapterConfig = Mapping[str, Any]

_PEFT_DEFAULT_RANK = 8
# Each of these options trains or saves more tensors than plain LoRA does.
_UNSUPPORTED_OPTIONS = ("use_dora", "layer_replication", "trainable_token_indices", "lora_bias")
_CLASS_NAMES_BY_TASK = {
    "SEQ_CLS": "ModelForSequenceClassification",
    "TOKEN_CLS": "ModelForTokenClassification",
    "QUESTION_ANS": "ModelForQuestionAnswering",
}
# A classifier's new head is trained in full beside the adapters, which a plan does count.
_CLASSIFIER_MODULES = ("classifier", "score", "pre_classifier", "qa_outputs")
# This stack of experts holds two matrices for each expert, so peft gives it twice the rank.
_FUSED_EXPERTS = "gate_up_proj"


class BadAdapter(Exception):
    """The adapter's config is invalid, or needs memory that a plan does not count."""


def with_adapter_head(config: Mapping[str, Any], adapter: AdapterConfig) -> Mapping[str, Any]:
    """Returns the base model's config, changed to have the head that the adapter was made for."""
    class_name = _CLASS_NAMES_BY_TASK.get(str(adapter.get("task_type")))
    return {**config, "architectures": [class_name]} if class_name else config


def lora_defaults(adapter: AdapterConfig, model: Model) -> dict[str, Any]:
    """Returns the adapter's lora_rank, lora_targets, lora_dropout and lora_modules_to_save.

    Raises BadAdapter if a plan with those settings would need less memory than the adapter does.
    """
    peft_type = str(adapter.get("peft_type") or "LORA")
    if peft_type.upper() != "LORA":
        raise BadAdapter(f"its 'peft_type' is {peft_type[:40]!r}, and only LoRA can be planned")
    rank, dropout = adapter.get("r", _PEFT_DEFAULT_RANK), adapter.get("lora_dropout") or 0.0
    if type(rank) is not int or rank < 1:
        raise BadAdapter("its 'r' must be a whole number of at least 1")
    if type(dropout) not in (int, float) or not 0 <= dropout < 1:
        raise BadAdapter("its 'lora_dropout' must be a probability below 1")
    _require_plain_lora(adapter, rank)
    return {
        "lora_rank": rank,
        "lora_targets": _read_targets(adapter, model),
        "lora_dropout": dropout,
        "lora_modules_to_save": _read_modules_to_save(adapter, model),
    }


def _read_modules_to_save(adapter: AdapterConfig, model: Model) -> tuple[str, ...]:
    names = _read_names(adapter, "modules_to_save")
    modules = tuple(name for name in names if name not in _CLASSIFIER_MODULES)
    for module in modules:
        if not any(parameter.is_in_module(module) for parameter in model.savable_parameters):
            raise BadAdapter(
                f"its 'modules_to_save' trains all of {module[:60]!r}, which a plan does not count"
            )
    return modules


def _require_plain_lora(adapter: AdapterConfig, rank: int) -> None:
    for option in _UNSUPPORTED_OPTIONS:
        if adapter.get(option):
            raise BadAdapter(f"it has {option!r}, whose memory a plan does not count")
    if (adapter.get("bias") or "none") != "none":
        raise BadAdapter("its 'bias' trains the base model's biases, which a plan does not count")
    ranks = adapter.get("rank_pattern") or {}
    if not isinstance(ranks, dict) or any(
        type(module_rank) is not int
        or module_rank > (2 * rank if module.endswith(_FUSED_EXPERTS) else rank)
        for module, module_rank in ranks.items()
    ):
        raise BadAdapter("its 'rank_pattern' gives some modules a higher rank than its 'r'")


def _read_names(adapter: AdapterConfig, key: str) -> list[str]:
    names = adapter.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadAdapter(f"its {key!r} must be a list of names")
    return names


def _read_targets(adapter: AdapterConfig, model: Model) -> str | list[str]:
    modules = adapter.get("target_modules")
    # A string is a regular expression, and with no targets peft chooses them itself. In both cases,
    # every linear layer is an upper bound.
    if isinstance(modules, str) or not (modules or adapter.get("target_parameters")):
        return ALL_LINEAR
    # peft may list each layer's modules separately, as in "model.layers.0.mlp.up_proj". A plan
    # adapts every layer in the same way, so this drops everything up to the layer's number.
    targets = {re.sub(r"^.*\b\d+\.", "", name) for name in _read_names(adapter, "target_modules")}
    parameters = model.distinct_parameters
    for target in sorted(targets):
        if not any(parameter.matches_target(target) for parameter in parameters):
            raise BadAdapter(
                f"its 'target_modules' has {target[:60]!r}, which is not a linear layer"
            )
    # peft saves the targets among experts and routers under another key, by their tensors' names.
    for tensor_name in _read_names(adapter, "target_parameters"):
        matches = [parameter for parameter in parameters if _is_named(parameter, tensor_name)]
        if not matches:
            raise BadAdapter(
                f"its 'target_parameters' has {tensor_name[:60]!r}, which is not one of the "
                "model's routers or stacks of experts"
            )
        targets.update(matches[-1].lora_names)
    return sorted(targets)


def _is_named(parameter: Parameter, tensor_name: str) -> bool:
    """Whether the parameter is the router or stack of experts that has this name in the model."""
    matrices = len(parameter.lora_names)
    if parameter.role != "experts":
        return matrices == 1 and tensor_name.endswith("gate.weight")
    if matrices == 2:
        return tensor_name.endswith(_FUSED_EXPERTS)
    return matrices == 1 and tensor_name.endswith("down_proj")
