"""The model states on one rank under FSDP2, which runs ZeRO stages 2 and 3.

The breakdown follows the ZeRO paper, in which mixed precision has 16-bit weights and gradients, and
the float32 master weights count as optimizer memory. FSDP2 stores its shards of both in float32, so
two bytes of each element count as weights or gradients, and the extra two as optimizer memory.
"""

from collections.abc import Iterator, Sequence

from hwcfg._cost.fsdp_schedule import Schedule, ShardedMoment, Unit
from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.terms import Size, Term
from hwcfg._cost.workload import Workload
from hwcfg._model.description import Model, Moment, Parameter, PassProfile


class Fsdp2:
    """A ShardingStrategy in which each rank has a shard of every tensor."""

    def __init__(self, model: Model, states: ModelStates, workload: Workload) -> None:
        self._model, self._states, self._workload = model, states, workload
        self._ranks = workload.world_size
        settings, trained = states.settings, states.counts.trained

        units, frozen_padding, trained_padding = [], 0, 0
        for repeats, group in states.counts.groups:
            frozen_extra, trained_extra = group.padding(self._ranks) if self._pads() else (0, 0)
            gathered_bytes = states.weight_bytes_of(group)
            gathered_bytes += settings.weight_itemsize * frozen_extra
            gathered_bytes += settings.trainable_itemsize * trained_extra
            unit = Unit(gathered_bytes, group.trained, group.trained + trained_extra)
            units.append((repeats, unit))
            frozen_padding += repeats * frozen_extra
            trained_padding += repeats * trained_extra
        if head := _saved_head_that_trl_gathers(model, workload):
            units[-1] = 1, unit._replace(gathered_bytes=states.stored_itemsize * head.elements)
        self._units = tuple(units)
        self._padded_trained = trained + trained_padding

        # The stored shard has three parts: the weights in the type that the passes use, the extra
        # precision of the trained weights, and what is only overhead.
        self._weight_shard, master_bytes, stored_extra_bytes = self._split_shard(
            states.weight_bytes,
            (states.updated_itemsize - settings.trainable_itemsize) * trained,
            (states.stored_itemsize - settings.weight_itemsize) * states.counts.frozen
            + states.stored_itemsize * frozen_padding
            + states.updated_itemsize * trained_padding,
        )
        self._stored_shard = self._weight_shard + master_bytes + stored_extra_bytes
        state_bytes, state_padding_bytes = self._split_shard(
            states.optimizer.state, states.optimizer.state * trained_padding // (trained or 1)
        )
        self.persistent_terms = [
            Term("weights", "the shard of the weights", self._weight_shard),
            Term("weights", "NF4's scales", states.nf4_scale_bytes),
            Term("optimizer", "the trained weights' extra float32 bytes", master_bytes),
            Term("optimizer", "the optimizer's state", state_bytes),
            Term("buffers", "padding, and frozen weights' extra float32 bytes", stored_extra_bytes),
            Term("buffers", "the padding of the optimizer's state", state_padding_bytes),
        ]

    def _pads(self) -> bool:
        """Whether each tensor is padded to a multiple of the ranks."""
        return True

    def _split_shard(self, *sizes: int) -> list[int]:
        """Returns this rank's share of each size. The shares add up to the total's, rounded up."""
        shares, total, shared = [], 0, 0
        for size in sizes:
            total += size
            shares.append(-(-total // self._ranks) - shared)
            shared += shares[-1]
        return shares

    def _gathered_terms(self, gathered_bytes: Sequence[int]) -> list[Term]:
        """Splits the gathered weights at each moment between "weights" and "buffers".

        At stage 3 only the shard counts as weights. At stage 2, one copy of each weight does.
        """
        as_weights = (
            self._states.weight_bytes - self._weight_shard if self._workload.zero == 2 else 0
        )
        return [
            Term("weights", "gathered weights", [min(size, as_weights) for size in gathered_bytes]),
            Term(
                "buffers",
                "further gathered weights",
                [max(size - as_weights, 0) for size in gathered_bytes],
            ),
        ]

    def _gradient_shares(self, elements: int, padded: int, reducing: int) -> list[int]:
        """Returns the bytes that count as gradients, toward the optimizer, and as buffers.

        `elements` have their gradients in `.grad`, and `padded` is that number with the padding.
        `reducing` more elements are in a reduce-scatter that is still running.
        """
        pass_itemsize = self._states.settings.trainable_itemsize
        stored_itemsize = self._states.updated_itemsize
        # A shard is reduced in the passes' type, and then converted to the stored one.
        converted_itemsize = stored_itemsize if stored_itemsize != pass_itemsize else 0
        return self._split_shard(
            pass_itemsize * elements,
            (stored_itemsize - pass_itemsize) * elements,
            stored_itemsize * (padded - elements) + (pass_itemsize + converted_itemsize) * reducing,
        )

    def _schedule(self, schedule: Schedule) -> list[ShardedMoment]:
        return schedule.sharded_moments()

    def _sharded_moments(self, profile: PassProfile) -> list[ShardedMoment]:
        reshard = self._workload.zero == 3

        def place() -> list[ShardedMoment]:
            schedule = Schedule(
                profile.moments,
                self._units,
                gradient_itemsize=self._states.settings.trainable_itemsize,
                tied_head=self._states.counts.has_tied_head,
                reshard=reshard,
                loss_in_head=self._states.settings.loss == "tiled",
            )
            return self._schedule(schedule)

        return self._model.memoized((type(self), profile, self._units, reshard), place)

    def during_passes(self, profile: PassProfile) -> tuple[Sequence[Moment], list[Term]]:
        moments, gathered, collectives, reduced, reducing = zip(
            *self._sharded_moments(profile), strict=True
        )
        if self._workload.accumulates:
            trained = self._states.counts.trained
            counts = [(trained, self._padded_trained, elements) for elements in reducing]
        else:
            counts = [*zip(reduced, reduced, reducing, strict=True)]
        # Most moments have the same counts, so each distinct set is split only once.
        shares = {count: self._gradient_shares(*count) for count in set(counts)}
        return moments, [
            *self._gathered_terms(gathered),
            *_gradient_terms(*zip(*map(shares.get, counts), strict=True)),
            Term("buffers", "the collectives' buffers and unreduced gradients", collectives),
        ]

    def gradient_terms(self) -> list[Term]:
        shares = self._gradient_shares(self._states.counts.trained, self._padded_trained, 0)
        return _gradient_terms(*shares)

    def during_optimizer_step(self) -> list[Term]:
        states, temporaries = self._states, self._states.optimizer.temporaries
        if self._workload.recipe.optimizer == "adamw-foreach":  # Its temporaries are padded too.
            temporaries = states.updated_itemsize * self._padded_trained
        return [
            *self.gradient_terms(),
            Term("buffers", "the optimizer's temporaries", -(-temporaries // self._ranks)),
        ]

    def _left_gathered_bytes(self) -> int:
        """accelerate never reshards the tail after its forward pass, and at stage 2 no unit."""
        units = self._units if self._workload.zero == 2 else self._units[-1:]
        return sum(repeats * unit.gathered_bytes for repeats, unit in units)

    def left_gathered(self) -> list[Term]:
        return [Term("buffers", "weights that stay gathered", self._left_gathered_bytes())]

    def during_inference(self, moments: Sequence[Moment]) -> tuple[Sequence[Moment], list[Term]]:
        """A running unit is gathered, and its all-gather's buffer lives until the next one ends."""
        embedding, *layers, tail = (unit.gathered_bytes for _, unit in self._units)
        layer, copies = max(layers, default=0), 2 if self._workload.zero == 3 else 1
        is_tied = self._states.counts.has_tied_head
        # If the tail was gathered earlier, the last layer's buffer is still alive at the head.
        at_head, head = layer if is_tied else max(tail, layer), self._model.layer_count
        sizes = [at_head if moment.layer == head else copies * layer for moment in moments]
        # While a unit is gathered, two buffers are alive, but no temporaries of the model's own.
        largest = max(copies * embedding, max(embedding, layer) + copies * layer)
        if is_tied:  # The tail comes first, before any other unit that would stay gathered.
            largest = max(largest, 2 * (tail + layer) - self._left_gathered_bytes())
        else:
            largest = max(largest, tail + layer)
        gathering = min(moments, key=lambda moment: moment.activations)._replace(
            logits=0, chunk_row_bytes=0
        )
        running = Term("buffers", "the running unit and its all-gather's buffer", [*sizes, largest])
        return [*moments, gathering], [*self.left_gathered(), running]

    def second_model_terms(self) -> list[Term]:
        """TRL shards it like the trained model, but it has no backward pass to free any unit."""
        states = self._states
        gathered = sum(repeats * unit.gathered_bytes for repeats, unit in self._units)
        stored = gathered * states.second_model_itemsize // states.settings.weight_itemsize
        return [
            Term("weights", "the shard of the reference model", -(-stored // self._ranks)),
            Term("buffers", "its weights that stay gathered", self._left_gathered_bytes()),
        ]

    def _whole_tensors(self) -> Term:
        """Loading and saving move whole tensors one by one, and two stacks of experts adjoin."""
        elements = self._model.largest_tensor + self._model.largest_expert_stack
        return Term("buffers", "a whole tensor", self._states.stored_itemsize * elements)

    def during_loading(self) -> list[Term]:
        """A quantized model is whole on each GPU until it is sharded. Any other is whole in RAM."""
        shard = Term("weights", "the shard of the weights", self._stored_shard)
        whole = Term("weights", "the whole model", self._states.loaded_bytes)
        if self._workload.recipe.quantization:
            return [whole, shard]
        return [shard, self._whole_tensors(), *([whole] if self._workload.in_ram else [])]

    def during_saving(self) -> list[Term]:
        """The first rank collects the tensors in RAM, which some GPUs share with the host."""
        collected = self._states.collected_to_save_bytes if self._workload.in_ram else 0
        return [self._whole_tensors(), Term("buffers", "the tensors collected so far", collected)]

    def least_during_passes(self) -> list[Term]:
        largest_unit = max(unit.gathered_bytes for _, unit in self._units)
        return [Term("buffers", "the largest gathered unit", largest_unit)]

    def assumptions(self) -> Iterator[str]:
        experts = self._model.experts
        if self._pads() and (experts % self._ranks or experts == self._ranks):
            yield expert_sharding_note(self._model)


def _saved_head_that_trl_gathers(model: Model, workload: Workload) -> Parameter | None:
    """TRL's loss gathers only peft's trained copy of the head. Generation gathers both copies."""
    recipe = workload.recipe
    if recipe.trainer not in ("sft", "dpo") or not recipe.lora_modules_to_save:
        return None
    return next(
        (p for p in model.outer if p.role == "head" and p.is_trained_with(recipe.lora)), None
    )


def _gradient_terms(gradients: Size, extra_precision: Size, overhead: Size) -> list[Term]:
    return [
        Term("gradients", "the shard of the gradients", gradients),
        Term("optimizer", "the gradients' extra float32 bytes", extra_precision),
        Term("buffers", "the gradients' padding, and the shard being reduced", overhead),
    ]


def expert_sharding_note(model: Model) -> str:
    return (
        f"FSDP2 does not split an expert, so {model.experts} experts are spread over at most "
        f"{model.experts} GPUs"
    )
