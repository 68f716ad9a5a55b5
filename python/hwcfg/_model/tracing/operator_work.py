"""Counts the work of one ATen operator from the shapes of its tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hwcfg._model import work
from hwcfg._model.tracing import torch_private
from hwcfg._model.work import Work

aten = torch.ops.aten

# These launch no kernel.
_ALLOCATING = {
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
}
# These take only the shape or a few elements from their first argument.
_NOT_READING_FIRST = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones),
    *(aten.new_full, aten.copy_, aten.fill_, aten.zero_, aten.nll_loss_forward),
}
# These read only as much of their first argument as they return.
_GATHERING = {aten.embedding, aten.index, aten.index_select, aten.gather}


def operator_work(
    op: Any, args: Any, inputs: list[torch.Tensor], written: list[torch.Tensor]
) -> Work | None:
    """Returns None for a view or an allocation. `written` has the tensors that get new values."""
    name = op.overloadpacket
    if not written or name in _ALLOCATING:
        return None
    if name in torch_private.CPU_ATTENTION:
        return _cpu_attention(name, args)
    written_bytes = sum(map(_distinct_bytes, written))
    if name in _GATHERING:
        read_bytes = written_bytes
    else:
        read = inputs[1:] if name in _NOT_READING_FIRST else inputs
        read_bytes = sum(map(_distinct_bytes, read))
    if name not in _FLOPS:
        return Work(1, read_bytes + written_bytes)
    product = Work()
    product.add_product(
        _FLOPS[name](args, written),
        read_bytes + written_bytes,
        written[0].element_size(),
        is_convolution=name in (aten.convolution, aten.convolution_backward),
    )
    return product


def attention_work(query: Any, key: Any, value: Any, share: float) -> work.PassWork:
    """Returns the work of fused attention, for tensors of (batch, heads, tokens, width)."""
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    tensor_bytes = sum(map(_distinct_bytes, (query, query, key, value)))
    return work.fused_attention(flops, share, query.element_size(), tensor_bytes)


def _cpu_attention(name: Any, args: Any) -> Work:
    """A plan for the CPU has no time, so it does not matter which scores are skipped."""
    if name is torch_private.CPU_ATTENTION[0]:
        return attention_work(args[0], args[1], args[2], share=1).forward
    return attention_work(args[1], args[2], args[3], share=1).backward


def _distinct_bytes(tensor: torch.Tensor) -> int:
    """An expanded dimension repeats the same elements, which are fetched once."""
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return int(math.prod(sizes) * tensor.element_size())


def _product(left: Any, right: Any) -> int:
    return int(2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1))


def _grouped_product(left: Any, right: Any) -> int:
    """The groups divide whichever dimension of a matrix the other operand has no stack for."""
    if left.dim() > right.dim():
        return int(2 * left.shape[-2] * right.numel())
    return _product(left, right)


def _convolution(source: Any, weight: Any, result: Any, is_transposed: bool) -> int:
    """Every weight is applied once at each position of the output, or if transposed, the input."""
    image = source if is_transposed else result
    return int(2 * weight.numel() * image.shape[0] * math.prod(image.shape[2:]))


def _convolution_backward(args: Any, _: Any) -> int:
    (gradient, source, weight), is_transposed, wanted = args[:3], args[7], args[10]
    return int(sum(wanted[:2]) * _convolution(source, weight, gradient, is_transposed))


def _lstm_layer(args: Any, _: Any) -> int:
    source, input_weight, hidden_weight = args[:3]
    return int(2 * math.prod(source.shape[:2]) * (input_weight.numel() + hidden_weight.numel()))


def _lstm_layer_backward(args: Any, written: Any) -> int:
    """The kernel always computes the input's gradient, which counts only if autograd wants it."""
    source, input_weight = args[:2]
    input_node, _ = torch_private.current_autograd_node().next_functions[0]
    unwanted = 0 if input_node else 2 * math.prod(source.shape[:2]) * input_weight.numel()
    return int(2 * _lstm_layer(args, written) - unwanted)


_FLOPS: dict[Any, Callable[[Any, Any], int]] = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot), lambda args, _: _product(*args[:2])),
    **dict.fromkeys(
        (aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_, aten.addbmm, aten.addmv),
        lambda args, _: _product(*args[1:3]),
    ),
    aten.convolution: lambda args, written: _convolution(args[0], args[1], written[0], args[6]),
    aten.convolution_backward: _convolution_backward,
    aten.mkldnn_rnn_layer: _lstm_layer,
    aten.mkldnn_rnn_layer_backward: _lstm_layer_backward,
}
if torch_private.GROUPED_MM:
    _FLOPS[torch_private.GROUPED_MM.overloadpacket] = lambda args, _: _grouped_product(*args[:2])
