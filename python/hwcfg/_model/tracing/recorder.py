"""The dispatch mode that runs ATen operators on TraceTensors and records what they allocate."""

import functools
import math
import types
from typing import Any

import torch

from hwcfg._model.kernel_rules import Device
from hwcfg._model.tracing import frames, torch_private
from hwcfg._model.tracing.autocast import Autocast
from hwcfg._model.tracing.errors import Untraceable
from hwcfg._model.tracing.shape_inference import (
    InferredOutputs,
    OutputSpec,
    infer_outputs,
    traits_of,
)
from hwcfg._model.tracing.tensor import (
    LazyValue,
    TraceStorage,
    TraceTensor,
    constant_tensor,
    map_tensors,
    real_storage,
    real_value,
    require_values,
    tensors_in,
)
from hwcfg._model.tracing.threads import stop_if_asked
from hwcfg._model.tracing.timeline import Timeline
from hwcfg._model.tracing.torch_private import TO_COPY
from hwcfg._model.tracing.work_log import WorkLog
from hwcfg._model.tracing.workspace import workspace_bytes

aten = torch.ops.aten

_MAX_OPERATIONS = 2_000_000
# A router of a mixture of experts uses one of these to choose each token's experts.
_ROUTING_OPS = (aten.topk.default, aten.argmax.default, aten.max.dim)
_ROUTER_NAME_PARTS = ("route", "gate", "gating", "moe")
# The value that each of these fills its output with. None means that it is the last argument.
_FILL_VALUES = {
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
    aten.full_like.default: None,
    aten.new_full.default: None,
}
_COPY_OR_SUM_OPS = {TO_COPY, aten.clone.default, aten.add.Tensor}
_PLACEHOLDER = torch.empty(0, device="meta")
_OP_NAMES_FOR_ERRORS = {torch_private.ITEM: "Tensor.item() or a tensor used as a number or bool"}


class Recorder(torch_private.ThreadLocalDispatchMode):
    """Answers each operator with TraceTensors, and enters it in `timeline` and `work`."""

    def __init__(self, shape_cache: dict[object, InferredOutputs], device: Device) -> None:
        """All traces of one model share `shape_cache`. `device` is the one being planned for."""
        super().__init__()
        self.timeline, self.autocast = Timeline(), Autocast()
        self.work = WorkLog(self.timeline)
        self._shape_cache, self._device = shape_cache, device
        # If this is set, a gradient counts as so many elements of this size, whatever its type.
        self.gradient_itemsize: int | None = None
        self._operation_count = 0
        self._external_weights: set[int] = set()  # the ids of weights that are not in the module
        # Inside a compiled function, dynamo would try to compile the recorder itself.
        if torch_private.is_dynamo_imported():
            uncompiled = torch.compiler.disable(Recorder.__torch_dispatch__)
            self.__dict__["__torch_dispatch__"] = types.MethodType(uncompiled, self)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stop_if_asked()
        self._operation_count += 1
        if self._operation_count > _MAX_OPERATIONS:
            raise Untraceable(f"a step takes more than {_MAX_OPERATIONS:,} operations")
        with torch_private.no_torch_function():
            kwargs = kwargs or {}
            if op is TO_COPY and self.autocast.should_cache(args[0], kwargs.get("dtype")):
                return self._cached_cast(args[0], kwargs)
            return self._run(op, args, kwargs)

    def track(self, tensor: TraceTensor) -> TraceTensor:
        """Counts a tensor that no operator made, such as an input or a buffer, and returns it."""
        self.timeline.allocate(tensor.storage_, tensor.layout_.shape, [])
        return tensor

    def _cached_cast(self, weight: Any, kwargs: Any) -> TraceTensor:
        cache, weight = self.autocast.cache, self._as_trace_tensor(weight)
        assert cache is not None
        if weight.storage_ not in cache:
            cast = self._run(TO_COPY, (weight,), kwargs)
            cache[weight.storage_] = cast.layout_, cast.storage_
        return TraceTensor(*cache[weight.storage_])

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs: list[Any] = []
        key = (op, _cache_key(args, inputs), _cache_key(kwargs.items(), inputs) if kwargs else None)
        if any(type(tensor) is not TraceTensor for tensor in inputs):
            if op is aten.lift_fresh.default:  # torch.tensor() has just made a real tensor.
                return self.track(constant_tensor(args[0]))
            args, kwargs = map_tensors(self._as_trace_tensor, (args, kwargs))
            return self._run(op, args, kwargs)

        traits = traits_of(op)
        if traits.reads_values and kwargs.get("output_size") is None:
            return self._run_on_real_values(op, args, kwargs, inputs)
        if op is aten.index.Tensor and any(index.dtype == torch.bool for index in inputs[1:]):
            return self._run(op, (args[0], self._masks_to_indices(args[1])), {})
        if op is aten.scatter_add.default and _is_running_backward_node("GatherBackward0"):
            # Autograd does this in place for real tensors, but not for subclasses of Tensor.
            return self._run(aten.scatter_add_.default, args, kwargs)
        inferred = self._shape_cache.get(key)
        if inferred is None:
            inferred = self._shape_cache[key] = infer_outputs(op, args, kwargs)
        if inferred.work:
            self.work.add(inferred.work)

        outputs = []
        for index, spec in enumerate(inferred.tensors):
            if spec.aliased_input is None:
                storage = TraceStorage(spec.storage_bytes)
                if not traits.is_random:
                    storage.value = _lazy_value(op, args, kwargs, inputs, index, spec)
                self.timeline.allocate(
                    storage, spec.layout.shape, inputs, is_copy_or_sum=op in _COPY_OR_SUM_OPS
                )
                outputs.append(TraceTensor(spec.layout, storage))
            elif spec.is_input and traits.is_in_place:
                outputs.append(_resize_in_place(inputs[spec.aliased_input], spec))
            else:
                outputs.append(TraceTensor(spec.layout, inputs[spec.aliased_input].storage_))
        if outputs and (size := workspace_bytes(op, self._device, args, inputs, outputs)):
            # Nothing refers to this storage, so it is freed again at once.
            self.timeline.allocate(TraceStorage(size), (), inputs)
        if op is torch_private.GROUPED_MM and outputs[0].dim() == 3:
            # This is the gradient of a stack of experts, which does not grow with the batch.
            outputs[0].storage_.allocation.kind = "buffers"
        if traits.written_arguments:
            self._record_writes(op, args, kwargs, inputs)
        elif op in _ROUTING_OPS or op is aten.rand.default:
            _assume_outcome(op, outputs[-1], args)
        if isinstance(inferred.structure, torch.Tensor):
            return outputs[0]
        return map_tensors(lambda _: outputs.pop(0), inferred.structure)

    def _as_trace_tensor(self, tensor: torch.Tensor) -> TraceTensor:
        """Converts a real tensor that the model has reached through a global or a closure."""
        if type(tensor) is TraceTensor:
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():  # Backward would write to its .grad.
            raise Untraceable(
                f"it trains a tensor of shape {list(tensor.shape)} that it does not reach through "
                f"self, {frames.model_location()}. Make that tensor's module a part of this one"
            )
        if isinstance(tensor, torch.nn.Parameter) and id(tensor) not in self._external_weights:
            self._external_weights.add(id(tensor))
            self.timeline.allocate_permanent(tensor.nbytes)
        return constant_tensor(tensor)

    def _record_writes(self, op: Any, args: Any, kwargs: Any, inputs: list[TraceTensor]) -> None:
        """Updates the values that an in-place operator changes, or notes a write to a .grad."""
        traits = traits_of(op)
        targets = tensors_in(
            [
                args[position] if position < len(args) else kwargs.get(name)
                for position, name in traits.written_arguments
            ]
        )
        for target in targets:
            if target.storage_.is_gradient:
                itemsize = self.gradient_itemsize or target.dtype.itemsize
                elements = target.storage_.size // itemsize
                self.timeline.accumulate_gradient(inputs[-1].storage_, elements)
            elif len(targets) == 1 and not traits.is_random:
                index = [tensor is target for tensor in inputs].index(True)
                target.storage_.value = _lazy_value(op, args, kwargs, inputs, index)
            else:
                target.storage_.value = None

    def _run_on_real_values(
        self, op: Any, args: Any, kwargs: Any, inputs: list[TraceTensor]
    ) -> Any:
        """Really runs an operator whose outputs' shapes depend on its inputs' values."""
        if op is aten.masked_select.default:  # The shape depends only on the mask.
            source, mask = args
            require_values([mask], "aten.masked_select")
            if source.storage_.value is None:
                shape = torch.broadcast_shapes(source.shape, mask.shape)
                count = int(real_value(mask).expand(shape).sum())
                return self._run(aten.new_empty.default, (source, [count]), {})
        require_values(inputs, _OP_NAMES_FOR_ERRORS.get(op) or str(op.overloadpacket))
        from_example = any(tensor.storage_.value.from_example for tensor in inputs)  # type: ignore[union-attr]
        result = op(*map_tensors(real_value, args), **map_tensors(real_value, kwargs))
        return map_tensors(
            lambda tensor: self.track(constant_tensor(tensor, from_example=from_example)), result
        )

    def _masks_to_indices(self, indices: list[Any]) -> list[Any]:
        """Replaces each boolean mask among aten.index's indices by the positions of its Trues."""
        converted = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                converted.append(index)
            else:
                require_values([index], "aten.index (indexing by a mask, which is a nonzero)")
                positions = self._run_on_real_values(aten.nonzero.default, (index,), {}, [index])
                converted += self._run(aten.unbind.int, (positions, 1), {})
        return converted


def _is_running_backward_node(name: str) -> bool:
    node = torch_private.current_autograd_node()
    return node is not None and bool(node.name() == name)


def _cache_key(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """Returns all that decides the outputs' layouts, and appends each tensor to `tensors`."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(value.layout_ if kind is TraceTensor else None)
        elif kind is list or kind is tuple:
            key.append(_cache_key(value, tensors))
        else:
            # 1, 1.0 and True compare equal, but can give outputs of different dtypes.
            key.append(value if kind is int else (kind, value))
    return tuple(key)


def _resize_in_place(tensor: TraceTensor, spec: OutputSpec) -> TraceTensor:
    """Gives a tensor the layout that an in-place operator has left it with."""
    if tensor.layout_ != spec.layout:
        storage = tensor.storage_
        if spec.layout.storage_bytes > storage.size:
            storage.size, storage.value = spec.layout.storage_bytes, None
            if storage.allocation:
                storage.allocation.size = storage.size
        tensor.set_layout(spec.layout, storage)
    return tensor


def _lazy_value(
    op: Any,
    args: Any,
    kwargs: Any,
    inputs: list[TraceTensor],
    index: int,
    output: OutputSpec | None = None,
) -> LazyValue | None:
    """Returns a way to compute what an operator writes, or None if an input's value is unknown.

    With `output`, that is the output with this index. Without it, `op` works in place, and it is
    the new value of the input with this index.
    """
    if output and op in _FILL_VALUES:  # The input's values do not matter.
        layout = output.layout
        fill_value = _FILL_VALUES[op] if _FILL_VALUES[op] is not None else args[-1]
        fill = functools.partial(torch.full, layout.shape, fill_value, dtype=layout.dtype)
        return LazyValue(functools.partial(real_storage, layout, output.storage_bytes, fill), [])
    input_values: list[Any] = [tensor.storage_.value for tensor in inputs]
    if None in input_values:
        return None
    layouts = [tensor.layout_ for tensor in inputs]
    # compute() must not refer to the input tensors, or it would keep their storages alive.
    template = map_tensors(lambda _: _PLACEHOLDER, (args, kwargs))

    def compute(*contents: Any) -> Any:
        storages = list(contents)
        if output is None:
            storages[index] = storages[index].clone()
        tensors = [layout.view_of(data) for layout, data in zip(layouts, storages, strict=True)]
        real_args, real_kwargs = map_tensors(lambda _: tensors.pop(0), template)
        if output is None:
            op(*real_args, **real_kwargs)
            return storages[index]
        return real_storage(
            output.layout,
            output.storage_bytes,
            lambda: tensors_in(op(*real_args, **real_kwargs))[index],
        )

    return LazyValue(compute, input_values)


def _assume_outcome(op: Any, output: TraceTensor, args: Any) -> None:
    """Gives a value to the two kinds of unknown choice that transformers' models read.

    LayerDrop's random scalar is 1, so no layer is dropped. A router sends tokens to the experts in
    turn, so routing is even.
    """
    layout, storage = output.layout_, output.storage_
    if storage.value or not frames.called_from_transformers():
        return
    if op is aten.rand.default:
        if layout.shape:
            return
        fill = functools.partial(torch.ones, ())
    else:
        frame = frames.model_frame()
        class_and_method = f"{type(frame.f_locals.get('self')).__name__} {frame.f_code.co_name}"
        if not any(part in class_and_method.lower() for part in _ROUTER_NAME_PARTS):
            return
        experts = args[0].shape[-1]

        def fill() -> torch.Tensor:  # type: ignore[misc]
            return (torch.arange(math.prod(layout.shape)) % experts).view(layout.shape)

    storage.value = LazyValue(functools.partial(real_storage, layout, storage.size, fill), [])
