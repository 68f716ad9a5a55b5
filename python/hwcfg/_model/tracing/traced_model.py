"""The tracer's entry point, which chooses the process to trace in and describes the result.

Importing this module does not import torch.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any, Literal

from hwcfg._base import child_process
from hwcfg._gpu.software import installed_torch
from hwcfg._model.decoder_stack import DecoderStack
from hwcfg._model.description import (
    TOKEN_BYTES,
    Generation,
    Model,
    PassProfile,
    PassSettings,
)
from hwcfg._model.tiled_loss import tile_rows
from hwcfg._model.tracing import threads, worker
from hwcfg._model.tracing.trace import Trace
from hwcfg._model.work import PassWork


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
        self._work: dict[PassProfile, PassWork] = {}  # from the same trace as each profile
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
        return self.memoized(
            (settings, micro_batch), lambda: self.traced("training", settings, micro_batch)
        )

    def work(self, settings: PassSettings, micro_batch: int) -> PassWork:
        work = self._work[self.profile(settings, micro_batch)]
        has_frozen = any(not p.is_trained_with(settings.lora) for p in self.distinct_parameters)
        if settings.checkpointing and has_frozen:
            # transformers then runs backward through frozen first layers too, which MFU leaves out.
            plain = self.work(settings._replace(checkpointing=False), micro_batch)
            work.backward.model_flops = plain.backward.model_flops
        return work

    def inference_profile(self, settings: PassSettings, batch: int) -> PassProfile:
        return self.memoized(
            ("inference", settings, batch), lambda: self.traced("inference", settings, batch)
        )

    def generation(self, settings: PassSettings, prompt_len: int, batch: int) -> Generation:
        def trace(prompt_len: int, new_tokens: int) -> PassProfile:
            start = settings._replace(seq_len=prompt_len)
            return self.memoized(
                ("generation", start, batch, new_tokens),
                lambda: _profile(self._tracer.call("generation", start, batch, new_tokens), start),
            )

        assert settings.seq_len
        # A sliding window's cache lets go of the prompt only with the first new token.
        return Generation(trace(prompt_len, 0), trace(max(settings.seq_len - 2, 1), 2))

    def decoder_stack(self, itemsize: int) -> DecoderStack:
        stack: DecoderStack = self.memoized(
            ("stack", itemsize), lambda: self._tracer.call("decoder_stack", itemsize)
        )
        return stack

    def traced(
        self,
        kind: Literal["training", "inference"],
        settings: PassSettings,
        batch: int,
        *,
        every_layer: bool = False,
    ) -> PassProfile:
        """Traces one pass. `every_layer` turns off the skipping of layers, in order to test it."""
        trace = self._tracer.call(kind, settings, batch, every_layer)
        profile = _profile(trace, settings)
        if trace.work:
            self._work[profile] = trace.work
        return profile


def _profile(trace: Trace, settings: PassSettings) -> PassProfile:
    # The inputs, which may be images, and the modules' buffers are alive at every moment.
    inputs = min(moment.activations for moment in trace.moments)
    return PassProfile(
        trace.moments,
        input_bytes=max(inputs, TOKEN_BYTES * (settings.seq_len or 1)),
        buffer_bytes=min(moment.buffers for moment in trace.moments),
        chunk_rows=tile_rows(settings) if settings.loss == "tiled" else None,
        kept=trace.kept,
    )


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
