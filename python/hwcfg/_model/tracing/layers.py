"""Finds a model's layers, and passes over those that are like one already traced.

The first and the last layer of each kind are traced. Memory changes by the same amount from one
layer of a kind to the next, so it is at its greatest in one of those two.
"""

import functools
import re
from typing import Any

import torch
from torch import nn

from hwcfg._model.tracing.timeline import Call, Timeline
from hwcfg._model.tracing.weightless import Weightless, mapped, tensors_in, unknown

_OWN_NUMBER = re.compile(r"(layer|block)_?(idx|id|index|number|num)|^(idx|index|depth)$")
_SLOW_ALLOCATIONS = 1000


def find_layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The members of the outermost lists of blocks, by name, in the order of their definition."""
    layers = {}
    children = dict(module.named_children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in children.items():
        is_block = next(child.children(), None) is not None
        if is_list and is_block and not isinstance(child, nn.ModuleList):
            if next(child.parameters(), None) is not None:
                layers[f"{prefix}{name}"] = child
        else:
            layers |= find_layers(child, f"{prefix}{name}.")
    return layers


def kind_of(layer: nn.Module) -> tuple[object, ...]:
    """Equal for layers that differ only in their number and in rates that are not zero."""
    return tuple(
        (
            type(module),
            *((p.shape, p.requires_grad) for p in module._parameters.values() if p is not None),
            *(
                (name, bool(value) if isinstance(value, float) else value)
                for name, value in vars(module).items()
                if isinstance(value, int | float | str | None) and not _OWN_NUMBER.search(name)
            ),
        )
        for module in layer.modules()
    )


class _PassOver(torch.autograd.Function):  # type: ignore[misc]
    """Gives its inputs back, and notes when backward comes by."""

    @staticmethod
    def forward(context: Any, note: Any, *tensors: Weightless) -> tuple[Weightless, ...]:
        context.note = note
        context.set_materialize_grads(False)
        return tuple(Weightless(tensor.layout_, tensor.storage_) for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        context.note()
        return None, *gradients


class Layers:
    """Stands between a model and its layers' forward methods during one trace."""

    def __init__(self, timeline: Timeline, *, only_slow: bool) -> None:
        """With `only_slow`, a layer is passed over only if it loops over tokens or experts."""
        self._timeline = timeline
        self._least_allocations = _SLOW_ALLOCATIONS if only_slow else 0
        self._traced: dict[object, tuple[Call, Any]] = {}
        self._inside = False
        self._handed_on: object = None  # the allocation of the last layer's first result

    def watch(self, layers: list[nn.Module], kinds: list[object | None]) -> None:
        """A layer whose kind is None is always traced."""
        last = {kind: index for index, kind in enumerate(kinds)}
        for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
            known_as = None if last[kind] == index else kind
            layer.forward = functools.wraps(layer.forward)(
                functools.partial(self._run, layer.forward, index, known_as)
            )

    def _run(self, forward: Any, index: int, kind: object, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        if timeline.in_backward or self._inside:
            return forward(*args, **kwargs)
        inputs = [(t.shape, t.dtype, t.requires_grad) for t in tensors_in((args, kwargs))]
        # Autocast caches its cast of a leaf, as the embedding's output can be.
        leaves = [tensor.is_leaf for tensor in tensors_in((args, kwargs))]
        key = (kind, torch.is_grad_enabled(), *inputs, *leaves)
        # A layer may keep its input, which is counted as the result of the layer before.
        follows_a_layer = _first_allocation((args, kwargs)) is self._handed_on
        if key in self._traced and follows_a_layer:
            like, form = self._traced[key]
            call = timeline.enter(index, like)
            output = self._pass_over(call, form, tensors_in((args, kwargs)))
        else:
            call = timeline.enter(index)
            self._inside = True
            output = forward(*args, **kwargs)
            self._inside = False
            is_worth_it = timeline.now - call.start >= self._least_allocations
            if kind is not None and is_worth_it and _hands_on(inputs, output):
                stand_ins = mapped(lambda t: unknown(t.shape, t.dtype), output)
                self._traced[key] = call, stand_ins
        timeline.leave(call)
        self._handed_on = _first_allocation(output)
        return output

    def _pass_over(self, call: Call, form: Any, inputs: list[Weightless]) -> Any:
        def note() -> None:
            call.undone = self._timeline.now

        outputs, handed_on = tensors_in(form), {}
        for place, output in enumerate(outputs):
            for index, tensor in enumerate(inputs):
                if (tensor.shape, tensor.dtype) == (output.shape, output.dtype):
                    handed_on[place] = inputs.pop(index)
                    break
        # Only the first goes through autograd, so that masks and constants stay what they were.
        (handed_on[0],) = _PassOver.apply(note, handed_on[0])
        outputs = [handed_on.get(place, output) for place, output in enumerate(outputs)]
        return mapped(lambda _: outputs.pop(0), form)


def _first_allocation(values: Any) -> object:
    return next((tensor.storage_.allocation for tensor in tensors_in(values)), None)


def _hands_on(inputs: list[tuple[Any, Any, bool]], output: Any) -> bool:
    """Whether a layer's first result is like its first argument, and nothing else hides tensors."""
    parts = output if type(output) in (tuple, list) else [output]
    if not (inputs and parts and all(part is None or torch.is_tensor(part) for part in parts)):
        return False
    first = parts[0]
    return first is not None and (first.shape, first.dtype, first.requires_grad) == inputs[0]
