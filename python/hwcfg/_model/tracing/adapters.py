"""A linear layer's forward with LoRA, as peft runs it, and with NF4, as bitsandbytes does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Forward = Callable[[torch.Tensor], torch.Tensor]


class _PackedProduct(torch.autograd.Function):  # type: ignore[misc]
    """Keeps nothing. The matrix that it unpacks for a moment is counted with the weights."""

    @staticmethod
    def forward(context: Any, inputs: Any, outputs: int) -> Any:
        context.shape = inputs.shape
        return inputs.new_empty(*inputs.shape[:-1], outputs)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return gradient.new_empty(context.shape), None


def packed(outputs: int, compute: torch.dtype) -> Forward:
    return lambda inputs: _PackedProduct.apply(inputs.to(compute), outputs).to(inputs.dtype)


def adapted(base: Forward, down: Any, up: Any, dropout: float, *, is_packed: bool) -> Forward:
    def adapter(inputs: Any) -> Any:
        return (
            functional.linear(functional.linear(functional.dropout(inputs, dropout), down), up)
            * 2.0
        )

    def forward(inputs: Any) -> Any:
        result = base(inputs)
        dtype = result.dtype
        inputs = inputs.to(down.dtype)
        result = result + adapter(inputs)
        return result.to(dtype)

    def packed_forward(inputs: Any) -> Any:
        result = base(inputs).clone()
        if torch.is_autocast_enabled("cpu"):
            return result + adapter(inputs)
        inputs = inputs.to(down.dtype)
        return result + adapter(inputs).to(result.dtype)

    return packed_forward if is_packed else forward


class _MergedOnUse(dict[str, Any]):
    """A module's parameters during one call, of which one is merged when it is first read."""

    def __init__(self, parameters: dict[str, Any], name: str, merge: Forward) -> None:
        super().__init__(parameters)
        self._outer, self._name, self._merge = parameters, name, merge
        self._merged: Any = None

    def __getitem__(self, name: str) -> Any:
        if name != self._name:
            return self._outer[name]
        if self._merged is None:
            self._merged = self._merge(self._outer[name])
        return self._merged


def merged(module: nn.Module, name: str, down: Any, up: Any) -> Any:
    """For a router or a stack of experts, which runs with a copy that has the adapter added."""
    base = module.forward

    def merge(weight: Any) -> Any:
        stack = weight if weight.dim() == 3 else weight[None]
        experts, outputs, inputs = stack.shape
        left = up.reshape(outputs, -1, experts).permute(2, 0, 1).to(weight.dtype)
        right = down.reshape(experts, -1, inputs).to(weight.dtype)
        with torch.autocast("cpu", enabled=False):
            return torch.baddbmm(stack, left, right).view(weight.shape)

    def forward(*args: Any, **kwargs: Any) -> Any:
        parameters = module._parameters
        module._parameters = _MergedOnUse(parameters, name, merge)
        try:
            return base(*args, **kwargs)
        finally:
            module._parameters = parameters

    return forward
