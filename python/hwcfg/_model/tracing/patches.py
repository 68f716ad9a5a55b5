"""Functions that a user has put on a module: a replaced `forward`, or a hook."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_LIBRARIES = ("builtins", "torch", "transformers", "kernels", "peft", "accelerate")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_DEEPEST = 8


def _functions_on(module: nn.Module) -> Iterator[tuple[dict[Any, Any], Any]]:
    """The dict and the key under which each is held."""
    fields = vars(module)
    yield from ((fields, name) for name, value in fields.items() if isinstance(value, _FUNCTIONS))
    yield from ((fields[name], key) for name in _HOOKS for key in fields[name])


def is_from_library(function: Any) -> bool:
    """Its globals tell, as `functools.wraps` gives a patch the `__module__` of what it replaces."""
    while isinstance(function, functools.partial):
        function = function.func
    names = getattr(function, "__globals__", None)
    home = names.get("__name__") if names is not None else type(function).__module__
    if str(home).partition(".")[0] not in _LIBRARIES:
        return False
    return not hasattr(function, "__wrapped__") or is_from_library(function.__wrapped__)


def is_patched(module: nn.Module) -> bool:
    """Whether it runs any code of the user's, which may treat one layer unlike the next."""
    functions = [type(module).forward, *(held[key] for held, key in _functions_on(module))]
    return not all(map(is_from_library, functions))


def point_at_copies(module: nn.Module, copies: dict[int, Any]) -> None:
    """deepcopy shares functions, so a patch that calls the old `forward` would run the original.

    `module` is the copy, and `copies` is deepcopy's memo.
    """
    rebinder = _Rebinder(copies)
    for part in module.modules():
        for held, key in list(_functions_on(part)):
            held[key] = rebinder.rebound(held[key], 0)


class _Rebinder:
    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        self._done: dict[int, tuple[Any, Any]] = {}  # each original is kept, so that its id stays

    def rebound(self, value: Any, depth: int) -> Any:
        """`value` itself, unless it leads to a module or a tensor that was copied."""
        if isinstance(value, nn.Module | torch.Tensor):
            return self._copies.get(id(value), value)
        if type(value) not in _FUNCTIONS or depth > _DEEPEST:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a function that refers to itself
            self._done[id(value)] = value, self._remade(value, depth + 1)
        return self._done[id(value)][1]

    def _changes(self, values: dict[Any, Any], depth: int) -> dict[Any, Any]:
        new = {key: self.rebound(value, depth) for key, value in values.items()}
        return {key: value for key, value in new.items() if value is not values[key]}

    def _remade(self, old: Any, depth: int) -> Any:
        if isinstance(old, types.FunctionType):
            return self._remade_function(old, depth)
        is_method = isinstance(old, types.MethodType)
        arguments = (old.__func__, old.__self__) if is_method else (old.func, *old.args)
        parts = dict(enumerate(arguments))
        keywords = {} if is_method else old.keywords
        new_parts, new_keywords = self._changes(parts, depth), self._changes(keywords, depth)
        if not (new_parts or new_keywords):
            return old
        return type(old)(*(parts | new_parts).values(), **keywords | new_keywords)

    def _remade_function(self, old: types.FunctionType, depth: int) -> Any:
        cells, closed = list(old.__closure__ or ()), {}
        for index, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # it is empty
                closed[index] = cell.cell_contents
        used = () if is_from_library(old) else old.__code__.co_names
        named = {name: old.__globals__[name] for name in used if name in old.__globals__}
        defaults, keywords = dict(enumerate(old.__defaults__ or ())), old.__kwdefaults__ or {}
        changes = [self._changes(values, depth) for values in (closed, named, defaults, keywords)]
        if not any(changes):
            return old
        for index, value in changes[0].items():
            cells[index] = types.CellType(value)
        names = old.__globals__ | changes[1] if changes[1] else old.__globals__
        arguments = tuple((defaults | changes[2]).values())
        new = types.FunctionType(old.__code__, names, old.__name__, arguments, tuple(cells))
        new.__kwdefaults__ = keywords | changes[3]
        vars(new).update(vars(old))
        return new
