"""What FSDP2 has gathered, and what it is reducing, at each moment of the passes.

FSDP gathers and reduces one unit at a time, and these are the units that accelerate makes. Each
layer is one. The input embedding is one too, at index -1. The last unit is the tail: the final norm
and the head. An embedding that is tied to the head belongs to the tail.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hwcfg._model.description import Moment, MomentName


class Unit(NamedTuple):
    gathered_bytes: int  # of its weights, including FSDP2's padding
    trained: int  # elements
    padded_trained: int  # elements, including the padding that shards and reduce-scatters have


_NO_UNIT = Unit(0, 0, 0)


class ShardedMoment(NamedTuple):
    """One of the model's moments, with what FSDP holds then. Counts are for all ranks together.

    Attributes:
        moment: The model's own moment.
        gathered_bytes: The weights that are gathered on this rank.
        collective_bytes: The buffers of all-gathers and reduce-scatters, and the full gradients
            that are waiting to be reduced.
        reduced_elements: The gradient elements whose shards have reached `.grad`.
        reducing_elements: The gradient elements whose shards are on their way there.
    """

    moment: Moment
    gathered_bytes: int
    collective_bytes: int
    reduced_elements: int
    reducing_elements: int = 0


class Schedule:
    """Places a model's moments among FSDP2's all-gathers and reduce-scatters.

    Args:
        moments: The model's moments.
        units: The units in forward order, each paired with the number of times that it occurs.
        gradient_itemsize: Bytes per element of a gradient before it is reduced.
        tied_head: Whether the tail holds the embedding. It is then gathered first and reduced last.
        reshard: Whether a unit's weights are freed after its forward pass, as at stage 3.
        loss_in_head: Whether the head computes the loss, as TRL's does. Otherwise the loss's
            backward pass runs before FSDP's hooks, and so before anything is prefetched.

    Attributes:
        tail: The index of the tail, which is also the number of layers.
        all_units: The sum of all the units.
        kept_per_layer: The bytes that one layer keeps for backward, for each sample.
    """

    def __init__(
        self,
        moments: Sequence[Moment],
        units: Sequence[tuple[int, Unit]],
        *,
        gradient_itemsize: int,
        tied_head: bool,
        reshard: bool,
        loss_in_head: bool,
    ) -> None:
        self._units, self._itemsize = units, gradient_itemsize
        self._tied_head, self.reshard = tied_head, reshard
        self._loss_in_head = loss_in_head
        self._moments_by_unit: dict[int, list[Moment]] = {}
        for moment in moments:
            self._moments_by_unit.setdefault(moment.layer, []).append(moment)
        self.tail = sum(repeats for repeats, _ in units) - 2
        self.all_units = self._sum_before(self.tail + 1)
        self.kept_per_layer = self._kept_per_layer()

    def backward_moments(self, index: int) -> list[Moment]:
        return [m for m in self._moments_by_unit.get(index, ()) if m.name != "forward"]

    def unit(self, index: int) -> Unit:
        position = index + 1
        for repeats, unit in self._units:
            if 0 <= position < repeats:
                return unit
            position -= repeats
        return _NO_UNIT

    def _sum_before(self, index: int) -> Unit:
        gathered_bytes = trained = padded_trained = 0
        remaining = index + 1
        for repeats, unit in self._units:
            if remaining <= 0:
                break
            taken = min(remaining, repeats)
            gathered_bytes += taken * unit.gathered_bytes
            trained += taken * unit.trained
            padded_trained += taken * unit.padded_trained
            remaining -= repeats
        return Unit(gathered_bytes, trained, padded_trained)

    def _kept_per_layer(self) -> int:
        """Compares the top layer with the nearest layer below it that has moments."""
        layers = [i for i in self._moments_by_unit if 0 <= i < self.tail]
        layers = sorted(filter(self.backward_moments, layers))[-2:]
        if len(layers) < 2:
            return 0
        lower, upper = (min(m.activations for m in self.backward_moments(i)) for i in layers)
        return max(upper - lower, 0) // (layers[1] - layers[0])

    def sharded_moments(self) -> list[ShardedMoment]:
        placed = []
        for index, moments in self._moments_by_unit.items():
            placed += self._place(index, moments)
        # The layer below the top one is the first to run while another layer's gradient is being
        # reduced. A profile may have no moments for it, so they are derived from the top layer's.
        top = self.tail - 1
        if top > 0 and top - 1 not in self._moments_by_unit:
            kept, trained = self.kept_per_layer, self.unit(top).trained
            at_top = self.backward_moments(top)
            below_top = [
                Moment(name, top - 1, activations - kept, logits, buffers, gradients + trained)
                for name, _, activations, logits, buffers, gradients, _ in at_top
            ]
            placed += self._place(top - 1, below_top)
        return placed

    def _place(self, index: int, moments: list[Moment]) -> list[ShardedMoment]:
        """Places the moments of one unit, and adds those at which it is gathered and reduced."""
        itemsize, tied = self._itemsize, self._tied_head
        unit_bytes, trained, padded = self.unit(index)
        units_before = self._sum_before(index)
        previous_unit_bytes = self.unit(index - 1).gathered_bytes
        in_tied_tail = tied and index == self.tail
        # A tied tail stays gathered, and its gradient stays unreduced, while the other units run.
        tied_tail = self.unit(self.tail) if tied and not in_tied_tail else _NO_UNIT
        other_unit_bytes = tied_tail.gathered_bytes + (
            0 if self.reshard else units_before.gathered_bytes
        )
        prefetched_bytes = previous_unit_bytes if self.reshard else 0
        unreduced = units_before.trained + trained + tied_tail.trained
        padded_unreduced = units_before.padded_trained + padded + tied_tail.padded_trained
        reduced = self.all_units.padded_trained - padded_unreduced
        # The input of the last reduce-scatter stays alive until the next one starts.
        last_input_elements = (
            0 if tied and index == self.tail - 1 else self.unit(index + 1).padded_trained
        )

        placed, backward = [], []
        for moment in moments:
            if moment.name == "forward":  # An all-gather's buffer lives until the next one ends.
                buffer = previous_unit_bytes if in_tied_tail else unit_bytes
                placed.append(ShardedMoment(moment, other_unit_bytes + unit_bytes, buffer, 0))
            else:
                waiting_elements = max(
                    moment.gradient_elements + unreduced - self.all_units.trained, 0
                )
                is_before_hooks = moment.name == "loss" and not self._loss_in_head
                gathered = (
                    other_unit_bytes + unit_bytes + (0 if is_before_hooks else prefetched_bytes)
                )
                gradient_bytes = itemsize * (waiting_elements + last_input_elements)
                placed.append(ShardedMoment(moment, gathered, gradient_bytes, reduced))
                backward.append(moment)
        if not backward or in_tied_tail:
            return placed

        # While a unit is gathered or reduced, it has no temporaries of its own.
        activations = min(moment.activations for moment in backward)
        logits = min(moment.logits for moment in backward)
        buffers = min(moment.buffers for moment in backward)

        # At the all-gather, forward has made its copies of the weights, but no gradients exist.
        gathering = Moment(
            "forward", index, activations, 0, buffers if index >= 0 and not tied else 0, 0
        )
        this_buffer = tied_tail.gathered_bytes if tied and index < 0 else unit_bytes
        last_buffer = tied_tail.gathered_bytes if tied and index == 0 else previous_unit_bytes
        placed.append(
            ShardedMoment(gathering, other_unit_bytes + unit_bytes, this_buffer + last_buffer, 0)
        )

        name: MomentName = "backward"
        if index < 0:  # At the embedding, `buffers` is this gradient, so it must not count twice.
            trained, padded, other_unit_bytes, buffers = unreduced, padded_unreduced, 0, 0
            name = backward[-1].name
        reducing = Moment(name, index, activations, logits, buffers, 0)
        # FSDP2 copies the gradients into the reduce-scatter's input. Before it allocates the output
        # shard, it frees all of them but the last. That is a small norm's gradient in a layer, but
        # it is the large one in the embedding and in the tail.
        gathered, both_copies = other_unit_bytes + prefetched_bytes, itemsize * (trained + padded)
        if 0 <= index < self.tail:
            placed.append(ShardedMoment(reducing, gathered, both_copies, reduced))
            both_copies = itemsize * trained
        return [*placed, ShardedMoment(reducing, gathered, both_copies, reduced, padded)]
