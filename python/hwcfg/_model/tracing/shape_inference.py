"""Works out the layouts of an operator's outputs by running torch's meta kernel for it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hwcfg._model.tracing import torch_private
from hwcfg._model.tracing.operator_work import operator_work
from hwcfg._model.tracing.tensor import Layout, TraceTensor, map_tensors, tensors_in
from hwcfg._model.work import Work

aten = torch.ops.aten


class OutputSpec(NamedTuple):
    """One tensor that an operator returns."""

    layout: Layout
    aliased_input: int | None  # the index of the input whose storage it shares, if any
    is_input: bool  # whether it is that input itself, rather than a view of it
    storage_bytes: int


class InferredOutputs(NamedTuple):
    structure: Any  # what the operator returned on the meta device
    tensors: list[OutputSpec]  # one for each tensor in `structure`
    work: Work | None


class OpTraits(NamedTuple):
    """What the tracer needs to know about an operator, whatever its arguments.

    Attributes:
        written_arguments: The position and name of each argument whose values it changes.
        is_in_place: Whether it changes any argument, if only in shape.
        is_random: Whether its output is random or uninitialized.
        reads_values: Whether its outputs' shapes, or a number that it returns, depend on values.
    """

    written_arguments: tuple[tuple[int, str], ...]
    is_in_place: bool
    is_random: bool
    reads_values: bool


@functools.cache
def traits_of(op: Any) -> OpTraits:
    schema = torch_private.schema_of(op)
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
    reads_values = any(tag in op.tags for tag in tags) or op is torch_private.PACK_PADDED_SEQUENCE
    return OpTraits(
        written_arguments=() if torch.Tag.inplace_view in op.tags else written,
        is_in_place=schema.is_mutable,
        # The imitated GPU kernels make their outputs with empty_permuted.
        is_random=torch.Tag.nondeterministic_seeded in op.tags or op is aten.empty_permuted.default,
        # aten.index reads values only when it is given a mask, which the recorder checks for.
        reads_values=reads_values and op not in _OWN_META_KERNELS and op is not aten.index.Tensor,
    )


def infer_outputs(op: Any, args: Any, kwargs: Any) -> InferredOutputs:
    inputs: list[torch.Tensor] = []

    def to_meta(tensor: TraceTensor) -> torch.Tensor:
        storage = torch.UntypedStorage(tensor.storage_.size, device="meta")
        inputs.append(tensor.layout_.view_of(storage))
        return inputs[-1]

    args, kwargs = map_tensors(to_meta, args), map_tensors(to_meta, kwargs)
    arguments = torch_private.schema_of(op).arguments
    if any(argument.name == "device" and argument.kwarg_only for argument in arguments):
        kwargs["device"] = torch.device("meta")
    for name in ("pin_memory", "generator"):
        kwargs.pop(name, None)
    structure = _OWN_META_KERNELS.get(op, op)(*args, **kwargs)

    input_storages = [torch_private.storage_id(tensor.untyped_storage()) for tensor in inputs]
    specs, written = [], []
    for tensor in tensors_in(structure):
        storage = tensor.untyped_storage()
        storage_id = torch_private.storage_id(storage)
        aliased = input_storages.index(storage_id) if storage_id in input_storages else None
        is_input = aliased is not None and tensor is inputs[aliased]
        specs.append(OutputSpec(Layout.of(tensor), aliased, is_input, storage.nbytes()))
        if aliased is None or traits_of(op).written_arguments:
            written.append(tensor)
    return InferredOutputs(structure, specs, operator_work(op, args, inputs, written))


def _grouped_mm(left: Any, right: Any, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """torch's meta kernel takes only what the newest GPUs do. Older ones loop over the groups."""
    groups_by_total_dims = {4: offs.shape if offs is not None else (), 5: (), 6: left.shape[:1]}
    groups = groups_by_total_dims[left.dim() + right.dim()]
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _histc(values: Any, bins: int = 100, *_: Any, **__: Any) -> torch.Tensor:
    return values.new_empty(bins)


def _elementwise_loss(predicted: Any, target: Any, reduction: int = 1, *_: Any) -> torch.Tensor:
    """The real kernel returns the reduced loss as a view of the storage of per-element losses."""
    losses = predicted.new_empty(torch.broadcast_shapes(predicted.shape, target.shape))
    return losses.as_strided((), ()) if reduction else losses


def _weight_norm_backward(_: Any, direction: Any, magnitude: Any, *__: Any) -> tuple[Any, Any]:
    """torch 2.6 has no meta kernel for this operator."""
    return torch.empty_like(direction), torch.empty_like(magnitude)


def _ctc_loss(log_probs: Any, targets: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    frames, batch, _classes = log_probs.shape
    target_length = -(-targets.numel() // batch)
    return log_probs.new_empty(batch), log_probs.new_empty(batch, frames, 2 * target_length + 1)


def _ctc_loss_backward(gradient: Any, log_probs: Any, *_: Any, **__: Any) -> torch.Tensor:
    return torch.empty_like(log_probs)


def _lstm_layer(*args: Any) -> tuple[Any, ...]:
    """Adds the workspace that is saved for backward, which torch's meta kernel leaves out.

    The size is oneDNN's, measured at three sizes with torch 2.13. It is assumed for cuDNN too.
    """
    *outputs, _ = aten.mkldnn_rnn_layer(*args)
    (steps, batch, inputs), hidden = args[0].shape, outputs[0].shape[-1]
    size = steps * batch * (36 * hidden + 26 * max(inputs, hidden))
    return *outputs, args[0].new_empty(size, dtype=torch.uint8)


# These replace torch's meta kernels where those are missing, too strict or unlike the real kernel.
_OWN_META_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.mkldnn_rnn_layer.default: _lstm_layer,
    aten.mse_loss.default: _elementwise_loss,
    aten.smooth_l1_loss.default: _elementwise_loss,
    aten.histc.default: _histc,
    torch_private.GROUPED_MM: _grouped_mm,
    torch_private.WEIGHT_NORM_BACKWARD: _weight_norm_backward,
    **dict.fromkeys(torch_private.CTC_LOSS, _ctc_loss),
    **dict.fromkeys(torch_private.CTC_LOSS_BACKWARD, _ctc_loss_backward),
}
