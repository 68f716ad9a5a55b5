"""Imitates a linear layer's forward with peft's LoRA adapters, and with bitsandbytes' NF4.

Each function returns a replacement for a module's forward.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from hwcfg._model.tracing import torch_private, work_log
from hwcfg._model.work import adapter_merge, nf4_matmul

Forward = Callable[[torch.Tensor], torch.Tensor]
_LORA_SCALING = 2.0  # The value does not matter, but the multiplication allocates a tensor.


class _QuantizedMatmul(torch.autograd.Function):  # type: ignore[misc]
    """Saves nothing for backward. The briefly dequantized matrix is counted with the weights."""

    @staticmethod
    def forward(context: Any, inputs: Any, out_features: int) -> Any:
        context.shape, (*rows, width) = inputs.shape, inputs.shape
        context.work = nf4_matmul(math.prod(rows), width, out_features, inputs.element_size())
        work_log.record(context.work)
        return inputs.new_empty(*inputs.shape[:-1], out_features)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        work_log.record(context.work)
        return gradient.new_empty(context.shape), None


def quantized_linear(out_features: int, compute_dtype: torch.dtype) -> Forward:
    def forward(inputs: Any) -> Any:
        return _QuantizedMatmul.apply(inputs.to(compute_dtype), out_features).to(inputs.dtype)

    return forward


def lora_linear(
    base: Forward, lora_a: Any, lora_b: Any, dropout: float, *, is_quantized: bool
) -> Forward:
    """Adds an adapter to `base`, with the same casts and copies as peft makes."""

    # No intermediate result gets a name here, as that would keep it alive longer than in peft.
    def adapter(inputs: Any) -> Any:
        linear = functional.linear
        return linear(linear(functional.dropout(inputs, dropout), lora_a), lora_b) * _LORA_SCALING

    def forward(inputs: Any) -> Any:
        result = base(inputs)
        dtype = result.dtype
        inputs = inputs.to(lora_a.dtype)
        result = result + adapter(inputs)
        return result.to(dtype)

    def quantized_forward(inputs: Any) -> Any:
        result = base(inputs).clone()
        if torch.is_autocast_enabled("cpu"):
            return result + adapter(inputs)
        inputs = inputs.to(lora_a.dtype)
        return result + adapter(inputs).to(result.dtype)

    return quantized_forward if is_quantized else forward


class _LazilyMergedParameters(dict[str, Any]):
    """A module's parameters during one call. The adapted one is merged when it is first read."""

    def __init__(self, parameters: dict[str, Any], name: str, merge: Forward) -> None:
        super().__init__(parameters)
        self._originals, self._name, self._merge = parameters, name, merge
        self._merged: Any = None

    def __getitem__(self, name: str) -> Any:
        if name != self._name:
            return self._originals[name]
        if self._merged is None:
            self._merged = self._merge(self._originals[name])
        return self._merged


def lora_on_parameter(module: nn.Module, name: str, lora_a: Any, lora_b: Any) -> Any:
    """Adapts a bare parameter, such as a router's weight or a stack of experts.

    peft runs such a module with a copy of the parameter to which the adapter has been added.
    """
    base = module.forward

    def merge(weight: Any) -> Any:
        if weight.dim() == 3:  # torch merges a stack once more, to check the result's shape.
            work_log.record(adapter_merge(weight.shape, len(lora_a), weight.element_size()))
        stack = weight if weight.dim() == 3 else weight[None]
        experts, outputs, inputs = stack.shape
        left = lora_b.reshape(outputs, -1, experts).permute(2, 0, 1).to(weight.dtype)
        right = lora_a.reshape(experts, -1, inputs).to(weight.dtype)
        with torch.autocast("cpu", enabled=False):
            return torch.baddbmm(stack, left, right).view(weight.shape)

    def forward(*args: Any, **kwargs: Any) -> Any:
        originals = torch_private.own_parameters(module)
        torch_private.replace_own_parameters(
            module, _LazilyMergedParameters(originals, name, merge)
        )
        try:
            return base(*args, **kwargs)
        finally:
            torch_private.replace_own_parameters(module, originals)

    return forward
