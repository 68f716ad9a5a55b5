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


def configs_of(modules: list[nn.Module]) -> list[Any]:
    configs = [module.config for module in modules if pretrained(module) is module]
    for config in configs:
        configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return list({id(config): config for config in configs}.values())


def implementations(model: Any) -> tuple[Attention, ...]:
    if model is None:
        return ("sdpa",)  # the default, under which a module runs as it is written
    names: list[Attention] = ["sdpa"] if model._supports_sdpa else []
    if getattr(model, "_supports_flash_attn", False) and model._can_set_attn_implementation():
        names += ["flash_attention_2", "flash_attention_3"]
    return (*names, "eager")


@contextlib.contextmanager
def chosen(model: Any, configs: list[Any], run: Pass) -> Iterator[None]:
    """A model that has no SDPA runs its eager code for "sdpa", as it does by default."""
    name: str = run.attn_implementation
    if name != "sdpa" and name not in implementations(model):
        raise Refused(
            f"attn_implementation={name!r} cannot be traced for this model, "
            f"which takes {' or '.join(map(repr, implementations(model)))}"
        )
    if name.startswith("flash"):
        from transformers import AttentionInterface

        name = _PADDED_ROWS if run.attention_mask else _WHOLE_ROWS
        AttentionInterface.register(name, _flash_on_padded_rows if run.attention_mask else _flash)
    before = [config._attn_implementation for config in configs]
    settable = model is not None and model._supports_sdpa and model._can_set_attn_implementation()
    for config, own in zip(configs, before, strict=True):
        # A part that was given eager code beside others with SDPA has nothing else.
        if own != "eager" or (settable and set(before) == {"eager"}):
            config._attn_implementation_internal = name
    try:
        yield
    finally:
        for config, own in zip(configs, before, strict=True):
            config._attn_implementation_internal = own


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
