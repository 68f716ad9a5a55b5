"""TraceTensor, a tensor that has a shape but no memory, and the few values that a trace needs.

A model reads some values to decide its shapes, such as whether a mask hides anything, or where an
image's tokens are. So a storage whose contents follow from constants has a LazyValue, which is
computed only if the model reads it. Whatever depends on a weight or on random numbers has none.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hwcfg._model.tracing import frames, torch_private
from hwcfg._model.tracing.errors import TRITON_ADVICE, Untraceable

_MAX_VALUE_BYTES = 1 << 28
_CPU = torch.device("cpu")


class Layout(NamedTuple):
    """How a tensor views its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Layout":
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return cls(tuple(shape), tuple(strides), 0, dtype)

    @property
    def storage_bytes(self) -> int:
        """The size of the smallest storage that has room for this layout."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return int((self.offset + last + 1) * self.dtype.itemsize)

    def view_of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Returns an ordinary tensor that views a real or meta storage with this layout."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class LazyValue:
    """The contents of a storage, which `function` computes on demand from those of `inputs`.

    `from_example` says that the contents depend on the sample's inputs.
    """

    __slots__ = ("contents", "from_example", "function", "inputs")

    def __init__(
        self,
        function: Callable[..., torch.UntypedStorage],
        inputs: "list[LazyValue]",
        *,
        from_example: bool = False,
    ) -> None:
        self.function, self.inputs = function, inputs
        self.from_example: bool = from_example or any(value.from_example for value in inputs)
        self.contents: torch.UntypedStorage | None = None

    def compute(self) -> torch.UntypedStorage:
        pending = [self]  # A loop over tokens makes chains that are too long for recursion.
        while pending:
            value = pending[-1]
            if missing := [source for source in value.inputs if source.contents is None]:
                pending += missing
                continue
            if value.contents is None:
                value.contents = value.function(*(source.contents for source in value.inputs))
            pending.pop()
        return self.contents


def real_storage(layout: Layout, size: int, make_tensor: Callable[[], torch.Tensor]) -> Any:
    """Returns a storage of `size` bytes that, viewed with `layout`, equals `make_tensor()`."""
    if size > _MAX_VALUE_BYTES:
        raise Untraceable(f"it reads values that take {size:,} bytes to compute")
    tensor = make_tensor()
    if Layout.of(tensor) == layout:
        return tensor.untyped_storage()
    storage = torch.UntypedStorage(size)
    layout.view_of(storage).copy_(tensor)
    return storage


class TraceStorage:
    """The imaginary memory that a TraceTensor and its views share.

    Attributes:
        size: Its bytes.
        value: Its contents, or None if they are unknown.
        is_weight: Whether it is a parameter or a buffer, or was computed from those alone.
        is_gradient: Whether it is some parameter's .grad.
        allocation: Its entry in the timeline, if it is counted.
        on_free: Called with `allocation` when the last tensor that uses this storage is deleted.
    """

    __slots__ = ("allocation", "is_gradient", "is_weight", "on_free", "size", "value")

    def __init__(self, size: int, value: LazyValue | None = None) -> None:
        self.size, self.value = size, value
        self.is_weight = self.is_gradient = False
        self.allocation: Any = None
        self.on_free: Callable[[Any], None] | None = None

    def __del__(self) -> None:
        if self.on_free:
            self.on_free(self.allocation)


class TraceTensor(torch.Tensor):  # type: ignore[misc]
    """A tensor without data. It reports the CPU as its device, so autocast applies to it."""

    # Tensor already has attributes called `layout` and `storage`.
    layout_: Layout
    storage_: TraceStorage

    __torch_function__ = torch_private.DISABLED_TORCH_FUNCTION

    def __new__(cls, layout: Layout, storage: TraceStorage) -> "TraceTensor":
        shape, strides, offset, dtype = layout
        tensor: TraceTensor = torch_private.make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=_CPU
        )
        tensor.layout_, tensor.storage_ = layout, storage
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs only outside a trace, on a constant that a library cached during one."""
        return op(*map_tensors(real_value, args), **map_tensors(real_value, kwargs or {}))

    def set_layout(self, layout: Layout, storage: TraceStorage) -> None:
        """Changes this tensor in place, as unsqueeze_() and an assignment to .data do."""
        with torch_private.no_dispatch():
            torch_private.set_tensor_data(self, TraceTensor(layout, storage))
        self.layout_, self.storage_ = layout, storage

    @property
    def data(self) -> "TraceTensor":
        return self.detach()  # type: ignore[no-any-return]

    @data.setter
    def data(self, tensor: "TraceTensor") -> None:
        self.set_layout(tensor.layout_, tensor.storage_)

    def data_ptr(self) -> int:
        """Refuses Triton, which would launch a kernel on this null address and so break CUDA."""
        if frames.package_of(sys._getframe(1)) == "triton":
            raise Untraceable(f"it runs a Triton kernel, {TRITON_ADVICE}")
        return int(super().data_ptr())

    def tolist(self) -> Any:
        require_values([self], "Tensor.tolist()")
        return real_value(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        require_values([self], "Tensor.numpy()")
        with torch_private.no_dispatch():
            return real_value(self).numpy().copy()

    def __repr__(self) -> str:
        return f"TraceTensor({self.layout_.shape}, {self.layout_.dtype})"


def unknown_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> TraceTensor:
    """Returns a contiguous TraceTensor whose values are unknown."""
    layout = Layout.contiguous(shape, dtype)
    return TraceTensor(layout, TraceStorage(layout.storage_bytes))


def constant_tensor(tensor: torch.Tensor, *, from_example: bool = False) -> TraceTensor:
    """Returns a TraceTensor for a real tensor, whose values are known if it is on the CPU.

    The trace never writes to the real tensor.
    """
    layout = Layout.contiguous(tuple(tensor.shape), tensor.dtype)
    value = None
    if tensor.device == _CPU:

        def contents() -> Any:
            return real_storage(layout, layout.storage_bytes, tensor.detach)

        value = LazyValue(contents, [], from_example=from_example)
    return TraceTensor(layout, TraceStorage(layout.storage_bytes, value))


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each tensor in nested lists, tuples and dicts.

    torch's tree_map() leaves a reference cycle behind, which would keep the tensors alive.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Any]:
    """Returns the tensors in nested lists, tuples and dicts, and in subclasses of those."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def real_value(tensor: torch.Tensor) -> torch.Tensor:
    """Computes a TraceTensor's values, and returns them as a real tensor."""
    if not isinstance(tensor, TraceTensor):
        return tensor
    if tensor.storage_.value is None:
        raise Untraceable("a tensor of a trace has no values")
    with torch_private.no_dispatch(), torch.no_grad():
        return tensor.layout_.view_of(tensor.storage_.value.compute())


def require_values(tensors: list[TraceTensor], operation: str) -> None:
    """Raises Untraceable if reading these tensors would make shapes or branches depend on data.

    Values that come from the sample are data too, because one sample says nothing about the next.
    There are two exceptions. transformers may read the sample's masks and token ids, since the
    plan states what it assumes about them. The backward pass may too, since it reads only masks
    that the forward pass has already used.
    """
    values = [tensor.storage_.value for tensor in tensors]
    from_example = any(value and value.from_example for value in values)
    in_backward = torch_private.current_autograd_node() is not None
    if None in values or (from_example and not (in_backward or frames.called_from_transformers())):
        raise Untraceable(
            f"what it does depends on its data, through {operation} {frames.model_location()}"
        )
