"""Runs a model's passes of training, evaluation or generation on TraceTensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from hwcfg._model.decoder_stack import DecoderStack, LayerCache
from hwcfg._model.description import PassProfile, PassSettings
from hwcfg._model.tracing import (
    assumptions,
    attention,
    building,
    caches,
    liger,
    parameters,
    randomness,
    torch_private,
    trl_loss,
)
from hwcfg._model.tracing.errors import SyntheticSampleFailed, Untraceable
from hwcfg._model.tracing.example import candidate_samples, check_length, with_padding
from hwcfg._model.tracing.generation import Generator, inputs_of_each_pass, text_prompt
from hwcfg._model.tracing.gpu_kernels import GpuKernelMode
from hwcfg._model.tracing.inputs import MIN_TEXT_TOKENS, Sample, SampleMaker, make_batch
from hwcfg._model.tracing.layers import LayerSkipper
from hwcfg._model.tracing.meta_model import MetaModel, dtype_of
from hwcfg._model.tracing.outputs import (
    convert_outputs_to_float32,
    cross_entropy,
    find_loss,
    output_tensors,
    run_forward,
    substitute_loss,
)
from hwcfg._model.tracing.recorder import Recorder
from hwcfg._model.tracing.shape_inference import InferredOutputs
from hwcfg._model.tracing.tensor import tensors_in
from hwcfg._model.tracing.trace import Trace

_Value = TypeVar("_Value")
# A trial is a small forward pass that shows whether the model accepts a sample.
_TRIAL_SETTINGS = PassSettings()
_TRIAL_TOKENS = 64
_TRIAL_BATCH = 2
# An image that takes too many tokens shrinks to at most this share of its area for the next try.
_IMAGE_SHRINK_FACTOR = 0.95


class _CannotSkipLayers(Exception):
    """The trace has to start again and run every layer.

    A layer that runs twice shares its casts and gradients between the calls. One that stores a
    tensor on itself keeps its recomputed activations alive under checkpointing.
    """


class _Media(NamedTuple):
    """A made-up image or sound, and the number of placeholder tokens that it takes in the text."""

    sample: Sample
    placeholders: int


class Tracer:
    """Traces one model with any number of settings. It is meant to be used through LocalTracer."""

    def __init__(self, source: Any, example: dict[str, Any] | None) -> None:
        """`source` is a config, or a module that building.copy_to_meta() returned."""
        self._config = source if isinstance(source, Mapping) else None
        is_user_built = self._config is None
        module = source if is_user_built else building.from_config(source)
        self._model = MetaModel(module, is_user_built=is_user_built)
        self._eager_model: MetaModel | None = None
        self._shape_cache: dict[object, InferredOutputs] = {}
        self._cannot_skip_layers = False
        self._skipper: LayerSkipper  # of the trace that is running
        self._trial_assumptions: list[str] = []
        # Samples come either from the user's example or from a SampleMaker.
        self._example: Sample | None = None
        self._sample_maker: SampleMaker | None = None
        self._media = _Media(Sample({}), 0)
        self._media_format = 0  # the index of the candidate that the model accepted
        self._largest_media: dict[int, _Media] = {}  # by seq_len
        if not self._model.parameters:
            raise Untraceable("it has no parameters to train")
        if example is not None:
            _first_success(candidate_samples(example), self._try_example)
        else:
            self._sample_maker = SampleMaker(self._model.hf_model)
            candidates = self._sample_maker.media_candidates()
            try:
                _first_success(list(enumerate(candidates or [Sample({})])), self._try_media)
            except Exception as error:
                if not candidates:
                    raise
                # Text alone might run, but would leave out the vision or audio tower's memory.
                raise SyntheticSampleFailed(candidates[0].assumptions[0]) from error

    def _try_example(self, sample: Sample) -> None:
        self._example = sample
        self._run_trial(_TRIAL_SETTINGS)

    def _try_media(self, numbered_candidate: tuple[int, Sample]) -> None:
        self._media_format, media = numbered_candidate
        self._media = _Media(media, self._count_placeholders(media))
        # A plain language model needs no trial, and some accept only certain lengths.
        if media.inputs or not parameters.predicts_tokens(self._model.hf_model):
            self._run_trial(_TRIAL_SETTINGS._replace(seq_len=self._trial_length()))

    def _trial_length(self) -> int:
        limit, _ = parameters.position_limits(self._model.hf_model)
        return self._media.placeholders + min(_TRIAL_TOKENS, limit or _TRIAL_TOKENS)

    def _count_placeholders(self, media: Sample) -> int:
        """Runs the vision or audio tower. The text needs one token for each feature it returns."""
        assert self._sample_maker
        hf_model, is_image = self._model.hf_model, "pixel_values" in media.inputs
        token = self._sample_maker.image_token if is_image else self._sample_maker.audio_token
        if token is None or not media.inputs or "aspect_ratio_ids" in media.inputs:
            return 0
        with self._tracing(self._model, _TRIAL_SETTINGS, every_layer=False) as recorder:
            batch = make_batch(media, 1, torch.float32, recorder.track)
            method = "get_image_features" if is_image else "get_audio_features"
            owner = hf_model if hasattr(hf_model, method) else hf_model.base_model
            features = getattr(owner, method)(**batch)
            features = tensors_in(getattr(features, "pooler_output", None)) or tensors_in(features)
            width = hf_model.get_input_embeddings().weight.shape[-1]
            if getattr(hf_model, "multi_modal_projector", None) is not None:
                width = features[0].shape[-1]  # Llama 4 projects them to the text's width later.
            return int(sum(tensor.numel() for tensor in features) // width)

    def _run_trial(self, settings: PassSettings) -> None:
        """Raises if the model rejects the current sample. Also finds which assumptions apply."""
        sample = self._make_sample(settings.seq_len, self._media, padded=True)

        def trial(settings: PassSettings) -> None:
            model, generators = self._model, randomness.PrivateGenerators()
            dtype = dtype_of(settings.weight_itemsize)
            with (
                generators.used_by_this_thread(),
                self._tracing(model, settings, every_layer=False) as recorder,
                _autocast(model, settings, recorder),
            ):
                output = model.module(**make_batch(sample, _TRIAL_BATCH, dtype, recorder.track))
                loss = find_loss(output)
                outputs = output_tensors(output) if loss is None else [loss]
                applies = {
                    assumptions.NO_LOSS: loss is None,
                    assumptions.UNUSED_WEIGHTS: assumptions.has_unused_weights(
                        model, outputs, recorder.timeline
                    ),
                    assumptions.RANDOM_NUMBERS: generators.draws > 0,
                }
            self._trial_assumptions = [text for text in applies if applies[text]]

        precisions = [settings]
        if self._model.is_user_built:  # It may run only under autocast, or only in 16 bits.
            precisions.append(settings._replace(autocast=True))
            precisions.append(settings._replace(weight_itemsize=2, trainable_itemsize=2))
        _first_success(precisions, lambda s: self._with_buffer_fallback(lambda: trial(s)))

    def _with_buffer_fallback(self, trace: Callable[[], _Value]) -> _Value:
        """Runs a trace. If that fails, runs it again with the buffers in their original dtypes."""
        model = self._model

        def attempt(keep_buffer_dtypes: bool) -> _Value:
            model.keep_buffer_dtypes = keep_buffer_dtypes
            return trace()

        has_float_buffers = any(buffer.is_floating_point() for buffer in model.module.buffers())
        choices = [False, True] if model.is_user_built and has_float_buffers else [False]
        return _first_success(choices, attempt)

    def sample(self, seq_len: int | None, *, padded: bool) -> Sample:
        """Returns a sample, with the largest image that the processor could fit in `seq_len`."""
        media = self._media
        if seq_len and media.placeholders:
            if seq_len not in self._largest_media:
                self._largest_media[seq_len] = self._find_largest_media(seq_len - MIN_TEXT_TOKENS)
            media = self._largest_media[seq_len]
        return self._make_sample(seq_len, media, padded=padded)

    def _find_largest_media(self, max_tokens: int) -> _Media:
        assert self._sample_maker
        area_factor = max_tokens / self._media.placeholders
        while area_factor > 1:
            media = self._sample_maker.media_candidates(area_factor)[self._media_format]
            placeholders = self._count_placeholders(media)
            if placeholders <= max_tokens:
                return _Media(media, placeholders)
            area_factor *= min(max_tokens / placeholders, _IMAGE_SHRINK_FACTOR)
        return self._media

    def _make_sample(self, seq_len: int | None, media: _Media, *, padded: bool) -> Sample:
        if self._example:
            return with_padding(self._example, self._model.hf_model) if padded else self._example
        assert self._sample_maker
        return self._sample_maker.sample(*media, seq_len or 1, padded=padded)

    def describe(self) -> dict[str, Any]:
        """Returns the attributes of this model's description.Model."""
        model, hf_model = self._model, self._model.hf_model
        summary = type(model.module).__name__
        if count := len(model.layers):
            summary += f" with {count} {'layer' if count == 1 else 'layers'}"
        implementations = attention.supported_implementations(
            hf_model, is_user_built=model.is_user_built
        )
        attributes: dict[str, Any] = {
            "summary": summary,
            "has_torch_rnn": assumptions.has_torch_rnn(self._model),
            "assumptions": tuple(self._assumptions(has_sdpa="sdpa" in implementations)),
            "blocks": parameters.group_into_blocks(list(model.layers), model.layer_parameters),
            "outer": model.outer_parameters,
            "needs_seq_len": bool(self._sample_maker and self._sample_maker.needs_seq_len),
            "task": parameters.peft_task_of(hf_model)[0],
            "can_checkpoint": bool(
                hf_model is not None and hf_model.supports_gradient_checkpointing
            ),
            "grouped_keys": any(attention.has_grouped_keys(config) for config, _ in model.configs),
            "attn_implementations": implementations,
            "experts_per_token": parameters.experts_per_token(c for c, _ in model.configs),
        }
        if hf_model is not None and attributes["needs_seq_len"]:
            limits = parameters.position_limits(hf_model)
            attributes["max_positions"], attributes["trained_positions"] = limits
        return attributes

    def _assumptions(self, *, has_sdpa: bool) -> Iterator[str]:
        length = self._trial_length() if self._sample_maker else None
        yield from self._make_sample(length, self._media, padded=True).assumptions
        if self._config is not None:
            yield from assumptions.about_config(self._config, self._model)
        yield from self._trial_assumptions
        yield from assumptions.about_modules(self._model)
        if not has_sdpa:
            is_by_choice = self._model.hf_model._supports_sdpa
            reason = "it was built with that" if is_by_choice else "it has no SDPA"
            yield f"attention is the model's own eager code, as {reason}"

    def training(self, settings: PassSettings, micro_batch: int, every_layer: bool) -> Trace:
        trace = functools.partial(self._trace_training, settings, micro_batch)
        return _fullest(self._trace_with_each_bias(trace, every_layer), settings, micro_batch)

    def inference(self, settings: PassSettings, batch: int, every_layer: bool) -> Trace:
        trace = functools.partial(self._trace_inference, settings, batch)
        return _fullest(self._trace_with_each_bias(trace, every_layer), settings, batch)

    def generation(
        self, settings: PassSettings, batch: int, new_tokens: int, every_layer: bool = False
    ) -> Trace:
        """Returns the last pass of a generation whose prompt has `settings.seq_len` tokens."""
        trace = functools.partial(self._trace_generation, settings, batch, new_tokens)
        return _fullest(self._trace_with_each_bias(trace, every_layer), settings, batch)

    def decoder_stack(self, itemsize: int) -> DecoderStack:
        """Looks at the cache after short prompts of text."""
        model = self._model
        settings = PassSettings(
            weight_itemsize=itemsize, attention_mask=False, dropout="off", device="cpu"
        )

        def snapshot_at(length: int) -> list[LayerCache]:
            prompt, generator = text_prompt(length), Generator(model.hf_model)
            with (
                self._tracing(model, settings, every_layer=True, training=False) as recorder,
                torch.no_grad(),
            ):
                generator.next_logits(make_batch(prompt, 1, dtype_of(itemsize), recorder.track))
                return caches.snapshot(model.hf_model, generator.cache)

        return caches.decoder_stack(model, caches.layer_caches(snapshot_at))

    def _trace_with_each_bias(
        self, trace: Callable[[bool], _Value], every_layer: bool
    ) -> list[_Value]:
        """Calls `trace(every_layer)` once, or once for each bias if the model draws at random."""
        results, errors, draws = [], [], 0

        def attempt(bias: randomness.Bias) -> _Value:
            nonlocal draws
            generators = randomness.PrivateGenerators(bias)
            try:
                with generators.used_by_this_thread():
                    return trace(every_layer or self._cannot_skip_layers or draws > 0)
            except _CannotSkipLayers:
                self._cannot_skip_layers = True
            finally:
                draws += generators.draws
            return attempt(bias)

        for bias in randomness.BIASES:
            try:
                results.append(self._with_buffer_fallback(functools.partial(attempt, bias)))
            except Exception as error:  # With one bias, for example, a model may drop every layer.
                errors.append(error)
            if not draws:
                break
        if not results:
            raise errors[0]
        return results

    def _model_for(self, settings: PassSettings) -> MetaModel:
        if settings.attn_implementation != "eager" or self._config is None:
            return self._model
        # Older models choose their attention's class when they are built, so build another.
        self._eager_model = self._eager_model or MetaModel(
            building.from_config(self._config, eager_attention=True), is_user_built=False
        )
        return self._eager_model

    def _sample_for(self, settings: PassSettings) -> Sample:
        if self._example and settings.seq_len:
            check_length(self._example, settings.seq_len)
        return self.sample(settings.seq_len, padded=settings.attention_mask)

    def _trace_inference(self, settings: PassSettings, size: int, every_layer: bool) -> Trace:
        model, sample = self._model_for(settings), self._sample_for(settings)
        with (
            self._tracing(model, settings, every_layer=every_layer, training=False) as recorder,
            torch.no_grad(),
        ):
            batch = make_batch(sample, size, dtype_of(settings.weight_itemsize), recorder.track)
            with _autocast(model, settings, recorder):
                output = run_forward(model, batch)
                if find_loss(output) is None:
                    cross_entropy([t for t in output_tensors(output) if t.is_floating_point()])
            if settings.autocast:
                convert_outputs_to_float32(output)
            if not every_layer and recorder.timeline.must_retrace_reused_layers():
                raise _CannotSkipLayers
            return Trace(recorder.timeline.moments(len(model.layers), size))

    def _trace_generation(
        self, settings: PassSettings, size: int, new_tokens: int, every_layer: bool
    ) -> Trace:
        model = self._model_for(settings)
        assert settings.seq_len
        if (
            self._media.placeholders
            and self._media.placeholders + MIN_TEXT_TOKENS > settings.seq_len
        ):
            # A prompt that has no room for an image can still be text.
            no_media = _Media(Sample({}), 0)
            prompt = self._make_sample(settings.seq_len, no_media, padded=settings.attention_mask)
        else:
            prompt = self._sample_for(settings)
        samples = inputs_of_each_pass(prompt, new_tokens)
        dtype = dtype_of(settings.weight_itemsize)
        with (
            self._tracing(model, settings, every_layer=every_layer, training=False) as recorder,
            torch.no_grad(),
        ):
            generator = Generator(model.hf_model)
            for sample in samples:
                start = recorder.timeline.now
                with _autocast(model, settings, recorder):
                    logits = generator.next_logits(make_batch(sample, size, dtype, recorder.track))
                if settings.autocast:  # accelerate converts them.
                    logits.float()
                del logits
                if sample is samples[0] and recorder.timeline.must_retrace_reused_layers():
                    raise _CannotSkipLayers
                self._skipper.start_next_pass()
            return Trace(recorder.timeline.moments(len(model.layers), size, since=start))

    def _trace_training(self, settings: PassSettings, size: int, every_layer: bool) -> Trace:
        model, sample = self._model_for(settings), self._sample_for(settings)
        with self._tracing(model, settings, every_layer=every_layer) as recorder:
            timeline = recorder.timeline
            batch = make_batch(sample, size, dtype_of(settings.weight_itemsize), recorder.track)
            # Whatever `output` refers to after this block stays alive during backward.
            with _autocast(model, settings, recorder):
                output = run_forward(model, batch)
                loss = find_loss(output)
                if loss is None:
                    loss = substitute_loss(output)
                elif not settings.keep_logits:
                    del output
                elif settings.autocast:
                    output = convert_outputs_to_float32(output)
            if not every_layer and timeline.must_retrace_reused_layers():
                raise _CannotSkipLayers
            if not loss.requires_grad:
                raise Untraceable("its loss depends on no trained parameter")
            timeline.backward_start = timeline.now
            torch_private.run_backward(loss)
            if timeline.template_kept_recomputed_tensor():
                raise _CannotSkipLayers
            layers = len(model.layers)
            kept = timeline.kept_for_backward(layers, size) if settings.loss == "tiled" else None
            return Trace(timeline.moments(layers, size), kept, recorder.work.total())

    @contextlib.contextmanager
    def _tracing(
        self, model: MetaModel, settings: PassSettings, *, every_layer: bool, training: bool = True
    ) -> Iterator[Recorder]:
        """Prepares the model for these settings, turns on the modes, and undoes it all on exit."""
        recorder = Recorder(self._shape_cache, settings.device)
        with (
            model.restored_afterwards(),
            attention.use_planned_implementation(
                model.configs, settings, is_user_built=model.is_user_built
            ),
        ):
            model.install_trace_tensors(settings, recorder)
            model.set_use_cache(training=training)
            model.set_checkpointing(settings.checkpointing)
            if settings.uses_liger:
                liger.apply(model.hf_model, model.modules, settings, training=training)
            if settings.loss == "tiled":
                trl_loss.apply(model.hf_model, settings)
            elif (head := parameters.lm_head_of(model.module)) is not None:
                head.register_forward_pre_hook(
                    lambda *_: setattr(recorder.timeline, "vocabulary", head.out_features)
                )
            kinds: list[object] = [
                None
                if every_layer or kind is None
                else (kind, *(parameter.is_adapted_by(settings.lora) for parameter in layer))
                for kind, layer in zip(model.layer_kinds, model.layer_parameters, strict=True)
            ]
            # Evaluation keeps so little that the small error from skipping layers would matter.
            self._skipper = LayerSkipper(recorder.timeline, skip_only_slow=not training)
            self._skipper.wrap(list(model.layers.values()), kinds)
            with (
                recorder.active(),
                recorder.work.active(),
                GpuKernelMode(settings, recorder.autocast),
            ):
                model.set_dropout(settings.dropout)
                yield recorder


def _first_success(choices: list[Any], attempt: Callable[[Any], _Value]) -> _Value:
    """Tries each choice in turn. If all fail, raises the most informative of the errors."""
    errors = []
    for choice in choices:
        try:
            return attempt(choice)
        except Exception as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, Untraceable)), errors[0])


def _fullest(traces: list[Trace], settings: PassSettings, batch: int) -> Trace:
    trace = max(traces, key=lambda t: PassProfile(t.moments, input_bytes=0).peak_bytes(batch))
    if settings.loss != "tiled":
        return trace
    return trace._replace(moments=trl_loss.with_tile_rows(trace.moments, settings, batch))


def _autocast(
    model: MetaModel, settings: PassSettings, recorder: Recorder
) -> contextlib.AbstractContextManager[None]:
    if not settings.autocast:
        return contextlib.nullcontext()
    # transformers turns autocast off for its tensors' own device, but other code may write "cuda".
    follow_cuda = settings.device == "cuda" and model.hf_model is None
    return recorder.autocast.enabled(follow_cuda=follow_cuda)
