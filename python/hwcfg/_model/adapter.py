"""A saved LoRA adapter, whose rank, targets and dropout are the defaults for its base model."""

import re
from collections.abc import Mapping
from typing import Any

from hwcfg._model.description import Model
from hwcfg._model.recipe import ALL_LINEAR

AdapterConfig = Mapping[str, Any]

_DEFAULT_RANK = 8  # peft's
# Each of these trains or keeps more than plain LoRA does.
_UNCOUNTED = ("use_dora", "layer_replication", "trainable_token_indices", "lora_bias")
# A classifier's new head is trained whole beside the adapters, and plans count that.
_HEADS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
_HEAD_MODULES = ("classifier", "score", "pre_classifier", "qa_outputs")
_FUSED_EXPERTS = "gate_up_proj"  # two matrices in one tensor, which peft gives twice the rank


class BadAdapter(Exception):
    """Why an adapter cannot be planned."""


def with_adapters_head(config: Mapping[str, Any], adapter: AdapterConfig) -> Mapping[str, Any]:
    """The base model's config, with the head that the adapter was trained for."""
    head = _HEADS.get(str(adapter.get("task_type")))
    return {**config, "architectures": [f"ModelFor{head}"]} if head else config


def lora_defaults(adapter: AdapterConfig, model: Model) -> dict[str, Any]:
    """Its lora_rank, lora_targets and lora_dropout. Raises BadAdapter if those leave memory out."""
    kind = str(adapter.get("peft_type") or "LORA")
    if kind.upper() != "LORA":
        raise BadAdapter(f"its 'peft_type' is {kind[:40]!r}, and only LoRA can be planned")
    rank, dropout = adapter.get("r", _DEFAULT_RANK), adapter.get("lora_dropout") or 0.0
    if type(rank) is not int or rank < 1:
        raise BadAdapter("its 'r' must be a whole number from 1 upward")
    if type(dropout) not in (int, float) or not 0 <= dropout < 1:
        raise BadAdapter("its 'lora_dropout' must be a probability below 1")
    if key := next((key for key in _UNCOUNTED if adapter.get(key)), None):
        raise BadAdapter(f"it has {key!r}, whose memory a plan does not count")
    if (adapter.get("bias") or "none") != "none":
        raise BadAdapter("its 'bias' trains the model's own biases, unlike a plan")
    if whole := [name for name in _names(adapter, "modules_to_save") if name not in _HEAD_MODULES]:
        raise BadAdapter(f"its 'modules_to_save' trains all of {whole[0][:60]!r}, unlike a plan")
    ranks = adapter.get("rank_pattern") or {}
    if not isinstance(ranks, dict) or any(
        type(own) is not int or own > rank * (2 if name.endswith(_FUSED_EXPERTS) else 1)
        for name, own in ranks.items()
    ):
        raise BadAdapter("its 'rank_pattern' gives some modules more than its one rank, 'r'")
    return {"lora_rank": rank, "lora_targets": _targets(adapter, model), "lora_dropout": dropout}


def _names(adapter: AdapterConfig, key: str) -> list[str]:
    names = adapter.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadAdapter(f"its {key!r} must be a list of names")
    return names


def _targets(adapter: AdapterConfig, model: Model) -> str | list[str]:
    modules = adapter.get("target_modules")
    # A regular expression, or peft's own choice, takes in no more than every linear layer.
    if isinstance(modules, str) or not (modules or adapter.get("target_parameters")):
        return ALL_LINEAR
    # peft may list each layer's modules apart. A plan adapts all layers alike.
    names = {re.sub(r"^.*\b\d+\.", "", name) for name in _names(adapter, "target_modules")}
    parameters = model.distinct_parameters
    for name in sorted(names):
        if not any(parameter.matches_target(name) for parameter in parameters):
            raise BadAdapter(f"its 'target_modules' has {name[:60]!r}, which is no linear layer")
    # peft saves the targets among experts and routers as the names of bare tensors.
    bare = {(p.role == "experts", len(p.lora_names)): p.lora_names for p in parameters}
    kinds = {"gate.weight": (False, 1), _FUSED_EXPERTS: (True, 2), "down_proj": (True, 1)}
    for tensor in _names(adapter, "target_parameters"):
        kind = next((kind for end, kind in kinds.items() if tensor.endswith(end)), None)
        if kind not in bare:
            raise BadAdapter(f"its 'target_parameters' has {tensor[:60]!r}, unlike a plan")
        names.update(bare[kind])
    return sorted(names)
