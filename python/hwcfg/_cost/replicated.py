"""The model states on a rank that holds the whole model: alone, under DDP, or at ZeRO stage 1."""

from collections.abc import Sequence

from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.terms import Term
from hwcfg._cost.workload import Workload
from hwcfg._model.description import FLOAT32, Moment, PassProfile


class Replicated:
    """A ShardingStrategy in which only the optimizer's state may be sharded."""

    def __init__(self, states: ModelStates, workload: Workload) -> None:
        self._states, self._accumulates = states, workload.accumulates
        self._gradient_itemsize = itemsize = states.settings.trainable_itemsize
        trained = states.counts.trained
        ranks = workload.world_size if workload.zero else 1
        master_bytes = FLOAT32 * trained if states.updated_itemsize != itemsize else 0
        optimizer_bytes = -(-(states.optimizer.state + master_bytes) // ranks)
        temporary_bytes = -(-states.optimizer.temporaries // ranks)

        self.persistent_terms = [
            Term("weights", "the weights", states.weight_bytes),
            Term("weights", "NF4's scales", states.nf4_scale_bytes),
            Term("optimizer", "the optimizer's state and master weights", optimizer_bytes),
        ]
        if workload.uses_ddp:  # DDP copies the gradients into buckets, which it all-reduces.
            self.persistent_terms.append(Term("buffers", "DDP's buckets", itemsize * trained))
        self._all_gradients = Term("gradients", "the gradients", itemsize * trained)
        self._temporaries = Term("buffers", "the optimizer's temporaries", temporary_bytes)

    def during_passes(self, profile: PassProfile) -> tuple[Sequence[Moment], list[Term]]:
        gradients = self._all_gradients
        if not self._accumulates:
            sizes = [self._gradient_itemsize * m.gradient_elements for m in profile.moments]
            gradients = gradients._replace(size=sizes)
        return profile.moments, [gradients]

    def during_optimizer_step(self) -> list[Term]:
        return [self._all_gradients, self._temporaries]

    def during_inference(self, moments: Sequence[Moment]) -> tuple[Sequence[Moment], list[Term]]:
        return moments, []

    def left_gathered(self) -> list[Term]:
        return []

    def gradient_terms(self) -> list[Term]:
        return [self._all_gradients]

    def second_model_terms(self) -> list[Term]:
        return [Term("weights", "the reference model", self._states.loaded_bytes)]

    def during_loading(self) -> list[Term]:
        """A matrix is read whole before it is quantized, and experts before they are stacked."""
        states = self._states
        unquantized = max(group.largest_quantized for _, group in states.counts.groups)
        elements = max(unquantized, states.model.largest_expert_stack)
        return [
            Term("weights", "the weights", states.loaded_bytes),
            Term("buffers", "a tensor that is being converted", states.stored_itemsize * elements),
        ]

    def during_saving(self) -> list[Term]:
        """Saving copies at most the trained weights, and their gradients are freed by then."""
        return []

    def least_during_passes(self) -> list[Term]:
        return []

    def assumptions(self) -> tuple[str, ...]:
        return ()
