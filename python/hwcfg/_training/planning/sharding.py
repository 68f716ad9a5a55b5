"""What FSDP2 gathers and reduces during the passes, with the units that accelerate makes.

Each layer is a unit. So is the input embedding, unless the head shares its weights. The tail is
the rest: the last norm, the head, and a shared embedding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwcfg._training.planning.model import Moment, Pass
from hwcfg._training.planning.states import Group


class ShardedMoment(NamedTuple):
    moment: Moment  # its gradients are those already reduced to shards
    whole: int  # bytes of whole weights and gradients, and of the collectives' buffers
    reducing: int = 0  # elements whose shard is on its way into .grad


class Units:
    """The units in forward order: the embedding at -1, the layers, and then the tail."""

    def __init__(self, runs: Sequence[tuple[int, Group]], run: Pass, *, tied: bool) -> None:
        self._tied, self._element = tied, run.trained
        self._runs = [
            (length, run.weight * g.frozen + run.trained * g.trained + g.packed // 2, g.trained)
            for length, g in runs
        ]
        self._tail = sum(length for length, _ in runs) - 2

    def _before(self, index: int) -> tuple[int, int]:
        """The gathered bytes and the trained elements of the units before this one."""
        gathered = trained = 0
        left = index + 1
        for length, unit_bytes, unit_trained in self._runs:
            taken = min(max(left, 0), length)
            gathered += taken * unit_bytes
            trained += taken * unit_trained
            left -= length
        return gathered, trained

    def _unit(self, index: int) -> tuple[int, int]:
        start, end = self._before(index), self._before(index + 1)
        return end[0] - start[0], end[1] - start[1]

    def place(self, moments: Sequence[Moment], *, reshard: bool) -> Iterator[ShardedMoment]:
        """`reshard` frees a unit's weights after its forward pass, as stage 3 does."""
        by_layer: dict[int, list[Moment]] = {}
        for moment in moments:
            by_layer.setdefault(moment.layer, []).append(moment)
        for layer, its_moments in by_layer.items():
            yield from self._place_in(layer, its_moments, reshard)

    def _place_in(
        self, index: int, moments: list[Moment], reshard: bool
    ) -> Iterator[ShardedMoment]:
        element, tail = self._element, self._tail
        own, trained = self._unit(index)
        tail_bytes, tail_trained = self._unit(tail)
        earlier, trained_earlier = self._before(index)
        # A tail that holds the embedding is gathered first and reduced last.
        open_tail = self._tied and index != tail
        held = tail_bytes * open_tail + (0 if reshard else earlier)
        reduced = self._before(tail + 1)[1] - trained_earlier - trained - tail_trained * open_tail
        prefetched = self._unit(index - 1)[0] if reshard else 0
        # The input of the last reduce-scatter lives until the next one starts.
        leaving = self._unit(index + 1)[1]
        if index == tail - 1:  # it stands for the layer below it too
            leaving = trained if self._tied else max(leaving, trained)

        backward = [moment for moment in moments if moment.name != "forward"]
        for moment in moments:
            if moment.name == "forward":  # the all-gather's buffer lives until the next one ends
                yield ShardedMoment(moment, held + 2 * own)
            else:
                waiting = max(moment.gradients - reduced, 0) + leaving
                whole = held + own + prefetched + element * waiting
                yield ShardedMoment(moment._replace(gradients=reduced), whole)
        if not backward or (self._tied and index == tail):
            return
        last = min(backward, key=lambda moment: (moment.logits, moment.activations))
        buffers = min(moment.buffers for moment in backward)
        if index < 0:  # its buffers are the gradients that are now being reduced
            trained, held, buffers = trained + tail_trained * open_tail, 0, 0
        last = last._replace(buffers=buffers, gradients=reduced, chunk=None)
        # The gradients are copied into one buffer and freed, and then their shard is made.
        yield ShardedMoment(last, held + prefetched + 2 * element * trained)
        yield ShardedMoment(last, held + prefetched + element * trained, trained)
