"""The tracer's entry point, which chooses the process to trace in and describes the result.

Importing this module does not import torch.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hwcfg._base import child_process
from hwcfg._gpu.software import installed_torch
from hwcfg._model.description import TOKEN_BYTES, Model, Moment, PassProfile, PassSettings
from hwcfg._model.tracing import threads, worker


def available() -> bool:
    """Whether the packages that are needed to trace a config are installed."""
    return not _missing("torch", "transformers")


def _missing(*packages: str) -> list[str]:
    return [
        name for name in packages if not (sys.modules.get(name) or importlib.util.find_spec(name))
    ]


class TracedModel(Model):
    """A model whose profiles come from a LocalTracer, a ForkedTracer or a SpawnedTracer."""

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

    def is_profile_cheap(self, settings: PassSettings, micro_batch: int) -> bool:
        return (settings, micro_batch) in self._memo

    def profile(self, settings: PassSettings, micro_batch: int) -> PassProfile:
        def trace() -> PassProfile:
            moments = self.moments(settings, micro_batch)
            # The inputs, which may be images, and the modules' buffers are alive at every moment.
            inputs = min(moment.activations for moment in moments)
            return PassProfile(
                moments,
                input_bytes=max(inputs, TOKEN_BYTES * (settings.seq_len or 1)),
                buffer_bytes=min(moment.buffers for moment in moments),
            )

        return self.memoized((settings, micro_batch), trace)

    def moments(
        self, settings: PassSettings, micro_batch: int, *, every_layer: bool = False
    ) -> Sequence[Moment]:
        """Traces one step. `every_layer` turns off the skipping of layers, in order to test it."""
        moments: list[Moment] = self._tracer.call("moments", settings, micro_batch, every_layer)
        return moments

    def evaluation_bytes(
        self, settings: PassSettings, batch: int, *, every_layer: bool = False
    ) -> int:
        peak: int = self._tracer.call("evaluation_bytes", settings, batch, every_layer)
        return peak


def trace_model(model: object, example: Any = None) -> TracedModel:
    """Describes a config or a torch.nn.Module. The module is not changed."""
    if isinstance(model, Mapping) and (missing := _missing("torch", "transformers")):
        raise ImportError(
            f"model_type {model.get('model_type')!r} has to be traced, which needs "
            f"{' and '.join(missing)}: install hwcfg's 'trace' extra"
        )
    if not isinstance(model, Mapping) or example is not None:
        with threads.forks_wait_for_imports():
            from hwcfg._model.tracing.local_tracer import copy_without_weights

        model, example = copy_without_weights(model, example)
    if _would_start_cuda():
        has_imported_libraries = sys.modules.get("torch") or sys.modules.get("transformers")
        if not has_imported_libraries and child_process.can_spawn():
            return TracedModel(worker.SpawnedTracer(model))
        if hasattr(os, "fork"):
            with contextlib.suppress(worker.DriverStarted):
                return TracedModel(worker.ForkedTracer(model, example))
    with threads.forks_wait_for_imports():
        from hwcfg._model.tracing.local_tracer import LocalTracer

    return TracedModel(LocalTracer(model, example))


def _would_start_cuda() -> bool:
    """Whether a backward pass in this process might start a GPU driver that is not yet running."""
    build = installed_torch()
    if build and not (build.cuda or build.hip):
        return False
    # Another thread may be halfway through importing torch.
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return not (is_initialized and is_initialized())
