"""Runs the tracer in this process without disturbing the caller, and explains its failures."""

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from hwcfg._model.tracing import building, frames, parameters, randomness
from hwcfg._model.tracing.errors import (
    TRITON_ADVICE,
    SyntheticSampleFailed,
    UnsupportedSetting,
    Untraceable,
)
from hwcfg._model.tracing.example import read_example
from hwcfg._model.tracing.threads import run_in_fresh_thread
from hwcfg._model.tracing.tracer import Tracer

_Value = TypeVar("_Value")
_MAX_ERROR_LENGTH = 400


def copy_without_weights(model: Any, example: Any) -> tuple[Any, dict[str, Any] | None]:
    """Checks the user's config or module and example, and returns copies that are safe to trace."""
    sample = None if example is None else read_example(example)
    if isinstance(model, Mapping):
        return dict(model), sample
    if sample is None and parameters.hf_model_of(model) is None:
        raise TypeError("example is needed for a module: a dict of one sample's inputs")
    return _run_isolated(_model_name(model), lambda: building.copy_to_meta(model)), sample


class LocalTracer:
    """Calls a Tracer's methods, each on a fresh thread and with private random generators."""

    def __init__(self, source: Any, example: dict[str, Any] | None) -> None:
        self._model_name = _model_name(source)
        modules = () if isinstance(source, Mapping) else source.modules()
        forwards = {type(module).forward for module in modules}
        self._namespaces = [getattr(forward, "__globals__", {}) for forward in forwards]
        self._tracer = self._run(lambda: Tracer(source, example))

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(lambda: getattr(self._tracer, method)(*arguments))

    def _run(self, work: Callable[[], _Value]) -> _Value:
        def with_private_generators() -> _Value:
            with randomness.PrivateGenerators().used_by_this_thread():
                return work()

        with randomness.seeded_if_single_threaded(), randomness.proxies_installed(self._namespaces):
            return _run_isolated(self._model_name, with_private_generators)


def _model_name(source: Any) -> str:
    if isinstance(source, Mapping):
        return f"model_type {str(source.get('model_type'))[:60]!r}"
    return type(source).__name__


def _run_isolated(model_name: str, work: Callable[[], _Value]) -> _Value:
    """Runs `work` on a fresh thread, and turns any failure into a ValueError that explains it."""

    def explaining_errors() -> _Value:
        try:
            with _transformers_logs_muted():
                return work()
        except UnsupportedSetting as error:
            raise ValueError(str(error)) from None
        except Untraceable as error:
            raise ValueError(f"{model_name} cannot be traced: {error}") from None
        except SyntheticSampleFailed as error:
            cause: Any = error.__cause__
            is_explained = isinstance(cause, Untraceable | UnsupportedSetting)
            raise ValueError(
                f"{model_name} cannot be traced where {error}: "
                f"{cause if is_explained else _describe_error(cause)}. "
                "Give example, with one sample from its processor"
            ) from cause
        except Exception as error:
            raise ValueError(f"{model_name} cannot be traced: {_describe_error(error)}") from error

    return run_in_fresh_thread(explaining_errors)


def _describe_error(error: Exception) -> str:
    """Returns the error's text, with the operator that failed and the model's line that ran it."""
    message = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
    operator = location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if frames.package_of(frame) == "triton":
            return f"it runs a Triton kernel{location}, {TRITON_ADVICE}"
        if code.co_name == "__torch_dispatch__":
            operator = f" from {frame.f_locals.get('op')}"
        elif not frames.is_torch_or_hwcfg(frame):
            location = f" in {code.co_name}() at {code.co_filename}:{line}"
    return f"{type(error).__name__}{operator}{location}: {message}"


@contextlib.contextmanager
def _transformers_logs_muted() -> Iterator[None]:
    """Drops what transformers logs in this thread, which is advice for a run that is not real."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = list(logging.getLogger("transformers").handlers)
    for handler in handlers:
        handler.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_from_another_thread)
