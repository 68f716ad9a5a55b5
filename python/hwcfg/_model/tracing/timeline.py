"""Records when each storage of a step was allocated and freed, and finds the peaks from that.

Time is the number of allocations made so far.
"""

import bisect
import sys
from typing import Literal, NamedTuple, get_args

from hwcfg._model.description import Moment, MomentName
from hwcfg._model.tracing import torch_private
from hwcfg._model.tracing.tensor import TraceStorage, TraceTensor

NEVER = sys.maxsize
# The field of Moment that an allocation counts towards.
Kind = Literal["activations", "logits", "buffers"]
_KINDS: tuple[Kind, ...] = get_args(Kind)


class Allocation:
    __slots__ = ("allocated_at", "freed_at", "kind", "size", "sources")

    def __init__(self, size: int, allocated_at: int, kind: Kind) -> None:
        self.size, self.kind = size, kind
        self.allocated_at, self.freed_at = allocated_at, NEVER
        self.sources: list[Allocation] = []  # in backward, what it is a copy or the sum of


class LayerCall:
    """One call of a layer's forward.

    Attributes:
        layer: The layer's index.
        start, end: The times at which the call began and returned.
        template: If the layer was skipped, the call of an identical layer that was traced.
        backward_at: If the layer was skipped, the time at which backward reached it.
        gradient_elements: The elements that the layer's backward added to `.grad`.
    """

    def __init__(self, layer: int, start: int, template: "LayerCall | None") -> None:
        self.layer, self.start, self.end = layer, start, start
        self.template, self.backward_at = template, NEVER
        self.gradient_elements = 0


class _Span(NamedTuple):
    """A stretch of the forward pass: either one layer's call, or the code between two calls."""

    layer: int  # the layer that is running or that ran last, or -1 before the first
    call: LayerCall | None


class _GradientUpdate(NamedTuple):
    time: int
    elements: int


class _Usage(NamedTuple):
    """The bytes that are alive at one time. The total comes first, so that it decides the order."""

    total: int
    activations: int
    logits: int
    buffers: int


class Timeline:
    """The allocations of one forward pass and, in training, its backward pass.

    Each allocation belongs to a span. In backward, that is the span of the forward pass that
    created the autograd node which is running.
    """

    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        self.layer_calls: list[LayerCall] = []
        self.backward_start = NEVER
        self.vocabulary: int | None = None  # set when the forward pass reaches the head
        self._spans = [_Span(-1, None)]
        self._span_first_nodes = [0]  # autograd's sequence number at the start of each span
        self._current_span = 0  # an index of self._spans
        self._allocation_spans: list[int] = []  # that index, for each allocation
        self._gradient_updates: list[_GradientUpdate] = []

    @property
    def now(self) -> int:
        return len(self.allocations)

    @property
    def in_backward(self) -> bool:
        return self.backward_start != NEVER

    @property
    def current_call(self) -> LayerCall | None:
        """The layer that is running, or in backward, the one whose autograd node is."""
        if self.in_backward:
            self._find_span_of_backward_node()
        return self._spans[self._current_span].call

    def allocate(
        self,
        storage: TraceStorage,
        shape: tuple[int, ...],
        inputs: list[TraceTensor],
        *,
        is_copy_or_sum: bool = False,
    ) -> None:
        """Records a new storage, for a tensor of this shape that was computed from `inputs`."""
        if self.in_backward:
            self._find_span_of_backward_node()
        storage.is_weight = bool(inputs) and all(t.storage_.is_weight for t in inputs)
        kind: Kind = "buffers" if storage.is_weight else "activations"
        is_after_layers = self._current_span == len(self._spans) - 1
        if not storage.is_weight and self.vocabulary in shape and is_after_layers:
            kind = "logits"
        allocation = storage.allocation = Allocation(storage.size, self.now, kind)
        storage.on_free = self._free
        if is_copy_or_sum and self.in_backward:
            allocation.sources = [t.storage_.allocation for t in inputs if t.storage_.allocation]
        self.allocations.append(allocation)
        self._allocation_spans.append(self._current_span)

    def allocate_permanent(self, size: int) -> None:
        """Records bytes that belong to no tensor of the trace, and that are never freed."""
        self.allocations.append(Allocation(size, self.now, "buffers"))
        self._allocation_spans.append(self._current_span)

    def _free(self, allocation: Allocation) -> None:
        allocation.freed_at = len(self.allocations)

    def accumulate_gradient(self, storage: TraceStorage, elements: int) -> None:
        """Records that a parameter's new gradient, in `storage`, is being added to its .grad.

        That gradient and those it was summed from do not grow with the batch, so they are buffers.
        """
        pending = [storage.allocation] if storage.allocation else []
        while pending:
            allocation = pending.pop()
            allocation.kind = "buffers"
            pending += allocation.sources
            allocation.sources = []
        self._gradient_updates.append(_GradientUpdate(self.now, elements))
        if call := self._spans[self._current_span].call:
            call.gradient_elements += elements

    def enter_layer(self, layer: int, template: LayerCall | None = None) -> LayerCall:
        call = LayerCall(layer, self.now, template)
        self.layer_calls.append(call)
        self._begin_span(_Span(layer, call))
        return call

    def exit_layer(self, call: LayerCall) -> None:
        call.end = self.now
        self._begin_span(_Span(call.layer, None))

    def _begin_span(self, span: _Span) -> None:
        self._current_span = len(self._spans)
        self._spans.append(span)
        self._span_first_nodes.append(torch_private.next_sequence_number())

    def _find_span_of_backward_node(self) -> None:
        node = torch_private.current_autograd_node()
        if node is not None and (number := torch_private.sequence_number(node)) is not None:
            self._current_span = max(bisect.bisect_right(self._span_first_nodes, number) - 1, 0)

    def must_retrace_reused_layers(self) -> bool:
        """Whether some layers were skipped in a model that runs a layer more than once."""
        ran_twice = len({call.layer for call in self.layer_calls}) < len(self.layer_calls)
        return ran_twice and any(call.template for call in self.layer_calls)

    def template_kept_recomputed_tensor(self) -> bool:
        """Whether a template for skipped layers still has an activation that backward made."""
        templates = {call.template for call in self.layer_calls if call.template}
        return any(
            allocation.freed_at == NEVER
            and allocation.kind == "activations"
            and self._spans[self._allocation_spans[time]].call in templates
            for time, allocation in enumerate(self.allocations)
            if time >= self.backward_start
        )

    def _skipped_layer_allocations(self) -> list[Allocation]:
        """Returns what the skipped layers would have kept, which is copied from their templates."""
        copies = []
        next_traced_end = self.backward_start
        for call in reversed(self.layer_calls):
            if call.template is None:
                next_traced_end = call.end
                continue
            for original in self.allocations[call.template.start : call.template.end]:
                # What is freed sooner was a temporary, or only passed from one layer to the next.
                if original.freed_at > next_traced_end:
                    copy = Allocation(original.size, call.start, original.kind)
                    copy.freed_at = original.freed_at
                    if self.backward_start < original.freed_at < NEVER:
                        copy.freed_at = min(original.freed_at, call.backward_at)
                    copies.append(copy)
        return copies

    def _byte_changes(self) -> dict[Kind, list[int]]:
        """Returns how much the live bytes of each kind grow or shrink at each time."""
        changes = {kind: [0] * (self.now + 1) for kind in _KINDS}
        for allocation in (*self.allocations, *self._skipped_layer_allocations()):
            changes[allocation.kind][allocation.allocated_at] += allocation.size
            changes[allocation.kind][min(allocation.freed_at, self.now)] -= allocation.size
        return changes

    def _gradient_changes(self) -> list[int]:
        """Returns how many gradient elements reach `.grad` at each time."""
        changes = [0] * (self.now + 1)
        for update in self._gradient_updates:
            changes[update.time] += update.elements
        for call in self.layer_calls:
            if call.template and call.backward_at != NEVER:
                changes[call.backward_at] += call.template.gradient_elements
        return changes

    def kept_for_backward(self, layer_count: int, micro_batch: int) -> Moment:
        """Returns what was alive when the backward pass started."""
        start = self.backward_start
        live = {kind: sum(sizes[: start + 1]) for kind, sizes in self._byte_changes().items()}
        per_sample = -(-live["activations"] // micro_batch)
        return Moment("forward", layer_count, per_sample, 0, live["buffers"], 0)

    def moments(self, layer_count: int, micro_batch: int, *, since: int = 0) -> list[Moment]:
        """Returns the peak of each period during which the layer and the gradients are the same."""
        changes, gradient_changes = self._byte_changes(), self._gradient_changes()
        peaks: dict[tuple[MomentName, int, int], _Usage] = {}
        activations = logits = buffers = gradients = 0
        for time, span in enumerate(self._allocation_spans):
            activations += changes["activations"][time]
            logits += changes["logits"][time]
            buffers += changes["buffers"][time]
            gradients += gradient_changes[time]
            if time < since:
                continue
            layer = layer_count if span == len(self._spans) - 1 else self._spans[span].layer
            name: MomentName
            if time < self.backward_start:
                name = "forward"
            elif layer == layer_count and self.allocations[time].kind == "logits" and not gradients:
                name = "loss"
            else:
                name = "embedding" if layer < 0 else "backward"
            usage = _Usage(activations + logits + buffers, activations, logits, buffers)
            if usage >= peaks.setdefault((name, layer, gradients), usage):
                peaks[name, layer, gradients] = usage
        return [
            Moment(
                name,
                layer,
                activations=-(-usage.activations // micro_batch),
                logits=-(-usage.logits // micro_batch),
                buffers=usage.buffers,
                gradient_elements=gradients,
            )
            for (name, layer, gradients), usage in peaks.items()
        ]
