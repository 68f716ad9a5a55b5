"""Runs the tracer in this process, out of the way of the caller's state, and words its failures.

torch's modes, autocast and gradient switch belong to a thread, so a new thread starts without the
caller's and leaves none behind.
"""

import contextlib
import logging
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from hwcfg._training.planning.tracing import building, parameters
from hwcfg._training.planning.tracing.example import read_example
from hwcfg._training.planning.tracing.tracer import Tracer
from hwcfg._training.planning.tracing.weightless import (
    Refused,
    SampleFailed,
    Untraceable,
    is_plumbing,
)

_Value = TypeVar("_Value")
_LONGEST_CAUSE = 400


def prepared(model: Any, example: Any) -> tuple[Any, dict[str, Any] | None]:
    """Copies of what the user gave, without weights."""
    sample = None if example is None else read_example(example)
    if isinstance(model, Mapping):
        return dict(model), sample
    if sample is None and parameters.pretrained(model) is None:
        raise TypeError("example is needed for a module: a dict of one sample's inputs")
    return _apart(_name_of(model), lambda: building.copy_of(model)), sample


class LocalTracer:
    def __init__(self, source: Any, example: dict[str, Any] | None) -> None:
        self._name = _name_of(source)
        self._draws = not isinstance(source, Mapping) and _names_random(source)
        self._tracer = self._run(lambda: Tracer(source, example))

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(lambda: getattr(self._tracer, method)(*arguments))

    def _run(self, work: Callable[[], _Value]) -> _Value:
        # These generators are shared, so they are set only where that is needed or harms nobody.
        seeded = self._draws or threading.active_count() == 1
        with _seeded() if seeded else contextlib.nullcontext():
            return _apart(self._name, work)


def _name_of(source: Any) -> str:
    if isinstance(source, Mapping):
        return f"model_type {str(source.get('model_type'))[:60]!r}"
    return type(source).__name__


def _apart(name: str, work: Callable[[], _Value]) -> _Value:
    def worded() -> _Value:
        try:
            with _quiet():
                return work()
        except Refused as error:
            raise ValueError(str(error)) from None
        except Untraceable as error:
            raise ValueError(f"{name} cannot be traced: {error}") from None
        except SampleFailed as error:
            cause: Any = error.__cause__
            words = cause if isinstance(cause, Untraceable | Refused) else _described(cause)
            raise ValueError(
                f"{name} cannot be traced where {error}: {words}. "
                "Give example, with one sample from its processor"
            ) from cause
        except Exception as error:
            raise ValueError(f"{name} cannot be traced: {_described(error)}") from error

    with ThreadPoolExecutor(1, thread_name_prefix="hwcfg-trace") as thread:
        return thread.submit(worded).result()


def _described(error: Exception) -> str:
    """With the operation that failed, and the line of the model's code that ran it."""
    cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
    operation = place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_name == "__torch_dispatch__":
            operation = f" from {frame.f_locals.get('op')}"
        elif not is_plumbing(frame):
            place = f" in {code.co_name}() at {code.co_filename}:{line}"
    return f"{type(error).__name__}{operation}{place}: {cause}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drops what transformers logs in this thread: advice for a run that is not happening."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = list(logging.getLogger("transformers").handlers)
    for handler in handlers:
        handler.addFilter(from_another_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_another_thread)


def _names_random(module: Any) -> bool:
    """Whether its classes use Python's or NumPy's generator, which no mode of torch's sees."""
    classes = {base for part in module.modules() for base in type(part).__mro__}
    own = (cls for cls in classes if not cls.__module__.startswith(("torch.", "transformers.")))
    codes = (getattr(value, "__code__", None) for cls in own for value in vars(cls).values())
    return any(code and "random" in code.co_names for code in codes)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """So that every rank draws the same, and finds its own state again afterwards."""
    generators = [(random.getstate, random.seed, random.setstate)]
    if numpy := sys.modules.get("numpy"):
        generators.append((numpy.random.get_state, numpy.random.seed, numpy.random.set_state))
    with contextlib.ExitStack() as stack:
        for get_state, seed, set_state in generators:
            stack.callback(set_state, get_state())
            seed(0)
        yield
