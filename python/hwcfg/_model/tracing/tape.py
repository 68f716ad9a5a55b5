"""Runs torch's operations on weightless tensors, and records when each storage lives and dies."""

import contextlib
import functools
import math
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from hwcfg._model.kernel_rules import Device
from hwcfg._model.tracing.autocast import Autocast
from hwcfg._model.tracing.results import GROUPED_MM, Result, Results, infer, operation
from hwcfg._model.tracing.threads import stop_if_asked
from hwcfg._model.tracing.timeline import Timeline
from hwcfg._model.tracing.weightless import (
    Recipe,
    Storage,
    Untraceable,
    Weightless,
    caller,
    constant,
    in_transformers,
    mapped,
    new_contents,
    place,
    real_value,
    require_values,
    tensors_in,
)
from hwcfg._model.tracing.workspace import workspace_bytes

aten = torch.ops.aten

_MOST_OPERATIONS = 2_000_000
_CHOICES = (aten.topk.default, aten.argmax.default, aten.max.dim)
_FILLS = {
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
    aten.full_like.default: None,
    aten.new_full.default: None,
}
_SAME = {aten._to_copy.default, aten.clone.default, aten.add.Tensor}
_HOLE = torch.empty(0, device="meta")
_ROUTER_WORDS = ("route", "gate", "gating", "moe")
_SPOKEN = {aten._local_scalar_dense.default: "Tensor.item() or a tensor used as a number or bool"}


class ThreadMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that other threads cannot notice: torch's own sets global flags."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()


class Tape(ThreadMode):
    def __init__(self, inferred: dict[object, Results], device: Device) -> None:
        """`inferred` is shared by the traces of one model."""
        super().__init__()
        self.timeline, self.autocast = Timeline(), Autocast()
        self._inferred, self._device = inferred, device
        self._operations = 0
        self._outside: set[int] = set()  # the ids of weights that the module does not hold
        # Inside a compiled function, the tape itself would be compiled. Importing dynamo for
        # this would wrap some of torch's functions.
        if "torch._dynamo" in sys.modules:
            plain = torch.compiler.disable(Tape.__torch_dispatch__)
            self.__dict__["__torch_dispatch__"] = types.MethodType(plain, self)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stop_if_asked()
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise Untraceable(f"a step takes more than {_MOST_OPERATIONS:,} operations")
        with torch._C.DisableTorchFunction():
            kwargs = kwargs or {}
            if op is aten._to_copy.default and self.autocast.caches(args[0], kwargs.get("dtype")):
                return self._cast_once(args[0], kwargs)
            return self._run(op, args, kwargs)

    def _cast_once(self, weight: Any, kwargs: Any) -> Weightless:
        casts, weight = self.autocast.casts, self._weightless(weight)
        assert casts is not None
        if weight.storage_ not in casts:
            cast = self._run(aten._to_copy.default, (weight,), kwargs)
            casts[weight.storage_] = cast.layout_, cast.storage_
        return Weightless(*casts[weight.storage_])

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs: list[Any] = []
        key = (op, _key(args, inputs), _key(kwargs.items(), inputs) if kwargs else None)
        if any(type(tensor) is not Weightless for tensor in inputs):
            if op is aten.lift_fresh.default:
                return self.counted(constant(args[0]))
            args, kwargs = mapped(self._weightless, (args, kwargs))
            return self._run(op, args, kwargs)

        traits = operation(op)
        if traits.reads_values and kwargs.get("output_size") is None:
            return self._read(op, args, kwargs, inputs)
        if op is aten.index.Tensor and any(i.dtype == torch.bool for i in inputs[1:]):
            return self._run(op, (args[0], self._positions(args[1])), {})
        if op is aten.scatter_add.default and _is_undoing("GatherBackward0"):
            # Autograd works in place here, except on subclasses of Tensor.
            return self._run(aten.scatter_add_.default, args, kwargs)
        results = self._inferred.get(key)
        if results is None:
            results = self._inferred[key] = infer(op, args, kwargs)

        outputs = []
        for index, result in enumerate(results.tensors):
            if result.source is None:
                storage = Storage(result.size)
                if not traits.random:
                    storage.recipe = _recipe(op, args, kwargs, inputs, index, result)
                self.timeline.allocate(storage, result.layout.shape, inputs, same=op in _SAME)
                outputs.append(Weightless(result.layout, storage))
            elif result.is_source and op._schema.is_mutable:
                outputs.append(_resized(inputs[result.source], result))
            else:
                outputs.append(Weightless(result.layout, inputs[result.source].storage_))
        if outputs and (size := workspace_bytes(op, self._device, args, inputs, outputs)):
            self.timeline.allocate(Storage(size), (), inputs)
        if op is GROUPED_MM and outputs[0].dim() == 3:  # a stack's gradient
            outputs[0].storage_.allocation.kind = "buffers"
        if traits.written:
            self._write(op, args, kwargs, inputs)
        elif op in _CHOICES or op is aten.rand.default:
            _assume(op, outputs[-1], args)
        if isinstance(results.form, torch.Tensor):
            return outputs[0]
        return mapped(lambda _: outputs.pop(0), results.form)

    def _weightless(self, tensor: torch.Tensor) -> Weightless:
        if type(tensor) is Weightless:
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():  # backward would write its .grad
            raise Untraceable(
                f"it trains a tensor of shape {list(tensor.shape)} that it does not reach through "
                f"self, {place()}. Make that tensor's module a part of this one"
            )
        if isinstance(tensor, torch.nn.Parameter) and id(tensor) not in self._outside:
            self._outside.add(id(tensor))
            self.timeline.hold(tensor.nbytes)
        return constant(tensor)

    def counted(self, tensor: Weightless) -> Weightless:
        self.timeline.allocate(tensor.storage_, tensor.layout_.shape, [])
        return tensor

    def _write(self, op: Any, args: Any, kwargs: Any, inputs: list[Weightless]) -> None:
        traits = operation(op)
        targets = tensors_in(
            [args[i] if i < len(args) else kwargs.get(n) for i, n in traits.written]
        )
        for target in targets:
            if target.storage_.is_gradient:
                self.timeline.deliver(inputs[-1].storage_, target.numel())
            elif len(targets) == 1 and not traits.random:
                index = [tensor is target for tensor in inputs].index(True)
                target.storage_.recipe = _recipe(op, args, kwargs, inputs, index)
            else:
                target.storage_.recipe = None

    def _read(self, op: Any, args: Any, kwargs: Any, inputs: list[Weightless]) -> Any:
        """Really runs an operation whose results' shapes follow from values."""
        if op is aten.masked_select.default:
            source, mask = args
            require_values([mask], "aten.masked_select")
            if source.storage_.recipe is None:
                shape = torch.broadcast_shapes(source.shape, mask.shape)
                count = int(real_value(mask).expand(shape).sum())
                return self._run(aten.new_empty.default, (source, [count]), {})
        require_values(inputs, _SPOKEN.get(op) or str(op.overloadpacket))
        example = any(tensor.storage_.recipe.from_example for tensor in inputs)  # type: ignore[union-attr]
        result = op(*mapped(real_value, args), **mapped(real_value, kwargs))
        return mapped(lambda tensor: self.counted(constant(tensor, from_example=example)), result)

    def _positions(self, indices: list[Any]) -> list[Any]:
        """The indices with each mask replaced by the places at which it is true."""
        positions = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                positions.append(index)
            else:
                require_values([index], "aten.index (indexing by a mask, which is a nonzero)")
                places = self._read(aten.nonzero.default, (index,), {}, [index])
                positions += self._run(aten.unbind.int, (places, 1), {})
        return positions


def _is_undoing(name: str) -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and bool(node.name() == name)


def _key(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """All that decides the results' layouts. Gathers the tensors on the way."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(value.layout_ if kind is Weightless else None)
        elif kind is list or kind is tuple:
            key.append(_key(value, tensors))
        else:
            key.append(value if kind is int else (kind, value))  # 1, 1.0 and True are equal
    return tuple(key)


def _resized(tensor: Weightless, result: Result) -> Weightless:
    if tensor.layout_ != result.layout:
        storage = tensor.storage_
        if result.layout.storage_bytes > storage.size:
            storage.size, storage.recipe = result.layout.storage_bytes, None
            if storage.allocation:
                storage.allocation.size = storage.size
        tensor.lay_out(result.layout, storage)
    return tensor


def _recipe(
    op: Any,
    args: Any,
    kwargs: Any,
    inputs: list[Weightless],
    index: int,
    result: Result | None = None,
) -> Recipe | None:
    """For the result with that index or, without `result`, for the input that `op` writes to."""
    if result and op in _FILLS:  # whatever their argument holds
        value = _FILLS[op] if _FILLS[op] is not None else args[-1]
        fill = functools.partial(torch.full, result.layout.shape, value, dtype=result.layout.dtype)
        return Recipe(functools.partial(new_contents, result.layout, result.size, fill), [])
    ingredients: list[Any] = [tensor.storage_.recipe for tensor in inputs]
    if None in ingredients:
        return None
    layouts = [tensor.layout_ for tensor in inputs]
    form = mapped(lambda _: _HOLE, (args, kwargs))  # must not keep the tensors alive

    def make(*contents: Any) -> Any:
        storages = list(contents)
        if result is None:
            storages[index] = storages[index].clone()
        values = [layout.over(storage) for layout, storage in zip(layouts, storages, strict=True)]
        real_args, real_kwargs = mapped(lambda _: values.pop(0), form)
        if result is None:
            op(*real_args, **real_kwargs)
            return storages[index]
        return new_contents(
            result.layout, result.size, lambda: tensors_in(op(*real_args, **real_kwargs))[index]
        )

    return Recipe(make, ingredients)


def _assume(op: Any, output: Weightless, args: Any) -> None:
    """Settles transformers' random and learned choices: no layer is dropped, routing is even."""
    layout, storage = output.layout_, output.storage_
    if storage.recipe or not in_transformers():
        return
    if op is aten.rand.default:
        if layout.shape:
            return
        fill = functools.partial(torch.ones, ())
    else:
        frame = caller()
        where = f"{type(frame.f_locals.get('self')).__name__} {frame.f_code.co_name}".lower()
        if not any(word in where for word in _ROUTER_WORDS):
            return
        experts = args[0].shape[-1]

        def fill() -> torch.Tensor:  # type: ignore[misc]
            return (torch.arange(math.prod(layout.shape)) % experts).view(layout.shape)

    storage.recipe = Recipe(functools.partial(new_contents, layout, storage.size, fill), [])
