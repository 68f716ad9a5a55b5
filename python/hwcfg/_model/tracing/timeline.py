"""When each storage of a step lived, and the moments at which the most did."""

import bisect
import itertools
import sys
from typing import Any, Literal

import torch

from hwcfg._model.description import Moment

NEVER = sys.maxsize
Kind = Literal["activations", "logits", "buffers"]
_KINDS: tuple[Kind, ...] = ("activations", "logits", "buffers")


class Allocation:
    __slots__ = ("born", "died", "kind", "parents", "size")

    def __init__(self, size: int, born: int, kind: Kind) -> None:
        self.size, self.born, self.died, self.kind = size, born, NEVER, kind
        self.parents: list[Allocation] = []  # in backward, what it is a copy or the sum of


class Call:
    """One run of a layer's forward. Times are counts of the allocations made before."""

    def __init__(self, layer: int, start: int, like: "Call | None") -> None:
        self.layer, self.start, self.end = layer, start, start
        self.like = like  # for a layer that was passed over, the traced call that stands for it
        self.undone = NEVER  # when backward passed such a layer
        self.gradients = 0  # elements


class Timeline:
    """Time advances by one with each allocation."""

    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        self.calls: list[Call] = []
        self.backward_start = NEVER
        self.vocabulary: int | None = None  # set when the head is reached
        self._places: list[int] = []  # of each allocation: its index in self._spans
        self._spans: list[tuple[int, Call | None]] = [(-1, None)]  # a layer's number, and its call
        self._first_nodes = [0]  # autograd's number for the first node of each span
        self._place = 0
        self._deliveries: list[tuple[int, int]] = []  # time and elements

    @property
    def now(self) -> int:
        return len(self.allocations)

    @property
    def in_backward(self) -> bool:
        return self.backward_start != NEVER

    def allocate(
        self, storage: Any, shape: tuple[int, ...], inputs: list[Any], *, same: bool = False
    ) -> None:
        """`same` says that it is a copy of its input, or the sum of its inputs."""
        self._follow_backward()
        storage.is_weight = bool(inputs) and all(t.storage_.is_weight for t in inputs)
        kind: Kind = "buffers" if storage.is_weight else "activations"
        if not storage.is_weight and self.vocabulary in shape and self._after_layers():
            kind = "logits"
        allocation = storage.allocation = Allocation(storage.size, self.now, kind)
        storage.on_free = self._free
        if same and self.in_backward:
            allocation.parents = [t.storage_.allocation for t in inputs if t.storage_.allocation]
        self.allocations.append(allocation)
        self._places.append(self._place)

    def hold(self, size: int) -> None:
        """For bytes that no tensor of the trace stands for, and that stay to the end."""
        self.allocations.append(Allocation(size, self.now, "buffers"))
        self._places.append(self._place)

    def _free(self, allocation: Allocation) -> None:
        allocation.died = len(self.allocations)

    def deliver(self, storage: Any, elements: int) -> None:
        """A parameter's new gradient is being added to its .grad."""
        pending = [storage.allocation] if storage.allocation else []
        while pending:
            allocation = pending.pop()
            allocation.kind = "buffers"
            pending += allocation.parents
            allocation.parents = []
        self._deliveries.append((self.now, elements))
        if call := self._spans[self._place][1]:
            call.gradients += elements

    def enter(self, layer: int, like: Call | None = None) -> Call:
        call = Call(layer, self.now, like)
        self.calls.append(call)
        self._begin_span(layer, call)
        return call

    def leave(self, call: Call) -> None:
        call.end = self.now
        self._begin_span(call.layer, None)

    def repeats_a_shortened_stack(self) -> bool:
        repeats = len({call.layer for call in self.calls}) < len(self.calls)
        return repeats and any(call.like for call in self.calls)

    def outlives_backward(self) -> bool:
        """Whether a layer that stands for others still holds what it made when it was rerun."""
        likes = {call.like for call in self.calls if call.like}
        return any(
            allocation.died == NEVER
            and allocation.kind == "activations"
            and self._spans[self._places[time]][1] in likes
            for time, allocation in enumerate(self.allocations)
            if time >= self.backward_start
        )

    def _begin_span(self, layer: int, call: Call | None) -> None:
        self._place = len(self._spans)
        self._spans.append((layer, call))
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())

    def _after_layers(self) -> bool:
        return self._place == len(self._spans) - 1

    def _follow_backward(self) -> None:
        node = torch._C._current_autograd_node() if self.in_backward else None
        if node is not None and (number := node._sequence_nr()) < 1 << 62:  # not an accumulation
            self._place = max(bisect.bisect_right(self._first_nodes, number) - 1, 0)

    def _passed_over(self) -> tuple[list[Allocation], list[tuple[int, int]]]:
        """What the layers that were passed over would have kept, and their gradients."""
        kept, deliveries = [], []
        next_end = self.backward_start
        for call in reversed(self.calls):
            if call.like is None:
                next_end = call.end
                continue
            # What outlives the next traced layer is not just on its way from layer to layer.
            for source in self.allocations[call.like.start : call.like.end]:
                if source.died > next_end:
                    copy = Allocation(source.size, call.start, source.kind)
                    freed_by_backward = self.backward_start < source.died < NEVER
                    copy.died = min(source.died, call.undone) if freed_by_backward else source.died
                    kept.append(copy)
            if call.undone != NEVER:
                deliveries.append((call.undone, call.like.gradients))
        return kept, deliveries

    def peak(self) -> int:
        """The most bytes that were alive at once."""
        changes = self._changes(self._passed_over()[0]).values()
        return max(itertools.accumulate(map(sum, zip(*changes, strict=True))))

    def _changes(self, kept: list[Allocation]) -> dict[Kind, list[int]]:
        """By how much the bytes of each kind grow or shrink at each time."""
        changes = {kind: [0] * (self.now + 1) for kind in _KINDS}
        for allocation in (*self.allocations, *kept):
            changes[allocation.kind][allocation.born] += allocation.size
            changes[allocation.kind][min(allocation.died, self.now)] -= allocation.size
        return changes

    def moments(self, layers: int, micro_batch: int) -> list[Moment]:
        """The fullest moment of each stretch in which the layer and the gradients stay the same."""
        kept, deliveries = self._passed_over()
        changes = self._changes(kept)
        delivered = [0] * (self.now + 1)
        for time, elements in (*self._deliveries, *deliveries):
            delivered[time] += elements

        fullest: dict[tuple[Any, int, int], tuple[int, int, int, int]] = {}
        activations = logits = buffers = gradients = 0
        for time, place in enumerate(self._places):
            activations += changes["activations"][time]
            logits += changes["logits"][time]
            buffers += changes["buffers"][time]
            gradients += delivered[time]
            layer = layers if place == len(self._spans) - 1 else self._spans[place][0]
            if time < self.backward_start:
                name = "forward"
            elif layer == layers and self.allocations[time].kind == "logits" and not gradients:
                name = "loss"
            else:
                name = "embedding" if layer < 0 else "backward"
            sizes = (activations + logits + buffers, activations, logits, buffers)
            if sizes >= fullest.setdefault((name, layer, gradients), sizes):
                fullest[name, layer, gradients] = sizes
        return [
            Moment(
                name, layer, -(-kept // micro_batch), -(-logits // micro_batch), fixed, gradients
            )
            for (name, layer, gradients), (_, kept, logits, fixed) in fullest.items()
        ]
