"""The temporary memory that some kernels allocate, and free again before they return.

A dispatch mode cannot see it, so these rules come from torch's sources and from its profiler.
"""

import functools
import math
from typing import Any

import torch

from hwcfg._model.kernel_rules import Device
from hwcfg._model.tracing import torch_private

aten = torch.ops.aten

# These kernels start by making a contiguous copy of each input that is not contiguous.
_NEED_CONTIGUOUS_INPUTS = {
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten.embedding_dense_backward.default,
    torch_private.SOFTMAX,
    torch_private.SOFTMAX_BACKWARD,
    torch_private.LOG_SOFTMAX,
    torch_private.LOG_SOFTMAX_BACKWARD,
}
_MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
# oneDNN's convolution reads an input with this few channels, such as an RGB image, without a copy.
_MAX_UNCOPIED_CHANNELS = 3


def workspace_bytes(
    op: Any, device: Device, args: Any, inputs: list[Any], outputs: list[Any]
) -> int:
    """Returns the workspace of one call. `inputs` has the tensors among its arguments."""
    if op in _NEED_CONTIGUOUS_INPUTS:
        size = sum(_bytes(tensor) for tensor in inputs if not tensor.is_contiguous())
        if device == "cuda" and op is torch_private.SOFTMAX_BACKWARD:
            size += _bytes(outputs[0])  # softmax_backward_cuda_out first makes gradient * output.
        return size
    if op in (aten.mse_loss.default, aten.smooth_l1_loss.default) and not outputs[0].dim():
        return _bytes(inputs[0])  # the loss of each element, before the reduction
    if op is aten.convolution.default:
        return _convolution_workspace(device, args[0], args[1], outputs[0], backward=False)
    if op is aten.convolution_backward.default:
        return _convolution_workspace(device, args[1], args[2], args[0], backward=True)
    if device == "cpu":
        return _cpu_workspace(op, args, inputs, outputs)
    # cuBLAS needs matrices whose rows or columns are contiguous, so torch copies any other operand
    # in full. The CPU copies only one matrix of a batch at a time.
    operands = inputs[-2:] if op in _MATMULS else ()
    return sum(_bytes(tensor) for tensor in operands if 1 not in tensor.stride()[-2:])


def _cpu_workspace(op: Any, args: Any, inputs: list[Any], outputs: list[Any]) -> int:
    if op is aten.mkldnn_rnn_layer_backward.default:
        return 5 * _bytes(args[7])  # the four gates' gradients, and a copy of the output
    if op in (aten.scatter_add_.default, aten.gather.default):
        is_computed_in_float32 = outputs[0].dtype == torch.bfloat16
        return 2 * _bytes(outputs[0]) if is_computed_in_float32 else 0
    if op is torch_private.SAFE_SOFTMAX:
        return int(outputs[0].numel())  # a boolean for each score, which says if it is masked
    if len(inputs) > 1 and _is_pointwise(op) and outputs[0].is_floating_point():
        # The CPU converts the operands to their common dtype before it starts.
        dtype = outputs[0].dtype
        converted = [t for t in inputs if t.is_floating_point() and t.dtype != dtype]
        return int(sum(tensor.numel() for tensor in converted) * dtype.itemsize)
    return 0


def _convolution_workspace(
    device: Device, input: Any, weight: Any, output: Any, *, backward: bool
) -> int:
    if device != "cpu":
        # cuDNN chooses its workspace at run time. This allows for a channels-last copy of both.
        return _bytes(input) + _bytes(output)
    if input.dtype == torch.float32 or _onednn_supports_bfloat16():
        # oneDNN copies the input and the output to and from its own layout.
        is_copied = input.shape[1] > _MAX_UNCOPIED_CHANNELS or (backward and input.requires_grad)
        sizes = _bytes(input) if is_copied else 0, _bytes(output)
        return sum(sizes) if backward else max(sizes)
    # torch's fallback unfolds every patch of the input (im2col).
    patches = output.numel() // output.shape[1]
    return int(patches * math.prod(weight.shape[1:]) * input.element_size())


_onednn_supports_bfloat16 = functools.cache(torch_private.onednn_supports_bfloat16)


@functools.cache
def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())
