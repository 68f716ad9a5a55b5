"""Gives a trace private generators in place of Python's and NumPy's, which all threads share.

That way every rank gets the same estimate, and the caller's random state is left alone. No mode of
torch's sees a call of `random.random()`, so while any trace runs, the functions of `random` and
`numpy.random` are replaced by proxies. A proxy passes other threads' calls to the real function.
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

# A bias picks one of many random numbers, to make each draw very low or very high.
Bias = Callable[[list[Any]], Any] | None
# A model may skip a layer or pick a size at random, so such a model is traced with each of these.
BIASES: tuple[Bias, ...] = (None, min, max)
_CANDIDATES_PER_DRAW = 256
# Later draws are unbiased, so that a loop which draws until two numbers differ can end.
_MAX_BIASED_DRAWS = 1024
_LIBRARIES = sys.stdlib_module_names | {"hwcfg", "numpy", "scipy", "sympy", "torch"}
_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}

_this_thread = threading.local()


class PrivateGenerators:
    """A Python and a NumPy generator with fixed seeds.

    `draws` counts the calls that came from the model's code rather than from a library.
    """

    def __init__(self, bias: Bias = None) -> None:
        self._by_library = {random: random.Random(0), numpy.random: numpy.random.RandomState(0)}
        self._bias, self.draws = bias, 0

    @contextlib.contextmanager
    def used_by_this_thread(self) -> Iterator[None]:
        previous, _this_thread.generators = getattr(_this_thread, "generators", None), self
        try:
            yield
        finally:
            _this_thread.generators = previous

    def call(self, library: Any, name: str, args: Any, kwargs: Any) -> Any:
        function = getattr(self._by_library[library], _NUMPY_ALIASES.get(name, name))
        first = function(*args, **kwargs)
        if not self._bias or self.draws > _MAX_BIASED_DRAWS or not isinstance(first, numbers.Real):
            return first
        others = [function(*args, **kwargs) for _ in range(_CANDIDATES_PER_DRAW)]
        return self._bias([first, *(n for n in others if isinstance(n, numbers.Real))])


class _Proxy:
    """Replaces one function of `random` or `numpy.random`."""

    def __init__(self, library: Any, name: str) -> None:
        self.original, self._library, self._name = getattr(library, name), library, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generators = getattr(_this_thread, "generators", None)
        if generators is None:
            return self.original(*args, **kwargs)
        if not _is_library(sys._getframe(1).f_globals.get("__name__")):
            generators.draws += 1
        return generators.call(self._library, self._name, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce_ex__(self, _: Any) -> Any:
        """A module that is imported during a trace can keep a proxy, and later pickle it."""
        return self.original.__reduce__()


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


# Each proxy, keyed by the id of the function that it replaces.
PROXIES = {
    id(getattr(library, name)): _Proxy(library, name)
    for library, generator in ((random, random.Random), (numpy.random, numpy.random.RandomState))
    for name in library.__all__
    if hasattr(generator, name) or name in _NUMPY_ALIASES
}


def reseeded_generator(value: object) -> Any:
    """If `value` is a generator, returns one of its type with a fixed seed. Otherwise None."""
    if type(value) in (random.Random, numpy.random.RandomState):
        return type(value)(0)  # type: ignore[call-arg]
    return numpy.random.default_rng(0) if type(value) is numpy.random.Generator else None


_lock = threading.Lock()
_running_traces = 0
_installed: list[tuple[dict[str, Any], str, _Proxy]] = []  # each with its namespace and its name


@contextlib.contextmanager
def proxies_installed(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Installs the proxies until the last trace that is running ends.

    They also replace what `from random import ...` has put in users' modules and in `namespaces`.
    """
    global _running_traces
    modules = [random, numpy.random]
    modules += [module for name, module in sys.modules.copy().items() if not _is_library(name)]
    # vars() would make a lazy module load itself.
    module_namespaces = (
        object.__getattribute__(module, "__dict__")
        for module in modules
        if isinstance(module, type(sys))
    )
    with no_fork, _lock:
        _running_traces += 1
    try:
        with no_fork, _lock:
            for namespace in (*module_namespaces, *namespaces):
                _install_proxies(namespace)
        yield
    finally:
        with no_fork, _lock:
            _running_traces -= 1
            if not _running_traces:
                _remove_proxies()


def _install_proxies(namespace: dict[str, Any]) -> None:
    if not PROXIES.keys().isdisjoint(map(id, namespace.values())):
        for name, value in namespace.copy().items():
            if proxy := PROXIES.get(id(value)):
                _installed.append((namespace, name, proxy))
                namespace[name] = proxy


def _remove_proxies() -> None:
    while _installed:
        namespace, name, proxy = _installed.pop()
        if namespace.get(name) is proxy:
            namespace[name] = proxy.original


def _reset_after_fork() -> None:
    """The threads that were tracing do not exist in a fork."""
    global _lock, _running_traces
    _lock, _running_traces = threading.Lock(), 0
    _remove_proxies()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


@contextlib.contextmanager
def seeded_if_single_threaded() -> Iterator[None]:
    """Seeds the shared generators and restores them afterwards, if no other thread could notice.

    This covers a function that no proxy replaces, such as one saved in a default argument.
    """
    with contextlib.ExitStack() as stack:
        if threading.active_count() == 1:
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            random.seed(0)
            numpy.random.seed(0)
        yield
