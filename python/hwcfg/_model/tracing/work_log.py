"""Adds up the work of a trace, with what its skipped layers would have done."""

import collections
import contextlib
import threading
from collections.abc import Iterator

import torch

from hwcfg._model.tracing import torch_private
from hwcfg._model.tracing.timeline import LayerCall, Timeline
from hwcfg._model.work import PassWork, Work

_active = threading.local()


class WorkLog:
    """The work of each traced layer in forward and in backward, and the work outside the layers."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._by_call: dict[LayerCall | None, PassWork] = collections.defaultdict(_no_work)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the log to which record() adds, in this thread."""
        _active.log = self
        try:
            yield
        finally:
            del _active.log

    def add(self, work: Work) -> None:
        timeline = self._timeline
        forward, backward = self._by_call[timeline.current_call]
        if not timeline.in_backward:
            forward.add(work)
            return
        # Backward runs without gradients, except where it recomputes a part of the forward pass.
        is_recomputed = torch.is_grad_enabled() or torch_private.in_custom_function_forward()
        backward.add(work, is_recomputed=is_recomputed)

    def total(self) -> PassWork:
        templates = [call.template for call in self._timeline.layer_calls if call.template]
        total = _no_work()
        for call in (*self._by_call, *templates):
            for summed, part in zip(total, self._by_call[call], strict=True):
                summed.add(part)
        return total


def record(work: Work) -> None:
    """Adds the work of an imitated kernel, which runs none of the operators that would count."""
    _active.log.add(work)


def _no_work() -> PassWork:
    return PassWork(Work(), Work())
