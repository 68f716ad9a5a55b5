"""Collects the terms of training on one rank into phases, and finds the peak."""

from collections.abc import Iterator

from hwcfg._base.lazy import lazy_attribute
from hwcfg._cost import terms
from hwcfg._cost.fsdp1 import Fsdp1
from hwcfg._cost.fsdp2 import Fsdp2
from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.passes import InferencePasses, pass_terms
from hwcfg._cost.replicated import Replicated
from hwcfg._cost.sharding_strategy import ShardingStrategy
from hwcfg._cost.terms import Phase, Term, per_sample, total_bytes
from hwcfg._cost.trl import TrlExtras
from hwcfg._cost.workload import Workload
from hwcfg._model.description import Model, PassProfile

_LARGEST_BATCH = 1 << 30


class TrainingStep:
    """A model's training under one workload, from loading to saving, for any micro batch.

    A batch counts samples, and a phase counts sequences. Under DPO, a sample is two sequences.

    Raises:
        ValueError: The workload's settings contradict each other or the model.
    """

    def __init__(self, model: Model, workload: Workload) -> None:
        workload.check(model)
        self.model, self.workload = model, workload
        self.sequences_per_sample = workload.recipe.traits.sequences_per_sample
        self.states = ModelStates(model, workload)
        self.strategy = _strategy_for(model, self.states, workload)
        self.inference = InferencePasses(self.states, self.strategy)
        self.extras = TrlExtras(self.inference, workload)
        # These are in memory all through training, and so they count in every phase after loading.
        self.persistent_terms = self.extras.persistent_terms
        self._optimizer_terms = [*self.persistent_terms, *self.strategy.during_optimizer_step()]
        self._passes: dict[PassProfile, Phase] = {}
        self._optimizer_steps: dict[PassProfile, Phase] = {}

    def profile(self, micro_batch: int) -> PassProfile:
        return self.model.profile(self.states.settings, micro_batch * self.sequences_per_sample)

    def phases(self, micro_batch: int) -> list[Phase]:
        """Returns phases that are exact at this micro batch, and extrapolated to any other."""
        return list(self._each_phase(micro_batch))

    def _each_phase(self, micro_batch: int) -> Iterator[Phase]:
        """Makes a phase only when it is reached, since fits() stops at one that is too large."""
        profile = self.profile(micro_batch)
        if profile not in self._passes:
            self._passes[profile] = self._during_passes(profile)
        yield self._passes[profile]
        yield from self.extras.phases(profile, micro_batch * self.sequences_per_sample)
        if profile not in self._optimizer_steps:
            leftovers = _terms_after_passes(profile, keep_logits=self.states.settings.keep_logits)
            phase = Phase(["optimizer"], [*self._optimizer_terms, *leftovers])
            self._optimizer_steps[profile] = phase
        yield self._optimizer_steps[profile]
        yield from self._loading_and_saving

    def _during_passes(self, profile: PassProfile) -> Phase:
        moments, state_terms = self.strategy.during_passes(profile)
        held = [*self.persistent_terms, *state_terms, *self.extras.during_passes()]
        names = [moment.name for moment in moments]
        return Phase(names, [*held, *pass_terms(self.states, profile, moments)])

    @lazy_attribute
    def _loading_and_saving(self) -> list[Phase]:
        loading = [*self.strategy.during_loading(), *self.extras.during_loading()]
        phases = [Phase(["loading"], loading)]
        if saving := self.strategy.during_saving():
            phases.append(Phase(["saving"], [*self.persistent_terms, *saving]))
        return phases

    def peak_bytes(self, micro_batch: int) -> int:
        return terms.peak_bytes(self.phases(micro_batch), micro_batch * self.sequences_per_sample)

    def fits(self, micro_batch: int, budget_bytes: int) -> bool:
        sequences, phases = micro_batch * self.sequences_per_sample, self._each_phase(micro_batch)
        return all(phase.peak_bytes(sequences) <= budget_bytes for phase in phases)

    def at_peak(self, micro_batch: int) -> tuple[str, list[Term]]:
        """Returns the name of the fullest moment, and each term with its bytes at that moment."""
        return terms.at_peak(self.phases(micro_batch), micro_batch * self.sequences_per_sample)

    def lower_bound_bytes(self) -> int:
        """Returns a floor under the peak. It needs no profile, so it never starts a trace."""
        passes = [*self.persistent_terms, *self.strategy.least_during_passes()]
        return max(total_bytes(self._optimizer_terms), total_bytes(passes))

    def unshardable_bytes(self, micro_batch: int) -> int:
        """Returns the most that activations and logits hold at once. More GPUs do not lessen it."""
        passes = next(self._each_phase(micro_batch))
        return micro_batch * self.sequences_per_sample * passes.peak_bytes_per_sample()

    def largest_micro_batch(self, budget_bytes: int, most: int = _LARGEST_BATCH) -> int:
        """Returns the largest micro batch up to `most` that is known to fit, or 0 if none does."""
        each = self.sequences_per_sample
        batches = range(each, most * each + 1, each)
        return terms.largest_batch(lambda n: self.phases(n // each), budget_bytes, batches) // each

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
        yield from self.extras.assumptions()


def _strategy_for(model: Model, states: ModelStates, workload: Workload) -> ShardingStrategy:
    if not workload.uses_fsdp:
        return Replicated(states, workload)
    return (Fsdp2 if workload.fsdp_version == 2 else Fsdp1)(model, states, workload)


def _terms_after_passes(profile: PassProfile, *, keep_logits: bool) -> Iterator[Term]:
    yield Term("activations", "the batch's inputs", profile.input_bytes, per_sample)
    yield Term("buffers", "the modules' buffers", profile.buffer_bytes)
    if keep_logits:
        held = min(moment.logits for moment in profile.moments if moment.name != "forward")
        yield Term("logits", "the logits that the loop keeps", held, per_sample)
