"""Gives a trace its own generators in place of Python's and NumPy's, which all threads share.

No mode of torch's sees a call of `random.random()`. So while any trace runs, the functions of
`random` and `numpy.random` are replaced by stand-ins, which pass other threads' calls straight on.
"""

import contextlib
import numbers
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import numpy.random

from hwcfg._base import no_fork

Lean = Callable[[list[Any]], Any] | None
# A model may skip a layer or pick a size by a draw, so it is traced with each of these.
LEANS: tuple[Lean, ...] = (None, min, max)
_DRAWS_TO_PICK_FROM = 256
_MOST_LEANING_DRAWS = 1024  # after these, a loop that draws until two numbers differ can end
_LIBRARIES = sys.stdlib_module_names | {"hwcfg", "numpy", "scipy", "sympy", "torch"}
_NUMPY_SYNONYMS = {"ranf": "random_sample", "sample": "random_sample"}

_this_thread = threading.local()


class Generators:
    """They start alike in every rank. `lean` picks each single number from among many."""

    def __init__(self, lean: Lean = None) -> None:
        self._of = {random: random.Random(0), numpy.random: numpy.random.RandomState(0)}
        self._lean, self.draws = lean, 0

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        before, _this_thread.generators = getattr(_this_thread, "generators", None), self
        try:
            yield
        finally:
            _this_thread.generators = before

    def call(self, library: Any, name: str, args: Any, kwargs: Any) -> Any:
        function = getattr(self._of[library], _NUMPY_SYNONYMS.get(name, name))
        first = function(*args, **kwargs)
        if not self._lean or self.draws > _MOST_LEANING_DRAWS:
            return first
        if not isinstance(first, numbers.Real):
            return first
        others = [function(*args, **kwargs) for _ in range(_DRAWS_TO_PICK_FROM)]
        return self._lean([first, *(n for n in others if isinstance(n, numbers.Real))])


class _StandIn:
    def __init__(self, library: Any, name: str) -> None:
        self.original, self._library, self._name = getattr(library, name), library, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generators = getattr(_this_thread, "generators", None)
        if generators is None:
            return self.original(*args, **kwargs)
        generators.draws += not _is_library(sys._getframe(1).f_globals.get("__name__"))
        return generators.call(self._library, self._name, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce_ex__(self, _: Any) -> Any:
        """A module that is imported during a trace can keep a stand-in, and later pickle it."""
        return self.original.__reduce__()


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


# By the id of the function that each stands for.
STAND_INS = {
    id(getattr(library, name)): _StandIn(library, name)
    for library, kind in ((random, random.Random), (numpy.random, numpy.random.RandomState))
    for name in library.__all__
    if hasattr(kind, name) or name in _NUMPY_SYNONYMS
}


def reseeded(value: object) -> Any:
    """For a generator that a module holds, one that is alike in every rank. Otherwise None."""
    if type(value) in (random.Random, numpy.random.RandomState):
        return type(value)(0)  # type: ignore[call-arg]
    return numpy.random.default_rng(0) if type(value) is numpy.random.Generator else None


_lock = threading.Lock()
_traces = 0
_replaced: list[tuple[dict[str, Any], str, _StandIn]] = []


@contextlib.contextmanager
def diverted(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Also replaces what `from random import ...` left in `namespaces` and in users' modules."""
    global _traces
    modules = [random, numpy.random]
    modules += [module for name, module in sys.modules.copy().items() if not _is_library(name)]
    # A lazy module would load itself if it were asked for its names in the usual way.
    found = (object.__getattribute__(m, "__dict__") for m in modules if isinstance(m, type(sys)))
    with no_fork, _lock:
        _traces += 1
    try:
        with no_fork, _lock:
            for names in (*found, *namespaces):
                _replace_in(names)
        yield
    finally:
        with no_fork, _lock:
            _traces -= 1
            if not _traces:
                _restore()


def _replace_in(names: dict[str, Any]) -> None:
    if not STAND_INS.keys().isdisjoint(map(id, names.values())):
        for name, value in names.copy().items():
            if stand_in := STAND_INS.get(id(value)):
                _replaced.append((names, name, stand_in))
                names[name] = stand_in


def _restore() -> None:
    while _replaced:
        names, name, stand_in = _replaced.pop()
        if names.get(name) is stand_in:
            names[name] = stand_in.original


def _forget_other_threads() -> None:
    global _lock, _traces
    _lock, _traces = threading.Lock(), 0
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


@contextlib.contextmanager
def seeded_if_alone() -> Iterator[None]:
    """Covers a function that is held where no stand-in reaches, such as in a default argument.

    The shared generators themselves may be seeded only where no other thread could draw.
    """
    with contextlib.ExitStack() as stack:
        if threading.active_count() == 1:
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            random.seed(0)
            numpy.random.seed(0)
        yield
