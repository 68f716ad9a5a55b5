"""Gives a transformers model the attention implementation that is planned for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hwcfg._training.planning.model import Pass
from hwcfg._training.planning.settings import Attention
from hwcfg._training.planning.tracing.kernels import FusedAttention
from hwcfg._training.planning.tracing.parameters import pretrained
from hwcfg._training.planning.tracing.weightless import Refused

# Names that transformers has no mask for, as it builds none for FlashAttention.
_WHOLE_ROWS, _PADDED_ROWS = "hwcfg_whole_rows", "hwcfg_padded_rows"


def configs_of(modules: list[nn.Module]) -> list[tuple[Any, Any]]:
    """Each config, with the innermost transformers model that it configures or belongs to."""
    found = {}
    for model in (module for module in modules if pretrained(module) is module):
        configs = [model.config]
        for config in configs:
            found[id(config)] = config, model
            configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return list(found.values())


def implementations(model: Any) -> tuple[Attention, ...]:
    if model is None:
        return ("sdpa",)  # the default, under which a module runs as it is written
    names: list[Attention] = ["sdpa"] if model._supports_sdpa else []
    if getattr(model, "_supports_flash_attn", False) and model._can_set_attn_implementation():
        names += ["flash_attention_2", "flash_attention_3"]
    return (*names, "eager")


@contextlib.contextmanager
def chosen(model: Any, configs: list[tuple[Any, Any]], run: Pass) -> Iterator[None]:
    """A model that has no SDPA runs its eager code for "sdpa", as it does by default."""
    name: str = run.attn_implementation
    if name != "sdpa" and name not in implementations(model):
        raise Refused(
            f"attn_implementation={name!r} cannot be traced for this model, "
            f"which takes {' or '.join(map(repr, implementations(model)))}"
        )
    before = [config._attn_implementation for config, _ in configs]
    for config, owner in configs:
        own = implementations(owner)
        usual = "sdpa" if "sdpa" in own else "eager"
        config._attn_implementation_internal = _registered(run) if name in own else usual
    try:
        yield
    finally:
        for (config, _), previous in zip(configs, before, strict=True):
            config._attn_implementation_internal = previous


def _registered(run: Pass) -> str:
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
