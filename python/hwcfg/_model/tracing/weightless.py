"""Tensors that have a shape and no memory, and the few values that a trace needs of them.

A model reads some values to decide its shapes: whether a mask hides anything, or where an image's
tokens are. So a storage whose contents follow from constants keeps the recipe for them, which is
run only if they are read. Whatever depends on a weight or on random numbers has no recipe.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch

_LARGEST_VALUE_BYTES = 1 << 28
NO_TRITON = (
    "which needs real memory. Plan before the model is patched with such kernels; "
    "loss='chunked' or loss='fused' then counts Liger's"
)


class Untraceable(Exception):
    """Continues the sentence "MODEL cannot be traced: "."""


class Refused(Exception):
    """A whole sentence on a setting that this model cannot be traced with."""


class SampleFailed(Exception):
    """Describes a made-up image or sound that the model did not take. Its cause says why."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Layout":
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return cls(tuple(shape), tuple(strides), 0, dtype)

    @property
    def storage_bytes(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return int((self.offset + last + 1) * self.dtype.itemsize)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class Recipe:
    """The contents of a storage: `make` gives them, from those of the `ingredients`."""

    __slots__ = ("contents", "from_example", "ingredients", "make")

    def __init__(
        self,
        make: Callable[..., torch.UntypedStorage],
        ingredients: "list[Recipe]",
        *,
        from_example: bool = False,
    ) -> None:
        self.make, self.ingredients = make, ingredients
        self.from_example: bool = from_example or any(part.from_example for part in ingredients)
        self.contents: torch.UntypedStorage | None = None

    def run(self) -> torch.UntypedStorage:
        pending = [self]  # a loop over tokens makes chains too long for recursion
        while pending:
            recipe = pending[-1]
            if missing := [part for part in recipe.ingredients if part.contents is None]:
                pending += missing
                continue
            if recipe.contents is None:
                recipe.contents = recipe.make(*(part.contents for part in recipe.ingredients))
            pending.pop()
        return self.contents


def new_contents(layout: Layout, size: int, fill: Callable[[], torch.Tensor]) -> Any:
    """A real storage in which `layout` shows what `fill` returns."""
    if size > _LARGEST_VALUE_BYTES:
        raise Untraceable(f"it reads values that take {size:,} bytes to compute")
    tensor = fill()
    if Layout.of(tensor) == layout:
        return tensor.untyped_storage()
    storage = torch.UntypedStorage(size)
    layout.over(storage).copy_(tensor)
    return storage


class Storage:
    """What a tensor and its views share. `on_free` is called when the last of them goes."""

    __slots__ = ("allocation", "is_gradient", "is_weight", "on_free", "recipe", "size")

    def __init__(self, size: int, recipe: Recipe | None = None) -> None:
        self.size, self.recipe = size, recipe
        self.is_weight = False  # or made from weights alone
        self.is_gradient = False  # it is some parameter's .grad
        self.allocation: Any = None
        self.on_free: Callable[[Any], None] | None = None

    def __del__(self) -> None:
        if self.on_free:
            self.on_free(self.allocation)


class Weightless(torch.Tensor):  # type: ignore[misc]
    """Passes for a tensor on the CPU, so that autograd and autocast treat it as they do those."""

    layout_: Layout
    storage_: Storage

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, layout: Layout, storage: Storage) -> "Weightless":
        shape, strides, offset, dtype = layout
        tensor: Weightless = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=_CPU
        )
        tensor.layout_, tensor.storage_ = layout, storage
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Outside a trace. A library's cache can keep a constant that was made during one."""
        return op(*mapped(real_value, args), **mapped(real_value, kwargs or {}))

    def lay_out(self, layout: Layout, storage: Storage) -> None:
        """Changes this very tensor, as unsqueeze_() and assigning to .data do."""
        with no_dispatch():
            torch._C.TensorBase.data.__set__(self, Weightless(layout, storage))
        self.layout_, self.storage_ = layout, storage

    @property
    def data(self) -> "Weightless":
        return self.detach()  # type: ignore[no-any-return]

    @data.setter
    def data(self, tensor: "Weightless") -> None:
        self.lay_out(tensor.layout_, tensor.storage_)

    def data_ptr(self) -> int:
        """Triton would launch its kernel on this null address, and so break a running CUDA."""
        if package_of(sys._getframe(1)) == "triton":
            raise Untraceable(f"it runs a Triton kernel, {NO_TRITON}")
        return int(super().data_ptr())

    def tolist(self) -> Any:
        return _read(self, "Tensor.tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with no_dispatch():
            return _read(self, "Tensor.numpy()").numpy().copy()

    def __repr__(self) -> str:
        return f"Weightless({self.layout_.shape}, {self.layout_.dtype})"


_CPU = torch.device("cpu")


def unknown(shape: tuple[int, ...], dtype: torch.dtype) -> Weightless:
    layout = Layout.dense(shape, dtype)
    return Weightless(layout, Storage(layout.storage_bytes))


def constant(tensor: torch.Tensor, *, from_example: bool = False) -> Weightless:
    """Stands for a real tensor, which is never written to. One off the CPU has unknown values."""
    layout = Layout.dense(tuple(tensor.shape), tensor.dtype)
    recipe = None
    if tensor.device == _CPU:

        def make() -> Any:
            return new_contents(layout, layout.storage_bytes, tensor.detach)

        recipe = Recipe(make, [], from_example=from_example)
    return Weightless(layout, Storage(layout.storage_bytes, recipe))


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each tensor in it changed. Unlike pytree's, it leaves no cycle to hold them."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(change, item) for item in value])
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def real_value(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Weightless):
        return tensor
    if tensor.storage_.recipe is None:
        raise Untraceable("a tensor of a trace has no values")
    with no_dispatch(), torch.no_grad():
        return tensor.layout_.over(tensor.storage_.recipe.run())


def _read(tensor: Weightless, operation: str) -> torch.Tensor:
    require_values([tensor], operation)
    return real_value(tensor)


def require_values(tensors: list[Weightless], operation: str) -> None:
    """Refuses to let a model's shapes or course follow from data.

    transformers may read the example's masks and token ids, as the plan says what it assumes of
    them. What other code makes of one example says nothing about the next. The backward pass
    reads only masks that the forward pass has used.
    """
    recipes = [tensor.storage_.recipe for tensor in tensors]
    from_example = any(recipe and recipe.from_example for recipe in recipes)
    in_backward = torch._C._current_autograd_node() is not None
    if None in recipes or (from_example and not (in_backward or in_transformers())):
        raise Untraceable(f"what it does depends on its data, through {operation} {place()}")


def place() -> str:
    frame = caller()
    return f"in {frame.f_code.co_name}() at {frame.f_code.co_filename}:{frame.f_lineno}"


def package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_plumbing(frame: Any) -> bool:
    return package_of(frame) in ("torch", "hwcfg")


def caller() -> Any:
    """The frame of the model's own code that is running."""
    frame = sys._getframe(1)
    while frame.f_back and is_plumbing(frame):
        frame = frame.f_back
    return frame


def in_transformers() -> bool:
    return package_of(caller()) == "transformers"
