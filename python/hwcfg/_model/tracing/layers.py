"""Finds a model's layers, and skips those that are identical to one that was already traced.

The first and the last layer of each kind are traced. Memory changes by the same amount from one
layer of a kind to the next, so it peaks in one of those two. The timeline charges each skipped
layer with what its template, the traced layer, has kept.
"""

import functools
import re
from typing import Any

import torch
from torch import nn

from hwcfg._model.tracing import torch_private
from hwcfg._model.tracing.tensor import TraceTensor, map_tensors, tensors_in, unknown_tensor
from hwcfg._model.tracing.timeline import LayerCall, Timeline

_LAYER_INDEX_ATTRIBUTE = re.compile(r"(layer|block)_?(idx|id|index|number|num)|^(idx|index|depth)$")
# A layer that allocates this often loops over tokens or experts, and is slow to trace.
_SLOW_LAYER_ALLOCATIONS = 300


def find_layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Returns the layers by name, in order of definition.

    A layer is a member of an outermost ModuleList or Sequential that has submodules and parameters.
    """
    layers = {}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in module.named_children():
        has_submodules = next(child.children(), None) is not None
        if is_list and has_submodules and not isinstance(child, nn.ModuleList):
            if next(child.parameters(), None) is not None:
                layers[f"{prefix}{name}"] = child
        else:
            layers |= find_layers(child, f"{prefix}{name}.")
    return layers


def layer_signature(layer: nn.Module) -> tuple[object, ...]:
    """Returns a value that is equal for layers that allocate the same tensors.

    It ignores the layer's index. Of a float, such as a dropout rate, only being zero matters.
    """
    return tuple(
        (
            type(module),
            *(
                (parameter.shape, parameter.requires_grad)
                for parameter in torch_private.own_parameters(module).values()
                if parameter is not None
            ),
            *(
                (name, bool(value) if isinstance(value, float) else value)
                for name, value in vars(module).items()
                if isinstance(value, int | float | str | None)
                and not _LAYER_INDEX_ATTRIBUTE.search(name)
            ),
        )
        for module in layer.modules()
    )


class _SkippedLayer(torch.autograd.Function):  # type: ignore[misc]
    """Returns its inputs, and calls `on_backward` when backward reaches it."""

    @staticmethod
    def forward(context: Any, on_backward: Any, *tensors: TraceTensor) -> tuple[TraceTensor, ...]:
        context.on_backward = on_backward
        context.set_materialize_grads(False)
        return tuple(TraceTensor(tensor.layout_, tensor.storage_) for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        context.on_backward()
        return None, *gradients


class LayerSkipper:
    """Wraps the layers' forward methods for one trace, to record each call and to skip repeats."""

    def __init__(self, timeline: Timeline, *, skip_only_slow: bool) -> None:
        self._timeline = timeline
        self._min_allocations = _SLOW_LAYER_ALLOCATIONS if skip_only_slow else 0
        # For each kind of layer and of input: the traced call, and a blank copy of its output.
        self._templates: dict[object, tuple[LayerCall, Any]] = {}
        self._is_inside_layer = False
        self._previous_output: object = None  # the allocation of the last layer's first output
        self._skippable: set[int] | None = None  # None is any layer

    def start_next_pass(self) -> None:
        """A layer that was skipped has nothing in the cache, so later passes skip the same ones."""
        self._skippable = {call.layer for call in self._timeline.layer_calls if call.template}
        self._templates, self._min_allocations = {}, 0

    def wrap(self, layers: list[nn.Module], kinds: list[object | None]) -> None:
        """Layers with equal kinds are identical. A layer whose kind is None is always traced."""
        last_of_kind = {kind: index for index, kind in enumerate(kinds)}
        for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
            skippable_kind = None if last_of_kind[kind] == index else kind
            layer.forward = functools.wraps(layer.forward)(
                functools.partial(self._call_layer, layer.forward, index, skippable_kind)
            )

    def _call_layer(
        self, forward: Any, index: int, kind: object, /, *args: Any, **kwargs: Any
    ) -> Any:
        timeline = self._timeline
        if timeline.in_backward or self._is_inside_layer:
            return forward(*args, **kwargs)
        input_specs = [(t.shape, t.dtype, t.requires_grad) for t in tensors_in((args, kwargs))]
        # Autocast caches its cast of a leaf tensor, which the embedding's output can be.
        leaves = [tensor.is_leaf for tensor in tensors_in((args, kwargs))]
        key = (kind, torch.is_grad_enabled(), *input_specs, *leaves)
        # A layer may save its input, which is counted as the previous layer's output. So a layer
        # can be skipped only if no other code has replaced that tensor.
        takes_previous_output = _first_allocation((args, kwargs)) is self._previous_output
        may_skip = self._skippable is None or index in self._skippable
        if key in self._templates and takes_previous_output and may_skip:
            template, blank_output = self._templates[key]
            call = timeline.enter_layer(index, template)
            output = self._skip(call, blank_output, tensors_in((args, kwargs)))
        else:
            call = timeline.enter_layer(index)
            self._is_inside_layer = True
            output = forward(*args, **kwargs)
            self._is_inside_layer = False
            is_worth_skipping = timeline.now - call.start >= self._min_allocations
            if kind is not None and is_worth_skipping and _output_mirrors(input_specs, output):
                blank_output = map_tensors(lambda t: unknown_tensor(t.shape, t.dtype), output)
                self._templates[key] = call, blank_output
        timeline.exit_layer(call)
        self._previous_output = _first_allocation(output)
        return output

    def _skip(self, call: LayerCall, blank_output: Any, inputs: list[TraceTensor]) -> Any:
        """Returns `blank_output`, with each tensor replaced by an input of its shape if any."""

        def on_backward() -> None:
            call.backward_at = self._timeline.now

        outputs, reused_inputs = tensors_in(blank_output), {}
        for position, output in enumerate(outputs):
            for index, tensor in enumerate(inputs):
                if (tensor.shape, tensor.dtype) == (output.shape, output.dtype):
                    reused_inputs[position] = inputs.pop(index)
                    break
        # Only the first goes through autograd, so that masks and constants need no gradient.
        (reused_inputs[0],) = _SkippedLayer.apply(on_backward, reused_inputs[0])
        outputs = [reused_inputs.get(position, output) for position, output in enumerate(outputs)]
        return map_tensors(lambda _: outputs.pop(0), blank_output)


def _first_allocation(values: Any) -> object:
    return next((tensor.storage_.allocation for tensor in tensors_in(values)), None)


def _output_mirrors(input_specs: list[tuple[Any, Any, bool]], output: Any) -> bool:
    """Whether a layer returns only tensors and None, and its first output is like its first input.

    Any other object in the output could contain tensors that skipping the layer would lose.
    """
    parts = output if type(output) in (tuple, list) else [output]
    if not (input_specs and parts and all(part is None or torch.is_tensor(part) for part in parts)):
        return False
    first = parts[0]
    return first is not None and (first.shape, first.dtype, first.requires_grad) == input_specs[0]
