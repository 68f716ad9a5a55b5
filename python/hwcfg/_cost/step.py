"""Collects the terms of a training step on one rank into phases, and finds the peak."""

import bisect
from collections.abc import Iterator, Sequence

from hwcfg._cost import nf4
from hwcfg._cost.fsdp1 import Fsdp1
from hwcfg._cost.fsdp2 import Fsdp2
from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.replicated import Replicated
from hwcfg._cost.sharding_strategy import ShardingStrategy
from hwcfg._cost.terms import Phase, Term, per_sample, total_bytes
from hwcfg._cost.workload import Workload
from hwcfg._model.description import Model, Moment, PassProfile

_LARGEST_BATCH = 1 << 30
_MOST_GUESSES = 5


class TrainingStep:
    """A model's training step under one workload, for any micro batch.

    Raises:
        ValueError: The workload's settings contradict each other or the model.
    """

    def __init__(self, model: Model, workload: Workload) -> None:
        workload.check(model)
        self.model, self.workload = model, workload
        self.states = ModelStates(model, workload)
        self.strategy = _strategy_for(model, self.states, workload)
        # These are in memory all through training, and so they count in every phase after loading.
        self.persistent_terms = self.strategy.persistent_terms
        self._optimizer_terms = [*self.persistent_terms, *self.strategy.during_optimizer_step()]
        self._phases: dict[PassProfile, list[Phase]] = {}

    def profile(self, micro_batch: int) -> PassProfile:
        return self.model.profile(self.states.settings, micro_batch)

    def phases(self, micro_batch: int) -> list[Phase]:
        """Returns phases that are exact at this micro batch, and extrapolated to any other."""
        profile = self.profile(micro_batch)
        if profile not in self._phases:
            self._phases[profile] = list(self._make_phases(profile))
        return self._phases[profile]

    def _make_phases(self, profile: PassProfile) -> Iterator[Phase]:
        states = self.states
        moments, state_terms = self.strategy.during_passes(profile)
        nf4_terms = nf4.dequantization_terms(
            self.model, states.counts, moments, states.settings.compute_itemsize
        )
        names = [moment.name for moment in moments]
        yield Phase(
            names,
            [*self.persistent_terms, *state_terms, *_pass_terms(profile, moments), *nf4_terms],
        )
        leftovers = _terms_after_passes(profile, keep_logits=states.settings.keep_logits)
        yield Phase(["optimizer"], [*self._optimizer_terms, *leftovers])
        if loading_terms := self.strategy.during_loading():
            yield Phase(["loading"], loading_terms)

    def peak_bytes(self, micro_batch: int) -> int:
        return _peak_bytes(self.phases(micro_batch), micro_batch)

    def at_peak(self, micro_batch: int) -> tuple[str, list[Term]]:
        """Returns the name of the fullest moment, and each term with its bytes at that moment."""
        fullest = max(self.phases(micro_batch), key=lambda phase: phase.peak_bytes(micro_batch))
        return fullest.at_peak(micro_batch)

    def lower_bound_bytes(self) -> int:
        """Returns a floor under the peak. It needs no profile, so it never starts a trace."""
        passes = [*self.persistent_terms, *self.strategy.least_during_passes()]
        return max(total_bytes(self._optimizer_terms), total_bytes(passes))

    def unshardable_bytes(self, micro_batch: int) -> int:
        """Returns the most that activations and logits hold at once. More GPUs do not lessen it."""
        return micro_batch * max(p.peak_bytes_per_sample() for p in self.phases(micro_batch))

    def largest_micro_batch(self, budget_bytes: int, most: int = _LARGEST_BATCH) -> int:
        """Returns the largest micro batch up to `most` that is known to fit, or 0 if none does.

        Phases may be exact only at the batch that they were made for. So each guess is checked
        against its own phases, and those then give the next guess.
        """
        fitting, guess, last_phases = 0, 1, None
        for _ in range(_MOST_GUESSES):
            if self.peak_bytes(guess) <= budget_bytes:
                fitting = guess
            else:
                most = guess - 1
            phases = self.phases(guess)
            if phases is last_phases:  # They gave this guess, so they would give it again.
                break
            guess, last_phases = _largest_batch(phases, budget_bytes, most), phases
            if guess <= fitting:
                break
        return fitting

    def assumptions(self) -> Iterator[str]:
        model, workload = self.model, self.workload
        yield from model.assumptions
        if workload.recipe.quantization and model.experts:
            yield "the experts stay unquantized, because transformers 5 loads them that way"
        if workload.recipe.attention_mask and workload.unmasked_batch_is_worse(model):
            yield (
                "some batches have no padding; SDPA has no flash kernel here, so it keeps the full "
                "attention scores of such a batch, as the model uses grouped-query attention"
            )
        if workload.attn_implementation not in model.attn_implementations:
            yield f"{workload.attn_implementation} runs, though transformers 5.27 refuses it here"
        yield from self.strategy.assumptions()


def _strategy_for(model: Model, states: ModelStates, workload: Workload) -> ShardingStrategy:
    if not workload.uses_fsdp:
        return Replicated(states, workload)
    return (Fsdp2 if workload.fsdp_version == 2 else Fsdp1)(model, states, workload)


def _pass_terms(profile: PassProfile, moments: Sequence[Moment]) -> Iterator[Term]:
    _, _, activations, logits, buffers, _, chunk_row_bytes = zip(*moments, strict=True)
    yield Term("activations", "the activations", activations, per_sample)
    yield Term("logits", "the logits and their copies", logits, per_sample)
    yield Term("buffers", "copies of weights, and new gradients", buffers)
    if profile.chunk_rows:
        yield Term("logits", "the chunked loss's logits", chunk_row_bytes, profile.chunk_rows)


def _terms_after_passes(profile: PassProfile, *, keep_logits: bool) -> Iterator[Term]:
    yield Term("activations", "the batch's inputs", profile.input_bytes, per_sample)
    yield Term("buffers", "the modules' buffers", profile.buffer_bytes)
    if keep_logits:
        held = min(moment.logits for moment in profile.moments if moment.name != "forward")
        yield Term("logits", "the logits that the loop keeps", held, per_sample)


def _peak_bytes(phases: list[Phase], batch: int) -> int:
    return max(phase.peak_bytes(batch) for phase in phases)


def _largest_batch(phases: list[Phase], budget_bytes: int, most: int) -> int:
    batches = range(1, most + 1)
    return bisect.bisect_right(batches, budget_bytes, key=lambda n: _peak_bytes(phases, n))
