"""Describes any model by running its training step on tensors that have no memory.

Importing this module imports no torch.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hwcfg._gpu.software import installed_torch
from hwcfg._model.description import TOKEN_BYTES, Model, Moment, PassProfile, PassSettings
from hwcfg._model.tracing import threads, worker


def available() -> bool:
    """Whether a config can be traced."""
    return not _missing("torch", "transformers")


def _missing(*packages: str) -> list[str]:
    return [
        name for name in packages if not (sys.modules.get(name) or importlib.util.find_spec(name))
    ]


class TracedModel(Model):
    method = "trace"

    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        vars(self).update(tracer.call("describe"))

    @property
    def headline(self) -> str:
        return f"{super().headline}, traced"

    def describable_length(self, seq_len: int) -> int:
        """A trace would fail past the end of the position table, just as training would."""
        return min(seq_len, self.max_positions or seq_len)

    def is_profile_cheap(self, run: PassSettings, micro_batch: int) -> bool:
        return (run, micro_batch) in self._memo

    def profile(self, run: PassSettings, micro_batch: int) -> PassProfile:
        def trace() -> PassProfile:
            moments = self.moments(run, micro_batch)
            # The inputs, which may be images, and the modules' buffers are alive at every moment.
            inputs = min(moment.activations for moment in moments)
            return PassProfile(
                moments,
                input_bytes=max(inputs, TOKEN_BYTES * (run.seq_len or 1)),
                buffer_bytes=min(moment.buffers for moment in moments),
            )

        return self.memoized((run, micro_batch), trace)

    def moments(
        self, run: PassSettings, micro_batch: int, *, whole: bool = False
    ) -> Sequence[Moment]:
        """They are exact at this micro batch. `whole` traces every layer, to check the shortcut."""
        moments: list[Moment] = self._tracer.call("moments", run, micro_batch, whole)
        return moments

    def evaluation_bytes(self, run: PassSettings, batch: int, *, whole: bool = False) -> int:
        """The most that one of Trainer.evaluate()'s forward passes holds beyond the parameters."""
        peak: int = self._tracer.call("evaluation_bytes", run, batch, whole)
        return peak


def trace_model(model: object, example: Any = None) -> TracedModel:
    """`model` is a config or a torch.nn.Module, which is left as it is."""
    if isinstance(model, Mapping) and (missing := _missing("torch", "transformers")):
        raise ImportError(
            f"model_type {model.get('model_type')!r} has to be traced, which needs "
            f"{' and '.join(missing)}: install hwcfg's 'trace' extra"
        )
    if not isinstance(model, Mapping) or example is not None:
        with threads.importing():
            from hwcfg._model.tracing.isolation import prepared

        model, example = prepared(model, example)
    if _would_start_cuda():
        has_code = sys.modules.get("torch") or sys.modules.get("transformers")
        if not has_code and sys.executable and not getattr(sys, "frozen", False):
            return TracedModel(worker.SpawnedTracer(model))
        if hasattr(os, "fork"):
            with contextlib.suppress(worker.DriverStarted):
                return TracedModel(worker.ForkedTracer(model, example))
    with threads.importing():
        from hwcfg._model.tracing.isolation import LocalTracer

    return TracedModel(LocalTracer(model, example))


def _would_start_cuda() -> bool:
    build = installed_torch()
    if build and not (build.cuda or build.hip):
        return False
    # Another thread may be halfway through importing torch.
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return not (is_initialized and is_initialized())
