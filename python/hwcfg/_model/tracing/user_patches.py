"""Handles the functions that a user has attached to a module: hooks, or a replaced `forward`."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hwcfg._model.tracing import torch_private

_LIBRARIES = ("builtins", "torch", "transformers", "kernels", "peft", "accelerate")
_FUNCTION_TYPES = (types.FunctionType, types.MethodType, functools.partial)
_MAX_DEPTH = 8  # of functions that refer to other functions


def _attached_functions(module: nn.Module) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yields, for each function attached to the module, the dict that it is in and its key."""
    attributes = vars(module)
    for name, value in attributes.items():
        if isinstance(value, _FUNCTION_TYPES):
            yield attributes, name
    for name in torch_private.HOOK_KEYS:
        yield from ((attributes[name], key) for key in attributes[name])


def is_from_library(function: Any) -> bool:
    """Whether torch, transformers or a related library defines the function and all it wraps.

    This looks at its globals, as `functools.wraps` gives a patch the original's `__module__`.
    """
    while isinstance(function, functools.partial):
        function = function.func
    namespace = getattr(function, "__globals__", None)
    module_name = namespace.get("__name__") if namespace is not None else type(function).__module__
    if str(module_name).partition(".")[0] not in _LIBRARIES:
        return False
    return not hasattr(function, "__wrapped__") or is_from_library(function.__wrapped__)


def runs_user_code(module: nn.Module) -> bool:
    attached = (container[key] for container, key in _attached_functions(module))
    return not all(map(is_from_library, (type(module).forward, *attached)))


def rebind_to_copy(copied: nn.Module, memo: dict[int, Any]) -> None:
    """Makes the functions attached to a deep copy refer to that copy. `memo` is deepcopy's.

    deepcopy does not copy functions, so a patch that calls the old `forward` would otherwise run
    the original module with its real weights.
    """
    rebinder = _Rebinder(memo)
    for module in copied.modules():
        for container, key in list(_attached_functions(module)):
            container[key] = rebinder.rebind(container[key], depth=0)


class _Rebinder:
    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        # Each function and its replacement, by the function's id. Keeping it reserves that id.
        self._visited: dict[int, tuple[Any, Any]] = {}

    def rebind(self, value: Any, depth: int) -> Any:
        """Returns the copy of a module or a tensor, or a function that refers to such copies.

        Any value that does not lead to a copied module or tensor is returned as it is.
        """
        if isinstance(value, nn.Module | torch.Tensor):
            return self._memo.get(id(value), value)
        if type(value) not in _FUNCTION_TYPES or depth > _MAX_DEPTH:
            return value
        if id(value) not in self._visited:
            self._visited[id(value)] = value, value  # in case the function refers to itself
            if isinstance(value, types.FunctionType):
                self._visited[id(value)] = value, self._rebuild_function(value, depth + 1)
            else:
                self._visited[id(value)] = value, self._rebuild_method_or_partial(value, depth + 1)
        return self._visited[id(value)][1]

    def _changed_values(self, values: dict[Any, Any], depth: int) -> dict[Any, Any]:
        """Returns the replacements for those of the values that need one."""
        rebound = {key: self.rebind(value, depth) for key, value in values.items()}
        return {key: value for key, value in rebound.items() if value is not values[key]}

    def _rebuild_method_or_partial(self, old: Any, depth: int) -> Any:
        if isinstance(old, types.MethodType):
            arguments, keywords = dict(enumerate((old.__func__, old.__self__))), {}
        else:
            arguments, keywords = dict(enumerate((old.func, *old.args))), old.keywords
        new_arguments = self._changed_values(arguments, depth)
        new_keywords = self._changed_values(keywords, depth)
        if not (new_arguments or new_keywords):
            return old
        return type(old)(*(arguments | new_arguments).values(), **keywords | new_keywords)

    def _rebuild_function(self, old: types.FunctionType, depth: int) -> Any:
        cells, closure = list(old.__closure__ or ()), {}
        for index, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # The cell is empty.
                closure[index] = cell.cell_contents
        names = () if is_from_library(old) else old.__code__.co_names
        used_globals = {name: old.__globals__[name] for name in names if name in old.__globals__}
        defaults, keywords = dict(enumerate(old.__defaults__ or ())), old.__kwdefaults__ or {}
        new_closure, new_globals, new_defaults, new_keywords = (
            self._changed_values(values, depth)
            for values in (closure, used_globals, defaults, keywords)
        )
        if not (new_closure or new_globals or new_defaults or new_keywords):
            return old
        for index, value in new_closure.items():
            cells[index] = types.CellType(value)
        namespace = old.__globals__ | new_globals if new_globals else old.__globals__
        all_defaults = tuple((defaults | new_defaults).values())
        new = types.FunctionType(old.__code__, namespace, old.__name__, all_defaults, tuple(cells))
        new.__kwdefaults__ = keywords | new_keywords
        vars(new).update(vars(old))
        return new
