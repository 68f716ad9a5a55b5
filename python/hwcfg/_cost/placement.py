"""The interface of the ways to place a model's states on the ranks: replicated, or under FSDP."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from hwcfg._cost.terms import Term
from hwcfg._model.description import Moment, PassProfile


class Placement(Protocol):
    """Gives the terms for one rank's weights, gradients and optimizer state in each phase."""

    def during_passes(self, profile: PassProfile) -> tuple[Sequence[Moment], list[Term]]:
        """Returns the profile's moments with any that the placement adds, and their terms."""

    def during_optimizer_step(self) -> list[Term]: ...

    def during_loading(self) -> list[Term]:
        """Returns no terms if loading needs no more than training does."""

    def during_evaluation(self, profile: PassProfile) -> list[Term]:
        """Returns the terms at the head, where an evaluation's forward pass is at its peak."""

    def least_during_passes(self) -> list[Term]:
        """Returns terms that some moment of the passes has, whatever the model's profile is."""

    def assumptions(self) -> Iterable[str]: ...
