"""The layouts of an operation's results, from torch's meta kernels, remembered."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hwcfg._model.tracing.weightless import Layout, Weightless, mapped, tensors_in

aten = torch.ops.aten
GROUPED_MM = aten._grouped_mm.default if hasattr(aten, "_grouped_mm") else None  # from torch 2.8


class Result(NamedTuple):
    layout: Layout
    source: int | None  # the index of the input whose storage it shares, if any
    is_source: bool  # it is that very input
    size: int  # of its storage


class Results(NamedTuple):
    form: Any  # what the operation returns, on the meta device
    tensors: list[Result]


class Operation(NamedTuple):
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    random: bool
    reads_values: bool  # the shapes of its results, or a number that it returns, follow from them


@functools.cache
def operation(op: Any) -> Operation:
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
    reads = any(tag in op.tags for tag in tags) or op is aten._pack_padded_sequence.default
    return Operation(
        written=() if torch.Tag.inplace_view in op.tags else written,
        # The imitated kernels make their results with empty_permuted.
        random=torch.Tag.nondeterministic_seeded in op.tags or op is aten.empty_permuted.default,
        reads_values=reads and op not in _KERNELS and op is not aten.index.Tensor,
    )


def infer(op: Any, args: Any, kwargs: Any) -> Results:
    inputs: list[torch.Tensor] = []

    def on_meta(tensor: Weightless) -> torch.Tensor:
        inputs.append(
            tensor.layout_.over(torch.UntypedStorage(tensor.storage_.size, device="meta"))
        )
        return inputs[-1]

    args, kwargs = mapped(on_meta, args), mapped(on_meta, kwargs)
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    for name in ("pin_memory", "generator"):
        kwargs.pop(name, None)
    form = _KERNELS.get(op, op)(*args, **kwargs)

    storages = [tensor.untyped_storage()._cdata for tensor in inputs]
    results = []
    for tensor in tensors_in(form):
        storage = tensor.untyped_storage()
        source = storages.index(storage._cdata) if storage._cdata in storages else None
        same = source is not None and tensor is inputs[source]
        results.append(Result(Layout.of(tensor), source, same, storage.nbytes()))
    return Results(form, results)


def _grouped_mm(left: Any, right: Any, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """The meta kernel takes only what the newest GPUs' kernel does; the others loop."""
    groups = {4: offs.shape if offs is not None else (), 5: (), 6: left.shape[:1]}
    return left.new_empty(*groups[left.dim() + right.dim()], left.shape[-2], right.shape[-1])


def _histc(values: Any, bins: int = 100, *_: Any, **__: Any) -> torch.Tensor:
    return values.new_empty(bins)


def _reduced_loss(predicted: Any, target: Any, reduction: int = 1, *_: Any) -> torch.Tensor:
    """The loss is a view of the storage that held each element's."""
    losses = predicted.new_empty(torch.broadcast_shapes(predicted.shape, target.shape))
    return losses.as_strided((), ()) if reduction else losses


def _weight_norm_backward(_: Any, direction: Any, length: Any, *__: Any) -> tuple[Any, Any]:
    """torch 2.6 has no meta kernel for it."""
    return torch.empty_like(direction), torch.empty_like(length)


def _ctc_loss(log_probs: Any, targets: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    frames, batch, _classes = log_probs.shape
    longest = -(-targets.numel() // batch)
    return log_probs.new_empty(batch), log_probs.new_empty(batch, frames, 2 * longest + 1)


def _ctc_loss_backward(gradient: Any, log_probs: Any, *_: Any, **__: Any) -> torch.Tensor:
    return torch.empty_like(log_probs)


def _lstm_layer(*args: Any) -> tuple[Any, ...]:
    """The meta kernel leaves out what is kept for backward.

    This is oneDNN's, measured at three sizes with torch 2.13. It stands for cuDNN's too.
    """
    *results, _ = aten.mkldnn_rnn_layer(*args)
    (steps, batch, inputs), hidden = args[0].shape, results[0].shape[-1]
    size = steps * batch * (36 * hidden + 26 * max(inputs, hidden))
    return *results, args[0].new_empty(size, dtype=torch.uint8)


_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.mkldnn_rnn_layer.default: _lstm_layer,
    GROUPED_MM: _grouped_mm,
    aten.mse_loss.default: _reduced_loss,
    aten.smooth_l1_loss.default: _reduced_loss,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.histc.default: _histc,
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.default: _ctc_loss_backward,
    aten._ctc_loss_backward.Tensor: _ctc_loss_backward,
}
