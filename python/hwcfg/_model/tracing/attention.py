"""Switches a transformers model to the planned attention, and imitates FlashAttention."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hwcfg._model.description import PassSettings
from hwcfg._model.kernel_rules import (
    ATTENTION_IMPLEMENTATIONS,
    FLASH_ATTENTION_KERNELS,
    Attention,
    default_attention,
)
from hwcfg._model.tracing import user_patches
from hwcfg._model.tracing.gpu_kernels import FusedAttention
from hwcfg._model.tracing.parameters import hf_model_of
from hwcfg._model.work import computed_share

# The imitations of FlashAttention are registered under these names. transformers builds no mask for
# a name that it does not know, just as it builds none for the real FlashAttention.
_UNPADDED_FLASH_NAME, _PADDED_FLASH_NAME = "hwcfg_unpadded", "hwcfg_padded"
_FUSED_IMPLEMENTATION = re.compile("sdpa|flash|flex")


def configs_of(modules: list[nn.Module]) -> list[tuple[Any, Any]]:
    """Returns each config and sub-config, with the innermost transformers model that it is for."""
    found = {}
    for model in (module for module in modules if hf_model_of(module) is module):
        configs = [model.config]
        for config in configs:
            found[id(config)] = config, model
            configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return list(found.values())


def has_grouped_keys(config: Any) -> bool:
    """Whether the config may give attention fewer key heads than query heads."""
    key_heads = vars(config).get("num_key_value_heads")
    return key_heads is not None and key_heads != vars(config).get("num_attention_heads")


def supported_implementations(hf_model: Any, *, is_user_built: bool) -> tuple[Attention, ...]:
    """Returns the implementations that a plan may choose from.

    A model that the user has built will run with its own implementation, so it is offered none that
    needs less memory than that.
    """
    if hf_model is None:
        return ("sdpa",)  # This is the default, and it leaves a plain module as it is.
    current = str(hf_model.config._attn_implementation)
    if is_user_built and current == "eager":
        return ("eager",)
    supported = {"sdpa", "eager"} if hf_model._supports_sdpa else {"eager"}
    if (
        getattr(hf_model, "_supports_flash_attn", False)
        and (not is_user_built or "flash" in current)
        and hf_model._can_set_attn_implementation()
    ):
        supported.update(FLASH_ATTENTION_KERNELS)
    return tuple(name for name in ATTENTION_IMPLEMENTATIONS if name in supported)


@contextlib.contextmanager
def use_planned_implementation(
    configs: list[tuple[Any, Any]], settings: PassSettings, *, is_user_built: bool
) -> Iterator[None]:
    """Sets it in each config. A part of the model that lacks it gets transformers' default."""
    originals = [config._attn_implementation for config, _ in configs]
    choices = [supported_implementations(m, is_user_built=is_user_built) for _, m in configs]
    for (config, _), original, supported in zip(configs, originals, choices, strict=True):
        if is_user_built and not _is_built_in_fused_kernel(str(original)):
            continue  # Eager attention and the user's own functions are traced as they are.
        if settings.attn_implementation in supported:
            config._attn_implementation_internal = _register_implementation(settings)
        else:
            config._attn_implementation_internal = default_attention(supported)
    try:
        yield
    finally:
        for (config, _), original in zip(configs, originals, strict=True):
            config._attn_implementation_internal = original


def _is_built_in_fused_kernel(name: str) -> bool:
    """Whether the name is that of a fused kernel, and not of a function the user registered."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if not _FUSED_IMPLEMENTATION.search(name):
        return False
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    return not function or user_patches.is_from_library(function)


def _register_implementation(settings: PassSettings) -> str:
    """Returns the name to put in a config, after registering an imitation if one is needed."""
    if settings.attn_implementation not in FLASH_ATTENTION_KERNELS:
        return settings.attn_implementation
    from transformers import AttentionInterface

    name = _PADDED_FLASH_NAME if settings.attention_mask else _UNPADDED_FLASH_NAME
    AttentionInterface.register(name, _padded_flash if settings.attention_mask else _flash)
    return name


def _flash(
    module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any
) -> tuple[Any, None]:
    is_causal = bool(getattr(module, "is_causal", False))
    share = computed_share(key.shape[-2], is_causal=is_causal, window=options.get("sliding_window"))
    query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    return FusedAttention.apply(query, key, value, None, share).transpose(1, 2), None


def _padded_flash(module: Any, *tensors: Any, **options: Any) -> tuple[Any, None]:
    """transformers copies the inputs to remove the padding, and the output to put it back."""
    output, _weights = _flash(module, *map(_copy_tokens_first, tensors[:3]), **options)
    return output.clone(), None


def _copy_tokens_first(heads: Any) -> Any:
    return (
        heads.bfloat16()
        .transpose(1, 2)
        .clone(memory_format=torch.contiguous_format)
        .transpose(1, 2)
    )
