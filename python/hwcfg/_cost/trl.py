"""What TRL's trainers hold beside a training step: a reference model, and GRPO's generation."""

from collections.abc import Iterator

from hwcfg._cost.model_states import ModelStates
from hwcfg._cost.passes import inference_phase
from hwcfg._cost.sharding_strategy import ShardingStrategy
from hwcfg._cost.terms import Phase, Term, per_sample
from hwcfg._cost.workload import Workload
from hwcfg._model.description import FLOAT32, TOKEN_BYTES, Moment, PassProfile, PassSettings

# generate() keeps the last token's float32 logits and probabilities during the next pass. To draw a
# token it holds the new logits, their copy for the temperature, the probabilities, and the noise.
_KEPT_FLOATS_PER_LOGIT, _SAMPLING_FLOATS_PER_LOGIT = 2, 4


class TrlExtras:
    """The terms and phases that a workload's trainer adds. Trainer itself adds none.

    Attributes:
        persistent_terms: The reference model, if that is a second model.
    """

    def __init__(self, states: ModelStates, strategy: ShardingStrategy, workload: Workload) -> None:
        self._states, self._strategy, self._workload = states, strategy, workload
        self._model, self._recipe = states.model, workload.recipe
        self._without_gradients = states.settings._replace(checkpointing=False)
        keeps_second_model = states.loads_second_model and not self._recipe.precompute_ref_log_probs
        self.persistent_terms = strategy.second_model_terms() if keeps_second_model else []

    def during_passes(self) -> Iterator[Term]:
        model, workload = self._model, self._workload
        if not self._recipe.uses_trl:
            return
        assert workload.seq_len
        if model.experts:
            # The routers' balancing loss keeps their logits or gradients, and a softmax of them.
            routers = sum(layers for layers, _ in model.expert_stacks) // 2  # two stacks in a layer
            settings = self._states.settings
            per_expert = settings.compute_itemsize + settings.weight_itemsize
            size = workload.seq_len * routers * model.experts * per_expert
            yield Term("activations", "the routers' auxiliary loss", size, per_sample)
        if workload.completions:
            # Each token has an id, a mask, and the old and the reference log-probability.
            size = workload.completions * workload.seq_len * (TOKEN_BYTES + 2 * FLOAT32)
            yield Term("activations", "the completions that wait to be trained on", size)

    def during_loading(self) -> Iterator[Term]:
        yield from self.persistent_terms
        if self._recipe.precompute_ref_log_probs and self._workload.in_ram:
            # To name its cache of log-probabilities, DPO hashes the model.
            yield Term("buffers", "a tensor that is being hashed", self._states.hashing_bytes)

    def phases(
        self, persistent_terms: list[Term], profile: PassProfile, sequences: int
    ) -> Iterator[Phase]:
        """Returns phases that are exact for a training pass over so many sequences."""
        workload, recipe = self._workload, self._recipe
        if recipe.trainer == "dpo" and not recipe.precompute_ref_log_probs:
            # The reference runs between the forward and the backward pass of the trained model.
            assert profile.kept
            kept = [
                Term("activations", "what backward needs", profile.kept.activations, per_sample),
                Term("buffers", "the copies of weights that it needs", profile.kept.buffers),
                *self._gradients(workload.accumulates),
                *self.during_passes(),
            ]
            yield self._scoring([*persistent_terms, *kept], sequences)
        elif recipe.trainer == "grpo":
            held = [*persistent_terms, *self._gradients(workload.generates_during_step)]
            for phase in self.generation("generation", held, workload.completions):
                yield phase.for_batch(workload.completions)
            # This pass gives the reference's log-probabilities. It also gives the old ones, if the
            # user has TRL train on a generation more than once.
            yield self._scoring([*held, *self.during_passes()], sequences)

    def _gradients(self, are_in_memory: bool) -> list[Term]:
        return self._strategy.gradient_terms() if are_in_memory else []

    def _scoring(self, held: list[Term], sequences: int) -> Phase:
        profile = self._model.inference_profile(self._without_gradients, sequences)
        return inference_phase("reference", self._states, self._strategy, profile, held)

    def generation(
        self, name: str, held: list[Term], completions: int, settings: PassSettings | None = None
    ) -> Iterator[Phase]:
        """Returns the phases of generate(), which runs in the model's training mode by default."""
        seq_len, completion_len = self._workload.seq_len, self._recipe.completion_len
        assert seq_len and completion_len
        settings = (settings or self._without_gradients)._replace(loss="plain")
        prompt_len = max(seq_len - completion_len, 1)
        prefill, decoding = self._model.generation(settings, prompt_len, completions)
        moments = [self._with_sampling(moment) for moment in decoding.moments]
        for profile in (prefill, PassProfile(moments, input_bytes=decoding.input_bytes)):
            yield inference_phase(name, self._states, self._strategy, profile, held)

    def _with_sampling(self, moment: Moment) -> Moment:
        is_at_head = moment.layer == self._model.layer_count
        floats = _SAMPLING_FLOATS_PER_LOGIT if is_at_head else _KEPT_FLOATS_PER_LOGIT
        return moment._replace(logits=moment.logits + floats * FLOAT32 * self._model.vocabulary)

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
