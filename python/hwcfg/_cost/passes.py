"""Turns a model's profile into terms, for passes with and without gradients."""

from collections.abc import Iterator, Sequence

from hwcfg._cost import nf4
from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.sharding_strategy import ShardingStrategy
from hwcfg._cost.terms import Phase, Term, per_sample
from hwcfg._model.description import Moment, PassProfile


def moment_terms(profile: PassProfile, moments: Sequence[Moment]) -> Iterator[Term]:
    _, _, activations, logits, buffers, _, chunk_row_bytes = zip(*moments, strict=True)
    yield Term("activations", "the activations", activations, per_sample)
    yield Term("logits", "the logits and their copies", logits, per_sample)
    yield Term("buffers", "copies of weights, and new gradients", buffers)
    if profile.chunk_rows:
        yield Term("logits", "the chunked loss's logits", chunk_row_bytes, profile.chunk_rows)


def pass_terms(
    states: ModelStates, profile: PassProfile, moments: Sequence[Moment]
) -> Iterator[Term]:
    """`moments` are the profile's own, and any that the sharding strategy has added."""
    yield from moment_terms(profile, moments)
    itemsize = states.settings.compute_itemsize
    yield from nf4.dequantization_terms(states.model, states.counts, moments, itemsize)


class InferencePasses:
    """Makes the phases of passes without gradients, each of them only once."""

    def __init__(self, states: ModelStates, strategy: ShardingStrategy) -> None:
        self.states, self.strategy = states, strategy
        self._phases: dict[object, Phase] = {}

    def phase(self, name: str, profile: PassProfile, held: Sequence[Term]) -> Phase:
        """`held` is what else is in memory during the pass."""
        key = name, profile, *held
        if key not in self._phases:
            moments, gathered = self.strategy.during_inference(profile.moments)
            terms = [*held, *gathered, *pass_terms(self.states, profile, moments)]
            self._phases[key] = Phase([name] * len(moments), terms)
        return self._phases[key]
