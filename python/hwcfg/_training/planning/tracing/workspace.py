"""What some kernels allocate for themselves, and free before they return."""

import functools
import math
from typing import Any

import torch

from hwcfg._training.planning.settings import Device

aten = torch.ops.aten


def workspace_bytes(
    op: Any, device: Device, args: Any, inputs: list[Any], outputs: list[Any]
) -> int:
    if device == "cuda":
        # softmax_backward_cuda_out multiplies the gradient by the result first.
        return _bytes(outputs[0]) if op is aten._softmax_backward_data.default else 0
    if device != "cpu":
        return 0
    if op is aten.convolution.default:
        return _convolution(args[0], args[1], outputs[0])
    if op is aten.convolution_backward.default:
        return _convolution(args[1], args[2], args[0])
    if op is aten.mkldnn_rnn_layer_backward.default:  # the gates' gradients, and the result's copy
        return 5 * _bytes(args[7])
    if len(inputs) > 1 and _is_pointwise(op) and outputs[0].is_floating_point():
        # The CPU converts operands to their common type before it starts.
        dtype = outputs[0].dtype
        others = [
            tensor for tensor in inputs if tensor.is_floating_point() and tensor.dtype != dtype
        ]
        return int(sum(tensor.numel() for tensor in others) * dtype.itemsize)
    return 0


@functools.cache
def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _convolution(source: Any, weight: Any, result: Any) -> int:
    """oneDNN copies into its own layout. Without it, torch unfolds every patch of the input."""
    if source.dtype == torch.float32 or _onednn_has_bfloat16():
        return max(_bytes(source), _bytes(result))
    patches = result.numel() // result.shape[1]
    return int(patches * math.prod(weight.shape[1:]) * source.element_size())


@functools.cache
def _onednn_has_bfloat16() -> bool:
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
