"""Runs the tracer in this process, out of the way of the caller's state, and words its failures."""

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from hwcfg._model.tracing import building, chance, parameters
from hwcfg._model.tracing.example import read_example
from hwcfg._model.tracing.threads import run_in_fresh_thread
from hwcfg._model.tracing.tracer import Tracer
from hwcfg._model.tracing.weightless import (
    NO_TRITON,
    Refused,
    SampleFailed,
    Untraceable,
    is_plumbing,
    package_of,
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
        modules = () if isinstance(source, Mapping) else source.modules()
        forwards = {type(module).forward for module in modules}
        self._namespaces = [getattr(forward, "__globals__", {}) for forward in forwards]
        self._tracer = self._run(lambda: Tracer(source, example))

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(lambda: getattr(self._tracer, method)(*arguments))

    def _run(self, work: Callable[[], _Value]) -> _Value:
        def with_own_generators() -> _Value:
            with chance.Generators().in_this_thread():
                return work()

        with chance.seeded_if_alone(), chance.diverted(self._namespaces):
            return _apart(self._name, with_own_generators)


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

    return run_in_fresh_thread(worded)


def _described(error: Exception) -> str:
    """With the operation that failed, and the line of the model's code that ran it."""
    cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
    operation = place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if package_of(frame) == "triton":
            return f"it runs a Triton kernel{place}, {NO_TRITON}"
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
