"""The interface of the ways to spread a model's states over the ranks: replicated, or with FSDP."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from hwcfg._cost.terms import Term
from hwcfg._model.description import Moment, PassProfile


class ShardingStrategy(Protocol):
    """Gives the terms for one rank's weights, gradients and optimizer state.

    `persistent_terms` are in memory from the first training step to the last. The methods return
    what each phase needs in addition.
    """

    persistent_terms: list[Term]

    def during_passes(self, profile: PassProfile) -> tuple[Sequence[Moment], list[Term]]:
        """Returns the profile's moments with any that the strategy adds, and their terms."""

    def during_inference(self, moments: Sequence[Moment]) -> tuple[Sequence[Moment], list[Term]]:
        """Does the same for a pass without gradients. Its terms include left_gathered()."""

    def left_gathered(self) -> list[Term]:
        """Returns the weights that a forward pass gathers and that only a backward pass frees."""

    def gradient_terms(self) -> list[Term]:
        """Returns the gradients after a backward pass."""

    def during_optimizer_step(self) -> list[Term]: ...

    def second_model_terms(self) -> list[Term]:
        """Returns all that a frozen copy of the model keeps between its forward passes."""

    def least_during_passes(self) -> list[Term]:
        """Returns a lower bound for the peak of the passes, which needs no profile."""

    def during_loading(self) -> list[Term]:
        """Returns all the terms before training starts, including the weights."""

    def during_saving(self) -> list[Term]:
        """Returns what saving a checkpoint needs, or no terms if that cannot be the peak."""

    def assumptions(self) -> Iterable[str]: ...
