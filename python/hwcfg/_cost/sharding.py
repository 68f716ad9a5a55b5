"""What FSDP gathers and reduces during the passes, with the units that accelerate makes.

Each layer is a unit. So is the input embedding, unless the head shares its weights. The tail is
the rest: the last norm, the head, and a shared embedding.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hwcfg._model.description import Moment, Pass


class Unit(NamedTuple):
    whole_bytes: int  # of its gathered weights, padding included
    trained: int  # elements
    padded: int  # the same with FSDP2's padding, as the shards and the reduce-scatter have them


_NO_UNIT = Unit(0, 0, 0)


class ShardedMoment(NamedTuple):
    moment: Moment
    whole: int  # bytes of whole weights and gradients, and of the collectives' buffers
    reduced: int  # elements whose gradient is in .grad, as this rank's share if it is sharded
    reducing: int = 0  # elements whose shard is on its way there


class ShardedPass:
    """A pass's moments by unit: the embedding at -1, the layers, and then the tail."""

    def __init__(
        self, moments: Sequence[Moment], runs: Sequence[tuple[int, Unit]], run: Pass, *, tied: bool
    ) -> None:
        self._tied, self._element = tied, run.trained
        self._runs = runs
        self._tail = sum(length for length, _ in runs) - 2
        self._moments: dict[int, list[Moment]] = {}
        for moment in moments:
            self._moments.setdefault(moment.layer, []).append(moment)
        self._all = self._before(self._tail + 1)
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

    def _before(self, index: int) -> Unit:
        """The sum of the units before this one."""
        whole_bytes = trained = padded = 0
        left = index + 1
        for length, unit in self._runs:
            if left <= 0:
                break
            units = left if left < length else length
            whole_bytes += units * unit.whole_bytes
            trained += units * unit.trained
            padded += units * unit.padded
            left -= length
        return Unit(whole_bytes, trained, padded)

    def _unit(self, index: int) -> Unit:
        left = index + 1
        for length, unit in self._runs:
            if 0 <= left < length:
                return unit
            left -= length
        return _NO_UNIT

    def under_fsdp2(self, *, reshard: bool) -> list[ShardedMoment]:
        """`reshard` frees a unit's weights after its forward pass, as stage 3 does."""
        placed = []
        for index, moments in self._moments.items():
            placed += self._in_unit(index, moments, reshard)
        top = self._tail - 1
        if top > 0 and top - 1 not in self._moments:
            # The layer below the top is the first to meet another layer's gradient on its way out.
            less, more = self._layer_keeps, self._unit(top).trained
            below = [
                Moment(name, top - 1, kept - less, logits, buffers, gradients + more)
                for name, _, kept, logits, buffers, gradients, _ in self._backward(top)
            ]
            placed += self._in_unit(top - 1, below, reshard)
        return placed

    def _in_unit(self, index: int, moments: list[Moment], reshard: bool) -> list[ShardedMoment]:
        element, tail = self._element, self._tail
        own, trained, padded = self._unit(index)
        last, earlier = self._unit(tail), self._before(index)
        previous = self._unit(index - 1).whole_bytes
        # A tail that holds the embedding is gathered first and reduced last.
        in_open_tail, below_open_tail = self._tied and index == tail, self._tied and index != tail
        held = last.whole_bytes * below_open_tail + (0 if reshard else earlier.whole_bytes)
        unreduced = earlier.trained + trained + last.trained * below_open_tail
        unreduced_padded = earlier.padded + padded + last.padded * below_open_tail
        reduced = self._all.padded - unreduced_padded
        # The input of the last reduce-scatter lives until the next one starts.
        leaving = 0 if self._tied and index == tail - 1 else self._unit(index + 1).padded
        prefetched = previous if reshard else 0

        placed, backward = [], []
        for moment in moments:
            if moment.name == "forward":  # an all-gather's buffer lives until the next one ends
                placed.append(
                    ShardedMoment(moment, held + own + (previous if in_open_tail else own), 0)
                )
            else:
                waiting = max(moment.gradients + unreduced - self._all.trained, 0) + leaving
                # The next unit is fetched once backward has left the loss and entered the tail.
                entered = moment.name != "loss"
                whole = held + own + prefetched * entered + element * waiting
                placed.append(ShardedMoment(moment, whole, reduced))
                backward.append(moment)
        if not backward or in_open_tail:
            return placed

        # The unit's two ends, where it has no tensors of its own.
        kept = min(moment.activations for moment in backward)
        logits = min(moment.logits for moment in backward)
        buffers = min(moment.buffers for moment in backward)
        # Forward has made its copies of weights by then, but none of the gradients.
        copies = buffers if index >= 0 and not self._tied else 0
        gathering = Moment("forward", index, kept, 0, copies, 0)
        gathered = last.whole_bytes if self._tied and index < 0 else own
        lingering = last.whole_bytes if self._tied and index == 0 else previous
        placed.append(ShardedMoment(gathering, held + own + gathered + lingering, 0))
        if index < 0:  # its buffers are the gradients that are now being reduced
            trained, padded, held, buffers = unreduced, unreduced_padded, 0, 0
        done = Moment(
            backward[-1].name if index < 0 else "backward", index, kept, logits, buffers, 0
        )
        # The gradients are copied into one buffer, and freed before its shard is made, all but
        # the last: a norm's in a layer, but the large one at either end of the model.
        whole, copy = held + prefetched + element * trained, element * padded
        if 0 <= index < tail:
            placed.append(ShardedMoment(done, whole + copy, reduced))
            copy = 0
        return [*placed, ShardedMoment(done, whole + copy, reduced, padded)]

    def left_by_fsdp1(self, *, reshard: bool) -> list[ShardedMoment]:
        """The bottom layer's moments, for frozen layers under FSDP1 and reentrant checkpoints.

        FSDP1 hooks a frozen unit's input in order to reshard it. Where the checkpoint is outside
        the unit, as in transformers 4.48, the hook keeps that input and its gradient to the end.
        """
        # The root, which stays gathered, has the embedding and the tail.
        outer = self._unit(-1).whole_bytes + self._unit(self._tail).whole_bytes
        layers = self._unit(0).whole_bytes if reshard else self._all.whole_bytes - outer
        more = 2 * (self._tail - 1) * self._layer_keeps
        return [
            ShardedMoment(m._replace(activations=m.activations + more), outer + layers, m.gradients)
            for m in self._backward(0)
        ]
