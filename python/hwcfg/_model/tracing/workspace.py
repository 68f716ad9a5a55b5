"""What some kernels allocate for themselves, and free before they return."""

import functools
import math
from typing import Any

import torch

from hwcfg._model.kernel_rules import Device

aten = torch.ops.aten

# These start by making contiguous copies of inputs that are not.
_ON_CONTIGUOUS = {
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
    aten.embedding_dense_backward.default,
}
_FEW_CHANNELS = 3
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


def workspace_bytes(
    op: Any, device: Device, args: Any, inputs: list[Any], outputs: list[Any]
) -> int:
    if op in _ON_CONTIGUOUS:
        copies = sum(_bytes(tensor) for tensor in inputs if not tensor.is_contiguous())
        # softmax_backward_cuda_out multiplies the gradient by the result first.
        multiplies = device == "cuda" and op is aten._softmax_backward_data.default
        return copies + multiplies * _bytes(outputs[0])
    if op in (aten.mse_loss.default, aten.smooth_l1_loss.default) and not outputs[0].dim():
        return _bytes(inputs[0])  # each element's loss
    if op is aten.convolution.default:
        return _convolution(device, args[0], args[1], outputs[0], backward=False)
    if op is aten.convolution_backward.default:
        return _convolution(device, args[1], args[2], args[0], backward=True)
    if device != "cpu":
        # cuBLAS takes a matrix whose rows or columns are dense. The CPU copies one at a time.
        factors = inputs[-2:] if op in _PRODUCTS else ()
        return sum(_bytes(tensor) for tensor in factors if 1 not in tensor.stride()[-2:])
    if op is aten.mkldnn_rnn_layer_backward.default:  # the gates' gradients, and the result's copy
        return 5 * _bytes(args[7])
    if op is aten.scatter_add_.default and outputs[0].dtype == torch.bfloat16:  # sums in float32
        return 2 * _bytes(outputs[0])
    if op is aten.gather.default and outputs[0].dtype == torch.bfloat16:  # a float32 copy
        return 2 * _bytes(outputs[0])
    if op is aten._safe_softmax.default:  # which scores are masked
        return int(outputs[0].numel())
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


def _convolution(device: Device, source: Any, weight: Any, result: Any, *, backward: bool) -> int:
    """oneDNN copies into its own layout. Without it, torch unfolds every patch of the input.

    cuDNN chooses its workspace as it runs. It is allowed a copy of both sides, channels last.
    """
    if device != "cpu":
        return _bytes(source) + _bytes(result)
    if source.dtype == torch.float32 or _onednn_has_bfloat16():
        # It reads a first layer's few channels where they are.
        copied = source.shape[1] > _FEW_CHANNELS or (backward and source.requires_grad)
        sizes = _bytes(source) * copied, _bytes(result)
        return sum(sizes) if backward else max(sizes)
    patches = result.numel() // result.shape[1]
    return int(patches * math.prod(weight.shape[1:]) * source.element_size())


@functools.cache
def _onednn_has_bfloat16() -> bool:
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
