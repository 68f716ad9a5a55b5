"""Turns a model's profile into terms, for passes with and without gradients."""

from collections.abc import Iterable, Iterator, Sequence

from hwcfg._cost import nf4
from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.sharding_strategy import ShardingStrategy
from hwcfg._cost.terms import Phase, Term, per_sample
from hwcfg._model.description import Moment, PassProfile


def pass_terms(
    states: ModelStates, profile: PassProfile, moments: Sequence[Moment]
) -> Iterator[Term]:
    """`moments` are the profile's own, and any that the sharding strategy has added."""
    _, _, activations, logits, buffers, _, chunk_row_bytes = zip(*moments, strict=True)
    yield Term("activations", "the activations", activations, per_sample)
    yield Term("logits", "the logits and their copies", logits, per_sample)
    yield Term("buffers", "copies of weights, and new gradients", buffers)
    if profile.chunk_rows:
        yield Term("logits", "the chunked loss's logits", chunk_row_bytes, profile.chunk_rows)
    itemsize = states.settings.compute_itemsize
    yield from nf4.dequantization_terms(states.model, states.counts, moments, itemsize)


def inference_phase(
    name: str,
    states: ModelStates,
    strategy: ShardingStrategy,
    profile: PassProfile,
    other_terms: Iterable[Term],
) -> Phase:
    """Returns the phase of a pass without gradients, during which `other_terms` are in memory."""
    moments, gathered = strategy.during_inference(profile.moments)
    terms = [*other_terms, *gathered, *pass_terms(states, profile, moments)]
    return Phase([name] * len(moments), terms)
