"""Finds a model's decoder layers, and reads the size of each one's cache from a real cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from hwcfg._model.decoder_stack import DecoderLayer, DecoderStack, LayerCache
from hwcfg._model.description import Parameter
from hwcfg._model.tracing.errors import UnsupportedSetting
from hwcfg._model.tracing.meta_model import MetaModel
from hwcfg._model.tracing.parameters import is_in_tower
from hwcfg._model.tracing.tensor import tensors_in


class LayerSnapshot(NamedTuple):
    """A layer's cache after one pass.

    `keys` has only the keys and values. `other_bytes` is the size of every other tensor in it.
    """

    keys: LayerCache
    other_bytes: int


def _cannot_size(hf_model: Any, cause: str) -> UnsupportedSetting:
    return UnsupportedSetting(f"the cache of {type(hf_model).__name__} cannot be sized: {cause}")


def snapshot(hf_model: Any, cache: Any) -> list[LayerSnapshot]:
    """Measures the cache of a single sequence."""
    if type(cache).__name__ != "DynamicCache":
        raise _cannot_size(hf_model, f"it is a {type(cache).__name__}, and not a DynamicCache")
    snapshots = []
    for layer in cache.layers:
        if tensors_in(getattr(layer, "compression_tails", None)):
            raise _cannot_size(hf_model, "it compresses groups of tokens")
        attributes = dict(vars(layer))
        pair = tensors_in([attributes.pop(name, None) for name in ("keys", "values")])
        keys = LayerCache()
        if pair and pair[0].numel():
            _, heads, tokens, _ = pair[0].shape
            keys = LayerCache(_bytes_of(pair) // tokens, heads, attributes.get("sliding_window"))
        # A tensor with no dimensions is a counter.
        others = [tensor for tensor in tensors_in(attributes) if tensor.ndim]
        snapshots.append(LayerSnapshot(keys, _bytes_of(others)))
    return snapshots


def _bytes_of(tensors: Sequence[Any]) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors)


def layer_caches(
    hf_model: Any, before: list[LayerSnapshot], after: list[LayerSnapshot]
) -> list[LayerCache]:
    """Tells state from what grows, such as an indexer's keys, by snapshots one token apart."""
    caches = []
    for (_, earlier_bytes), (keys, other_bytes) in zip(before, after, strict=True):
        growth = other_bytes - earlier_bytes
        if growth and keys.window:
            raise _cannot_size(hf_model, "a layer keeps more than its sliding window")
        state_bytes = 0 if growth else other_bytes
        caches.append(keys._replace(token_bytes=keys.token_bytes + growth, state_bytes=state_bytes))
    return caches


def decoder_stack(model: MetaModel, caches: list[LayerCache]) -> DecoderStack:
    hf_model, names = model.hf_model, list(model.layers)
    config = hf_model.config.get_text_config(decoder=True)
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
