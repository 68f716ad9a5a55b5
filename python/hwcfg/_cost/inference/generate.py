"""What each device holds while transformers' generate() runs some of a model's layers on it."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from hwcfg._base.lazy import lazy_attribute
from hwcfg._cost.expert_copies import copied_bytes, expert_bytes
from hwcfg._cost.inference.weights import ModelWeights
from hwcfg._cost.passes import moment_terms
from hwcfg._cost.sampling import with_sampling
from hwcfg._cost.terms import Phase, Term, breakdown, peak_bytes, per_sample
from hwcfg._model.decoder_stack import LayerCache
from hwcfg._model.description import FLOAT32, Moment, PassProfile, PassSettings

CATEGORIES = ("weights", "cache", "activations", "logits", "buffers")


class Portion(NamedTuple):
    """The part of a model that one device has.

    Attributes:
        layers: The layers whose weights it holds.
        is_first: Whether it also holds all that is in no layer.
        offloaded: The layers whose weights are in RAM, and which it runs. accelerate copies a
            module's weights to it for each call, and those layers' cache stays on it.
    """

    layers: range
    is_first: bool = False
    offloaded: range = range(0)


class _Stage(NamedTuple):
    """Phases during which the cache has one size. `cache` has one sequence's running sums."""

    cache: Sequence[int]
    phases: list[Phase]


def _running_sums(sizes: Iterable[int]) -> list[int]:
    return [*accumulate(sizes, initial=0)]


def _sum_over(running_sums: Sequence[int], layers: range, more: range = range(0)) -> int:
    in_layers = running_sums[layers.stop] - running_sums[layers.start]
    return in_layers + running_sums[more.stop] - running_sums[more.start]


class GenerateMemory:
    """The memory of generate() for one length of prompt and of context, at any batch size.

    Every device is given room for the largest activations of any layer, and of the head.
    """

    def __init__(
        self,
        weights: ModelWeights,
        settings: PassSettings,
        prompt_len: int,
        *,
        memory_bandwidth: float | None,
        product_bytes: int,
        is_old_release: bool,
    ) -> None:
        """Takes the fastest GPU's bandwidth, and two facts about the libraries.

        `product_bytes` is what a matmul holds for each element of its result, on the way to it.
        `is_old_release` says that transformers copies more as it decodes than today's release does.
        """
        assert settings.seq_len
        self.weights, self._settings, self._prompt_len = weights, settings, prompt_len
        self._context, self._model, self._stack = settings.seq_len, weights.model, weights.stack
        self._bandwidth, self._is_old_release = memory_bandwidth, is_old_release
        self._product_bytes = product_bytes
        self._layer_bytes, self._outer_bytes = weights.layer_bytes, weights.outer_bytes
        self._weight_sums = _running_sums(self._layer_bytes)
        self._prompt_cache = self._cache_sums(lambda cache: cache.bytes_after_prompt(prompt_len))
        self._full_cache = self._cache_sums(lambda cache: cache.bytes_at(self._context))
        self._working: dict[int, list[tuple[Sequence[int], int]]] = {}  # by batch size
        self._layer_sums: dict[int, list[list[int]]] = {}  # of weights and cache, for each stage

    def _cache_sums(self, size_of: Callable[[LayerCache], int]) -> list[int]:
        sizes = {cache: size_of(cache) for cache in self.weights.caches}
        return _running_sums([sizes[layer.cache] for layer in self._stack.layers])

    @property
    def layer_count(self) -> int:
        return len(self._layer_bytes)

    def weight_bytes(self, portion: Portion) -> int:
        return _sum_over(self._weight_sums, portion.layers) + portion.is_first * self._outer_bytes

    def cache_bytes(self, portion: Portion, batch: int) -> int:
        """Returns the size of its cache when every sequence has reached the context."""
        return batch * _sum_over(self._full_cache, portion.layers, portion.offloaded)

    def peak_bytes(self, portion: Portion, batch: int) -> int:
        running = max(
            batch * _sum_over(cache, portion.layers, portion.offloaded) + working
            for cache, working in self._working_bytes(batch)
        )
        return self.weight_bytes(portion) + self._visiting_bytes(portion) + running

    def fill(self, budgets: Iterable[float], batch: int, offloaded: range) -> list[int] | None:
        """Fills each device in turn with layers before `offloaded`, and returns where each stops.

        Returns None if the first device has no room even without any layers.
        """
        if batch not in self._layer_sums:
            self._layer_sums[batch] = [
                [w + batch * c for w, c in zip(self._weight_sums, cache, strict=True)]
                for cache, _ in self._working_bytes(batch)
            ]
        stages = [*zip(self._layer_sums[batch], self._working_bytes(batch), strict=True)]
        first_only = self._outer_bytes + self._visiting_bytes(Portion(range(0), True, offloaded))
        stops, start = list[int](), 0
        for budget in budgets:
            stop = offloaded.start
            for sums, (cache, working) in stages:
                room = budget - working
                if not stops:
                    room -= first_only + batch * _sum_over(cache, offloaded)
                stop = min(stop, bisect.bisect_right(sums, sums[start] + room) - 1)
            if stop < 0 and not stops:
                return None
            start = max(start, stop)
            stops.append(start)
        return stops

    def _working_bytes(self, batch: int) -> list[tuple[Sequence[int], int]]:
        """Returns each stage's cache, and the most that it needs beside that and the weights."""
        if batch not in self._working:
            self._working[batch] = [
                (cache, peak_bytes(phases, batch)) for cache, phases in self._stages(batch)
            ]
        return self._working[batch]

    def at_peak(self, portion: Portion, batch: int) -> tuple[str, dict[str, int]]:
        """Returns the name of a device's fullest moment, and its bytes by category."""
        candidates = []
        for cache, phases in self._stages(batch):
            cache_bytes = _sum_over(cache, portion.layers, portion.offloaded)
            held = (
                Term("weights", "the weights", self.weight_bytes(portion)),
                Term("cache", "the cache", batch * cache_bytes),
                Term("buffers", "an offloaded layer's weights", self._visiting_bytes(portion)),
            )
            for moment, terms in (phase.at_peak(batch) for phase in phases):
                candidates.append((moment, breakdown((*held, *terms), CATEGORIES)))
        return max(candidates, key=lambda candidate: sum(candidate[1].values()))

    def bytes_read(self, portions: Iterable[Portion], prompt_len: int) -> list[int]:
        """Returns what each reads for the token after one prompt, without any offloaded layers."""
        in_layers, outside = self.weights.bytes_read(lambda weight: weight.read_bytes)
        weights = _running_sums(in_layers)
        cache = self._cache_sums(lambda own: own.bytes_read_at(prompt_len))
        return [
            _sum_over(weights, layers) + _sum_over(cache, layers) + is_first * outside
            for layers, is_first, _ in portions
        ]

    def _visiting_bytes(self, portion: Portion) -> int:
        return max(self._layer_bytes[portion.offloaded.start : portion.offloaded.stop], default=0)

    def _stages(self, batch: int) -> list[_Stage]:
        """Several prompts may or may not need padding, and either can take the more memory."""
        prompt, decoding = self._one_sequence
        if batch > 1:
            prompt, decoding = prompt + self._padded[0], decoding + self._padded[1]
        return [
            _Stage([0] * len(self._weight_sums), [self._loading]),
            _Stage(self._prompt_cache, prompt),
            _Stage(self._full_cache, decoding),
        ]

    @lazy_attribute
    def _loading(self) -> Phase:
        """A checkpoint has each expert by itself. from_pretrained stacks them, and joins stacks."""
        stacks = [w for w in self.weights.in_layers if w.parameter.role == "experts"]
        largest = max((weight.held_bytes for weight in stacks), default=0)
        return Phase(["loading"], [Term("buffers", "experts on their way to a stack", 2 * largest)])

    @lazy_attribute
    def _one_sequence(self) -> tuple[list[Phase], list[Phase]]:
        prompt, decoding = self._phases(batch=1)
        if shorter := self._within_the_window():
            more = shorter._one_sequence
            return prompt + more[0], decoding + more[1]
        return prompt, decoding

    def _within_the_window(self) -> "GenerateMemory | None":
        """A sequence that is too short for a window's mask can take more than a longer one.

        Its grouped keys go straight to SDPA, which may have no fused kernel for them.
        """
        settings, windows = self._settings, {cache.window for cache in self.weights.caches}
        is_fused = settings.sdpa_has_flash_kernel or settings.device == "cpu"
        if None in windows or (is_fused and not settings.old_cpu_sdpa):
            return None
        length = max(window or 0 for window in windows) - 1
        if not 1 < length < self._context:
            return None
        return GenerateMemory(
            self.weights,
            settings._replace(seq_len=length),
            min(self._prompt_len, length),
            memory_bandwidth=self._bandwidth,
            product_bytes=self._product_bytes,
            is_old_release=self._is_old_release,
        )

    @lazy_attribute
    def _padded(self) -> tuple[list[Phase], list[Phase]]:
        return self._phases(batch=2)

    def _phases(self, batch: int) -> tuple[list[Phase], list[Phase]]:
        """Returns the prompt's phase and the last token's, without the weights and the cache.

        Scaling them to a larger batch errs high, by whatever the sequences of a batch share.
        """
        settings = self._settings._replace(attention_mask=batch > 1)
        prefill, decoding = self._model.generation(settings, self._prompt_len, batch)

        def phase(name: str, profile: PassProfile, caches: list[int], *more: Term) -> list[Phase]:
            profile = with_sampling(self._model, profile, filters=True)
            moments = [
                moment._replace(activations=max(moment.activations - cache, 0))
                for moment, cache in zip(profile.moments, caches, strict=True)
            ]
            terms = [*moment_terms(profile, moments), *self._dequantizing(), *more]
            return [Phase([name] * len(moments), terms)]

        prompt_caches = [*map(self._prompt_cache_at, prefill.moments)]
        whole_cache = [self._full_cache[-1]] * len(decoding.moments)
        return (
            phase("prompt", prefill, prompt_caches, *self._widened_products(prefill)),
            phase("decoding", decoding, whole_cache, *self._decoding_copies()),
        )

    def _prompt_cache_at(self, moment: Moment) -> int:
        if moment.layer == self._model.layer_count:
            return self._prompt_cache[-1]
        layers_reached = moment.layer - self._stack.first_layer + 1
        return self._prompt_cache[layers_reached] if 0 < layers_reached <= self.layer_count else 0

    def _widened_products(self, prefill: PassProfile) -> Iterator[Term]:
        if not (size := self._product_bytes):
            return
        weights = self.weights
        widest = max(w.outputs for w in weights.in_layers)
        in_layers = size * widest * self._prompt_len
        sizes = [size * m.logits // weights.itemsize or in_layers for m in prefill.moments]
        yield Term("activations", "a matmul's result in a wider type", sizes, per_sample)

    def _dequantizing(self) -> Iterator[Term]:
        """A kernel for quantized weights may expand a matrix to float32 for each matmul."""
        if self.weights.is_quantized:
            shapes = (w.parameter.shape for w in self.weights.in_layers if w.encoding)
            elements = max(shape[-2] * shape[-1] for shape in shapes)
            yield Term("buffers", "a dequantized matrix", FLOAT32 * elements)

    def _decoding_copies(self) -> Iterator[Term]:
        model, itemsize, label = self._model, self.weights.itemsize, "copies of the chosen experts"
        if self._is_old_release:
            heads = self._stack.attention_heads or 1
            repeated = max(
                cache._replace(state_bytes=0).bytes_at(self._context) * heads // cache.key_heads
                for cache in self.weights.caches
            )
            yield Term("activations", "keys repeated for each head", repeated, per_sample)
        if not model.experts or self._settings.device == "cpu":
            return
        if self._is_old_release:
            chosen = model.experts_per_token or model.experts
            yield Term("buffers", label, chosen * expert_bytes(model, itemsize), per_sample)
        else:
            bandwidth = self._bandwidth
            yield Term("buffers", label, 1, lambda n: copied_bytes(model, n, itemsize, bandwidth))
