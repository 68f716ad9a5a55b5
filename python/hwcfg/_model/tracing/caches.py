"""Finds a model's decoder layers, and reads the size of each one's cache from a real cache."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from hwcfg._model.decoder_stack import DecoderLayer, DecoderStack, LayerCache
from hwcfg._model.description import Parameter
from hwcfg._model.tracing.errors import UnsupportedSetting
from hwcfg._model.tracing.meta_model import MetaModel
from hwcfg._model.tracing.parameters import is_in_tower
from hwcfg._model.tracing.tensor import tensors_in

# Two lengths of prompt tell what grows from what does not. A cache that compresses groups of tokens
# needs lengths that are whole groups.
_SHORT_LENGTHS, _LENGTHS_IN_GROUPS = (4, 5), (256, 512)


def _cannot_size(hf_model: Any, cause: str) -> UnsupportedSetting:
    return UnsupportedSetting(f"the cache of {type(hf_model).__name__} cannot be sized: {cause}")


def snapshot(hf_model: Any, cache: Any) -> list[LayerCache]:
    """Measures the cache of one sequence. All but the keys and values count as `state_bytes`."""
    if type(cache).__name__ != "DynamicCache":
        raise _cannot_size(hf_model, f"it is a {type(cache).__name__}, and not a DynamicCache")
    layers = []
    for layer in cache.layers:
        attributes = dict(vars(layer))
        pair = tensors_in([attributes.pop(name, None) for name in ("keys", "values")])
        own = LayerCache()
        if pair and pair[0].numel():
            _, heads, tokens, _ = pair[0].shape
            own = LayerCache(_bytes_of(pair) // tokens, heads, attributes.get("sliding_window"))
        # A tensor with no dimensions is a counter.
        others = [tensor for tensor in tensors_in(attributes) if tensor.ndim]
        compresses = bool(tensors_in(attributes.get("compression_tails")))
        layers.append(own._replace(state_bytes=_bytes_of(others), compresses=compresses))
    return layers


def _bytes_of(tensors: Sequence[Any]) -> int:
    """Counts a tensor once, even if it serves as both keys and values."""
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in distinct)


def layer_caches(snapshot_at: Callable[[int], list[LayerCache]]) -> list[LayerCache]:
    """Takes a function that gives the snapshot after a prompt of some length."""
    short, long = _SHORT_LENGTHS
    before = snapshot_at(short)
    if any(cache.compresses for cache in before):
        short, long = _LENGTHS_IN_GROUPS
        before = snapshot_at(short)
    caches = []
    for earlier, cache in zip(before, snapshot_at(long), strict=True):
        growth = -(-(cache.state_bytes - earlier.state_bytes) // (long - short))
        state_bytes = max(cache.state_bytes - growth * long, 0)
        caches.append(cache._replace(state_bytes=state_bytes, index_bytes=growth))
    return caches


def decoder_stack(model: MetaModel, caches: list[LayerCache]) -> DecoderStack:
    hf_model, names = model.hf_model, list(model.layers)
    config = hf_model.config.get_text_config(decoder=True)
    config = getattr(config, "per_layer_config", [config])[0]
    lists: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if not is_in_tower(name):
            lists.setdefault(name.rpartition(".")[0], []).append(index)
    indexes = max(lists.values(), key=len, default=[])
    # Layers at the end that share the keys of earlier ones may have no entry in the cache.
    if not 0 < len(caches) <= len(indexes):
        cause = f"it has {len(caches)} entries for {len(indexes)} layers"
        raise _cannot_size(hf_model, cause)
    caches = caches + [LayerCache()] * (len(indexes) - len(caches))

    layers = tuple(
        DecoderLayer(names[index], _within(names[index], model.layer_parameters[index]), cache)
        for index, cache in zip(indexes, caches, strict=True)
    )
    others = [*model.outer_parameters]
    for index in sorted({*range(len(names))}.difference(indexes)):
        others += model.layer_parameters[index]
    latent_rank = getattr(config, "kv_lora_rank", None)
    return DecoderStack(
        layers,
        first_layer=indexes[0],
        outer=tuple(p for p in others if not is_in_tower(p.module)),
        towers=tuple(p for p in others if is_in_tower(p.module)),
        outer_modules=_outer_modules(hf_model, layers[0].name.rpartition(".")[0]),
        attention_heads=getattr(config, "num_attention_heads", None),
        latent_width=latent_rank + config.qk_rope_head_dim if latent_rank else 0,
    )


def _within(layer: str, parameters: list[Parameter]) -> tuple[Parameter, ...]:
    return tuple(p._replace(module=p.module[len(layer) + 1 :]) for p in parameters)


def _outer_modules(module: nn.Module, layer_list: str) -> tuple[str, ...]:
    """Names whatever has tensors beside each module on the way down to the list of layers."""
    names, prefix = [], ""
    for step in layer_list.split("."):
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        names += [prefix + name for name, _ in own]
        for name, child in module.named_children():
            if name != step and [*child.parameters(), *child.buffers()]:
                names.append(prefix + name)
        module, prefix = module.get_submodule(step), f"{prefix}{step}."
    return tuple(names)
