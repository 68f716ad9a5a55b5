"""Gives a transformers model the attention implementation that is planned for."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hwcfg._model.description import PassSettings
from hwcfg._model.kernel_rules import Attention, default_attention
from hwcfg._model.tracing import patches
from hwcfg._model.tracing.kernels import FusedAttention
from hwcfg._model.tracing.parameters import pretrained

# Names that transformers has no mask for, as it builds none for FlashAttention.
_WHOLE_ROWS, _PADDED_ROWS = "hwcfg_whole_rows", "hwcfg_padded_rows"
_REPLACEABLE = re.compile("sdpa|flash|flex")


def configs_of(modules: list[nn.Module]) -> list[tuple[Any, Any]]:
    """Each config, with the innermost transformers model that it configures or belongs to."""
    found = {}
    for model in (module for module in modules if pretrained(module) is module):
        configs = [model.config]
        for config in configs:
            found[id(config)] = config, model
            configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return list(found.values())


def groups_keys(config: Any) -> bool:
    """Whether it may have fewer heads of keys than of queries."""
    keys, queries = (vars(config).get(f"num_{kind}_heads") for kind in ("key_value", "attention"))
    return keys is not None and keys != queries


def implementations(model: Any, *, is_built: bool = False) -> tuple[Attention, ...]:
    """A model that the user has built is offered none that keeps less than its own."""
    if model is None:
        return ("sdpa",)  # the default, under which a module runs as it is written
    own = str(model.config._attn_implementation)
    if is_built and own == "eager":
        return ("eager",)
    names: list[Attention] = ["sdpa"] if model._supports_sdpa else []
    has_flash = getattr(model, "_supports_flash_attn", False) and (not is_built or "flash" in own)
    if has_flash and model._can_set_attn_implementation():
        names += ["flash_attention_2", "flash_attention_3"]
    return (*names, "eager")


@contextlib.contextmanager
def chosen(configs: list[tuple[Any, Any]], run: PassSettings, *, is_built: bool) -> Iterator[None]:
    """A part that lacks the planned one runs SDPA or else its eager code, as it does by default."""
    before = [config._attn_implementation for config, _ in configs]
    offered = [implementations(owner, is_built=is_built) for _, owner in configs]
    for (config, _), name, own in zip(configs, before, offered, strict=True):
        if is_built and not _is_replaceable(str(name)):
            continue  # it is eager code, or a function of the user's
        usual = default_attention(own)
        is_offered = run.attn_implementation in own
        config._attn_implementation_internal = _registered(run) if is_offered else usual
    try:
        yield
    finally:
        for (config, _), previous in zip(configs, before, strict=True):
            config._attn_implementation_internal = previous


def _is_replaceable(name: str) -> bool:
    """Whether it is a fused kernel, and no function that the user has registered."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function = ALL_ATTENTION_FUNCTIONS.get(name)
    return bool(_REPLACEABLE.search(name)) and (not function or patches.is_from_library(function))


def _registered(run: PassSettings) -> str:
    if not run.attn_implementation.startswith("flash"):
        return run.attn_implementation
    from transformers import AttentionInterface

    name = _PADDED_ROWS if run.attention_mask else _WHOLE_ROWS
    AttentionInterface.register(name, _flash_on_padded_rows if run.attention_mask else _flash)
    return name


def _flash(module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple[Any, None]:
    query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    return FusedAttention.apply(query, key, value, None).transpose(1, 2), None


def _flash_on_padded_rows(module: Any, *tensors: Any, **_: Any) -> tuple[Any, None]:
    """Padding is taken out of the inputs and put back into the result, by copying."""
    output, _weights = _flash(module, *(_copied(tensor) for tensor in tensors[:3]))
    return output.clone(), None


def _copied(heads: Any) -> Any:
    return (
        heads.bfloat16()
        .transpose(1, 2)
        .clone(memory_format=torch.contiguous_format)
        .transpose(1, 2)
    )
