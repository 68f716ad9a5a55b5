"""What TRL's trainers hold beside a training step: a reference model, and GRPO's generation."""

from collections.abc import Iterator

from hwcfg._base.lazy import lazy_attribute
from hwcfg._cost.expert_copies import copied_bytes
from hwcfg._cost.passes import InferencePasses
from hwcfg._cost.sampling import with_sampling
from hwcfg._cost.terms import FixedBatchPhase, Phase, Term, per_sample, total_bytes
from hwcfg._cost.workload import Workload
from hwcfg._model.description import FLOAT32, TOKEN_BYTES, Generation, PassProfile, PassSettings


class TrlExtras:
    """The terms and phases that a workload's trainer adds. Trainer itself adds none.

    Attributes:
        persistent_terms: The strategy's, and the reference's if that is a second model.
    """

    def __init__(self, inference: InferencePasses, workload: Workload) -> None:
        self._inference, self._workload, self._recipe = inference, workload, workload.recipe
        self._states, self._strategy = inference.states, inference.strategy
        self._model = self._states.model
        self._second_model = []
        if self._states.loads_second_model and not self._recipe.precompute_ref_log_probs:
            self._second_model = self._strategy.second_model_terms()
        self.persistent_terms = [*self._strategy.persistent_terms, *self._second_model]

    @lazy_attribute
    def _without_gradients(self) -> PassSettings:
        return self._states.settings._replace(checkpointing=False)

    def router_terms(self, *, with_gradients: bool) -> Iterator[Term]:
        """TRL's loss for balancing experts keeps every router's logits, or later their gradients.

        It also saves a softmax of each for backward.
        """
        model, settings = self._model, self._states.settings
        if self._recipe.uses_trl and model.experts and settings.seq_len:
            routers = sum(layers for layers, _ in model.expert_stacks) // 2  # two stacks in a layer
            itemsize = settings.compute_itemsize + with_gradients * settings.weight_itemsize
            size = settings.seq_len * routers * model.experts * itemsize
            yield Term("activations", "the routers' logits", size, per_sample)

    def during_passes(self) -> Iterator[Term]:
        workload = self._workload
        yield from self.router_terms(with_gradients=True)
        if workload.completions and workload.seq_len:
            # Each token has an id, a mask, and the old and the reference log-probability.
            size = workload.completions * workload.seq_len * (TOKEN_BYTES + 2 * FLOAT32)
            yield Term("activations", "the completions that wait to be trained on", size)

    def during_loading(self) -> Iterator[Term]:
        yield from self._second_model
        if self._recipe.precompute_ref_log_probs and self._workload.in_ram:
            # To name its cache of log-probabilities, DPO hashes the model.
            yield Term("buffers", "a tensor that is being hashed", self._states.hashing_bytes)

    def phases(self, profile: PassProfile, sequences: int) -> Iterator[Phase]:
        """Returns phases that are exact for a training pass over so many sequences."""
        workload, recipe = self._workload, self._recipe
        if recipe.trainer == "dpo" and not recipe.precompute_ref_log_probs:
            # The reference runs between the forward and the backward pass of the trained model.
            assert profile.kept
            held = [
                *self._model_states(with_gradients=workload.accumulates),
                Term("activations", "what backward needs", profile.kept.activations, per_sample),
                Term("buffers", "the copies of weights that it needs", profile.kept.buffers),
            ]
            yield self._scoring(held, sequences)
        elif recipe.trainer == "grpo":
            yield from self._generation_phases
            # This pass gives the reference's log-probabilities. It also gives the old ones, if the
            # user has TRL train on a generation more than once.
            held = self._model_states(with_gradients=workload.generates_during_step)
            yield self._scoring(held, sequences)

    def _model_states(self, *, with_gradients: bool) -> list[Term]:
        return self.persistent_terms + (self._strategy.gradient_terms() if with_gradients else [])

    def _scoring(self, held: list[Term], sequences: int) -> Phase:
        profile = self._model.inference_profile(self._without_gradients, sequences)
        return self._inference.phase("reference", profile, [*held, *self.during_passes()])

    def least_generation_bytes(self) -> int:
        """Returns a floor under the peak of generation, which is quick to find."""
        completions = self._workload.completions
        profiles = self._generation_profiles(completions, self._without_gradients)
        return total_bytes(self.persistent_terms) + max(p.peak_bytes(completions) for p in profiles)

    @lazy_attribute
    def _generation_phases(self) -> list[Phase]:
        """GRPO generates in the model's training mode."""
        completions = self._workload.completions
        held = self._model_states(with_gradients=self._workload.generates_during_step)
        phases = self.generation("generation", held, completions, self._without_gradients)
        return [FixedBatchPhase(phase, completions) for phase in phases]

    def generation(
        self, name: str, held: list[Term], completions: int, settings: PassSettings
    ) -> list[Phase]:
        """Returns the phases of generate(), which are exact for so many completions."""
        prefill, decoding = self._generation_profiles(completions, settings)
        while_decoding = held
        if self._model.experts and self._workload.device == "cuda":
            bandwidth = self._workload.memory_bandwidth
            size = copied_bytes(self._model, completions, settings.weight_itemsize, bandwidth)
            while_decoding = [*held, Term("buffers", "copies of the chosen experts", size)]
        phase = self._inference.phase
        return [phase(name, prefill, held), phase(name, decoding, while_decoding)]

    def _generation_profiles(self, completions: int, settings: PassSettings) -> Generation:
        model, seq_len, completion_len = self._model, settings.seq_len, self._recipe.completion_len
        assert seq_len and completion_len
        prompt_len = max(seq_len - completion_len, 1)
        prefill, decoding = model.generation(
            settings._replace(loss="plain"), prompt_len, completions
        )
        sampling = model.memoized(
            ("sampling", decoding), lambda: with_sampling(model, decoding, filters=False)
        )
        return Generation(prefill, sampling)

    def assumptions(self) -> Iterator[str]:
        recipe, seq_len = self._recipe, self._workload.seq_len
        if recipe.trainer != "grpo":
            return
        assert seq_len and recipe.completion_len
        yield (
            f"no prompt is longer than {seq_len - recipe.completion_len:,} tokens; TRL does not "
            "cut prompts, so filter the dataset"
        )
        yield "generation is transformers' own; a colocated vLLM is not counted"
        yield "sampling does not use top_p or top_k, which sort a copy of the logits"
        yield "the rewards are functions; a reward model is not counted"
