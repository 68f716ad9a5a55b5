"""What FSDP gathers and reduces during the passes, with the units that accelerate makes.

Each layer is a unit. So is the input embedding, unless the head shares its weights. The tail is
the rest: the last norm, the head, and a shared embedding.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hwcfg._training.planning.model import Moment, Pass
from hwcfg._training.planning.states import Group


class ShardedMoment(NamedTuple):
    moment: Moment
    whole: int  # bytes of whole weights and gradients, and of the collectives' buffers
    reduced: int  # elements whose gradient is in .grad, as this rank's share if it is sharded
    reducing: int = 0  # elements whose shard is on its way there


class ShardedPass:
    """A pass's moments by unit: the embedding at -1, the layers, and then the tail."""

    def __init__(
        self, moments: Sequence[Moment], runs: Sequence[tuple[int, Group]], run: Pass, *, tied: bool
    ) -> None:
        self._tied, self._element = tied, run.trained
        self._runs = [(length, group.whole_bytes(run), group.trained) for length, group in runs]
        self._tail = sum(length for length, _ in runs) - 2
        self._moments: dict[int, list[Moment]] = {}
        for moment in moments:
            self._moments.setdefault(moment.layer, []).append(moment)
        self._layer_keeps = self._kept_by_a_layer()

    def _backward(self, index: int) -> list[Moment]:
        return [moment for moment in self._moments.get(index, ()) if moment.name != "forward"]

    def _kept_by_a_layer(self) -> int:
        """For each sample, from the top layer's moments and the nearest ones below."""
        noted = sorted(i for i in self._moments if 0 <= i < self._tail and self._backward(i))[-2:]
        if len(noted) < 2:
            return 0
        lower, upper = (min(m.activations for m in self._backward(index)) for index in noted)
        return max(upper - lower, 0) // (noted[1] - noted[0])

    def _before(self, index: int) -> tuple[int, int]:
        """The gathered bytes and the trained elements of the units before this one."""
        gathered = trained = 0
        left = index + 1
        for length, unit_bytes, unit_trained in self._runs:
            if left <= 0:
                break
            gathered += min(left, length) * unit_bytes
            trained += min(left, length) * unit_trained
            left -= length
        return gathered, trained

    def _unit(self, index: int) -> tuple[int, int]:
        left = index + 1
        for length, unit_bytes, unit_trained in self._runs:
            if 0 <= left < length:
                return unit_bytes, unit_trained
            left -= length
        return 0, 0

    def under_fsdp2(self, *, reshard: bool) -> list[ShardedMoment]:
        """`reshard` frees a unit's weights after its forward pass, as stage 3 does."""
        placed = []
        for index, moments in self._moments.items():
            placed += self._in_unit(index, moments, reshard)
        top = self._tail - 1
        if top > 0 and top - 1 not in self._moments:
            # The layer below the top is the first to meet another layer's gradient on its way out.
            less, more = self._layer_keeps, self._unit(top)[1]
            below = [
                Moment(name, top - 1, kept - less, logits, buffers, gradients + more)
                for name, _, kept, logits, buffers, gradients, _ in self._backward(top)
            ]
            placed += self._in_unit(top - 1, below, reshard)
        return placed

    def _in_unit(self, index: int, moments: list[Moment], reshard: bool) -> list[ShardedMoment]:
        element, tail = self._element, self._tail
        own, trained = self._unit(index)
        tail_bytes, tail_trained = self._unit(tail)
        earlier, trained_earlier = self._before(index)
        previous = self._unit(index - 1)[0]
        # A tail that holds the embedding is gathered first and reduced last.
        in_open_tail, below_open_tail = self._tied and index == tail, self._tied and index != tail
        held = tail_bytes * below_open_tail + (0 if reshard else earlier)
        unreduced = trained_earlier + trained + tail_trained * below_open_tail
        reduced = self._before(tail + 1)[1] - unreduced
        # The input of the last reduce-scatter lives until the next one starts.
        leaving = 0 if self._tied and index == tail - 1 else self._unit(index + 1)[1]
        prefetched = previous if reshard else 0

        placed, backward = [], []
        for moment in moments:
            if moment.name == "forward":  # an all-gather's buffer lives until the next one ends
                placed.append(
                    ShardedMoment(moment, held + own + (previous if in_open_tail else own), 0)
                )
            else:
                waiting = max(moment.gradients - reduced, 0) + leaving
                # The next unit is fetched once backward has left the loss and entered the tail.
                whole = held + own + prefetched * (moment.name != "loss") + element * waiting
                placed.append(ShardedMoment(moment, whole, reduced))
                backward.append(moment)
        if not backward or in_open_tail:
            return placed

        # The unit's two ends, where it has no tensors of its own.
        kept = min(moment.activations for moment in backward)
        logits = min(moment.logits for moment in backward)
        gathering = Moment("forward", index, kept, 0, 0, 0)
        gathered = tail_bytes if self._tied and index < 0 else own
        placed.append(ShardedMoment(gathering, held + own + gathered + previous, 0))
        buffers = min(moment.buffers for moment in backward)
        if index < 0:  # its buffers are the gradients that are now being reduced
            trained, held, buffers = unreduced, 0, 0
        done = Moment(
            backward[-1].name if index < 0 else "backward", index, kept, logits, buffers, 0
        )
        # The gradients are copied into one buffer, and freed before its shard is made, all but
        # the last: a norm's in a layer, but the large one at either end of the model.
        whole, copy = held + prefetched + element * trained, element * trained
        if 0 <= index < tail:
            placed.append(ShardedMoment(done, whole + copy, reduced))
            copy = 0
        return [*placed, ShardedMoment(done, whole + copy, reduced, trained)]

    def left_by_fsdp1(self, *, reshard: bool) -> list[ShardedMoment]:
        """The bottom layer's moments, for frozen layers under FSDP1 and reentrant checkpoints.

        FSDP1 hooks a frozen unit's input in order to reshard it. Where the checkpoint is outside
        the unit, as in transformers 4.48, the hook keeps that input and its gradient to the end.
        """
        outer = self._unit(-1)[0] + self._unit(self._tail)[0]  # in the root, which stays gathered
        layers = self._unit(0)[0] if reshard else self._before(self._tail)[0] - self._unit(-1)[0]
        more = 2 * (self._tail - 1) * self._layer_keeps
        return [
            ShardedMoment(m._replace(activations=m.activations + more), outer + layers, m.gradients)
            for m in self._backward(0)
        ]
