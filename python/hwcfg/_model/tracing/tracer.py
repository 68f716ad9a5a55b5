"""Runs a module's training or evaluation passes on weightless tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import functional

from hwcfg._model.description import Moment, PassSettings
from hwcfg._model.tracing import (
    assumptions,
    attention,
    building,
    chance,
    liger,
    parameters,
)
from hwcfg._model.tracing.example import check_length, readings_of, with_padding
from hwcfg._model.tracing.inputs import TEXT_BESIDE_MEDIA, Inputs, Sample, batch_of
from hwcfg._model.tracing.kernels import Kernels
from hwcfg._model.tracing.layers import Layers
from hwcfg._model.tracing.results import Results
from hwcfg._model.tracing.subject import Subject, dtype_of
from hwcfg._model.tracing.tape import Tape
from hwcfg._model.tracing.weightless import SampleFailed, Untraceable, tensors_in

_Value = TypeVar("_Value")
_PROBE = PassSettings()
_PROBE_TOKENS = 64
_SMALLER_IMAGE = 0.95


class NeedsEveryLayer(Exception):
    """No layer can stand for another.

    One that runs twice shares its casts and gradients. One that stores a tensor on itself holds
    on to its rerun under checkpointing.
    """


class Tracer:
    """`source` is a config, or a module that building.copy_of() made."""

    def __init__(self, source: Any, example: dict[str, Any] | None) -> None:
        self._config = source if isinstance(source, Mapping) else None
        is_built = self._config is None
        module = source if is_built else building.from_config(source)
        self._subject = Subject(module, is_built=is_built)
        self._eager: Subject | None = None
        self._inferred: dict[object, Results] = {}
        self._example: Sample | None = None
        self._inputs: Inputs | None = None
        self._form, self._media, self._placeholders = 0, Sample({}), 0
        self._largest_media: dict[int, tuple[Sample, int]] = {}  # by seq_len
        self._needs_every_layer = False
        self._probed: list[str] = []  # the assumptions that a trial pass has shown to apply
        model = self._subject.pretrained
        if not self._subject.parameters:
            raise Untraceable("it has no parameters to train")
        if example is not None:
            _first_that_runs(readings_of(example), self._try_example)
        else:
            self._inputs = Inputs(model)
            media = self._inputs.media()
            try:
                _first_that_runs(list(enumerate(media or [Sample({})])), self._try_media)
            except Exception as error:
                if not media:
                    raise
                # Text alone might run, but would leave out all that the tower keeps.
                raise SampleFailed(media[0].assumptions[0]) from error

    def _try_example(self, sample: Sample) -> None:
        self._example = sample
        self._probe(_PROBE)

    def _try_media(self, numbered: tuple[int, Sample]) -> None:
        self._form, media = numbered
        self._media, self._placeholders = media, self._count_placeholders(media)
        # A plain language model needs no trial, and some take only certain lengths.
        if media.inputs or not parameters.predicts_tokens(self._subject.pretrained):
            self._probe(_PROBE._replace(seq_len=self._probe_length()))

    def _probe_length(self) -> int:
        limit, _ = parameters.positions_of(self._subject.pretrained)
        return self._placeholders + min(_PROBE_TOKENS, limit or _PROBE_TOKENS)

    def _count_placeholders(self, media: Sample) -> int:
        """The tokens that stand for an image or a sound: as many as the tower gives features."""
        assert self._inputs
        model, is_image = self._subject.pretrained, "pixel_values" in media.inputs
        token = self._inputs.image_token if is_image else self._inputs.audio_token
        if token is None or not media.inputs or "aspect_ratio_ids" in media.inputs:
            return 0
        with self._running(self._subject, _PROBE, whole=False) as tape:
            batch = batch_of(media, 1, torch.float32, tape.counted)
            name = "get_image_features" if is_image else "get_audio_features"
            features = getattr(model if hasattr(model, name) else model.base_model, name)(**batch)
            features = tensors_in(getattr(features, "pooler_output", None)) or tensors_in(features)
            projector = getattr(model, "multi_modal_projector", None)
            width = model.get_input_embeddings().weight.shape[-1]
            if features[0].shape[-1] != width and projector is not None:  # Llama 4 projects later
                width = features[0].shape[-1]
            return int(sum(tensor.numel() for tensor in features) // width)

    def _probe(self, run: PassSettings) -> None:
        """Whatever fails in float32 may yet run under autocast, or in the module's own 16 bits."""
        sample = self._sample(run.seq_len, self._media, self._placeholders, padded=True)

        def trial(run: PassSettings) -> None:
            subject, generators = self._subject, chance.Generators()
            with (
                generators.in_this_thread(),
                self._running(subject, run, whole=False) as tape,
                _autocast(subject, run, tape),
            ):
                output = subject.module(
                    **batch_of(sample, 2, dtype_of(run.weight_itemsize), tape.counted)
                )
                loss = _own_loss(output)
                results = _results(output) if loss is None else [loss]
                found = {
                    assumptions.NO_LOSS: loss is None,
                    assumptions.UNREACHED: assumptions.leaves_weights_unreached(
                        subject, results, tape.timeline
                    ),
                    assumptions.DRAWS: generators.draws > 0,
                }
            self._probed = [words for words, applies in found.items() if applies]

        others = [
            run._replace(autocast=True),
            run._replace(weight_itemsize=2, trainable_itemsize=2),
        ]
        runs = [run, *others] if self._subject.is_built else [run]
        _first_that_runs(runs, lambda run: self._with_either_buffers(lambda: trial(run)))

    def _with_either_buffers(self, trace: Callable[[], _Value]) -> _Value:
        """A module that fails once its buffers are converted with its weights has to keep them."""
        subject = self._subject

        def attempt(keeps: bool) -> _Value:
            subject.keeps_buffer_types = keeps
            return trace()

        has_floats = any(buffer.is_floating_point() for buffer in subject.module.buffers())
        choices = [False, True] if subject.is_built and has_floats else [False]
        return _first_that_runs(choices, attempt)

    def sample(self, seq_len: int | None, *, padded: bool) -> Sample:
        """With the largest image that the model's processor could put among so many tokens."""
        media = self._media, self._placeholders
        if seq_len and self._placeholders:
            if seq_len not in self._largest_media:
                self._largest_media[seq_len] = self._enlarged(seq_len - TEXT_BESIDE_MEDIA)
            media = self._largest_media[seq_len]
        return self._sample(seq_len, *media, padded=padded)

    def _enlarged(self, tokens: int) -> tuple[Sample, int]:
        assert self._inputs
        growth = tokens / self._placeholders
        while growth > 1:
            media = self._inputs.media(growth)[self._form]
            placeholders = self._count_placeholders(media)
            if placeholders <= tokens:
                return media, placeholders
            growth *= min(tokens / placeholders, _SMALLER_IMAGE)
        return self._media, self._placeholders

    def _sample(
        self, seq_len: int | None, media: Sample, placeholders: int, *, padded: bool
    ) -> Sample:
        if self._example:
            model = self._subject.pretrained
            return with_padding(self._example, model) if padded else self._example
        assert self._inputs
        return self._inputs.sample(media, placeholders, seq_len or 1, padded=padded)

    def describe(self) -> dict[str, Any]:
        """The attributes of a Model."""
        subject, model = self._subject, self._subject.pretrained
        layers = len(subject.layers)
        summary = type(subject.module).__name__
        summary += f" with {layers} layer{'s' * (layers != 1)}" if layers else ""
        length = self._probe_length() if self._inputs else None
        said = list(self._sample(length, self._media, self._placeholders, padded=True).assumptions)
        if self._config is not None:
            said += assumptions.of_config(self._config, subject)
        said += [*self._probed, *assumptions.of_modules(subject)]
        facts: dict[str, Any] = {
            "summary": summary,
            "blocks": parameters.blocks_of(list(subject.layers), subject.of_layers),
            "outer": subject.outer,
            "needs_seq_len": bool(self._inputs and self._inputs.needs_seq_len),
            "task": parameters.task_of(model)[0],
            "can_checkpoint": bool(model is not None and model.supports_gradient_checkpointing),
            "grouped_keys": any(attention.groups_keys(config) for config, _ in subject.configs),
            "attn_implementations": attention.implementations(model, is_built=self._config is None),
        }
        if model is not None and facts["needs_seq_len"]:
            facts["max_positions"], facts["trained_positions"] = parameters.positions_of(model)
        if "sdpa" not in facts["attn_implementations"]:
            why = "it was built with that" if model._supports_sdpa else "it has no SDPA"
            said.append(f"attention is the model's own eager code, as {why}")
        return facts | {"assumptions": tuple(said)}

    def moments(self, run: PassSettings, micro_batch: int, whole: bool = False) -> list[Moment]:
        """`whole` traces every layer."""

        def peak(moments: list[Moment]) -> int:
            return max(micro_batch * (m.activations + m.logits) + m.buffers for m in moments)

        return max(self._traces(self._moments, run, micro_batch, whole), key=peak)

    def evaluation_bytes(self, run: PassSettings, batch: int, whole: bool = False) -> int:
        run = run._replace(checkpointing=False, lora=run.lora and run.lora._replace(dropout=0.0))
        return max(self._traces(self._evaluation_bytes, run, batch, whole))

    def _traces(
        self,
        trace: Callable[[PassSettings, int, bool], _Value],
        run: PassSettings,
        batch: int,
        whole: bool,
    ) -> list[_Value]:
        """One, or one for each lean where the model draws from Python's or NumPy's generator."""
        results, errors, draws = [], [], 0

        def once(lean: chance.Lean) -> _Value:
            nonlocal draws
            generators = chance.Generators(lean)
            try:
                with generators.in_this_thread():
                    return trace(run, batch, whole or self._needs_every_layer or draws > 0)
            except NeedsEveryLayer:
                self._needs_every_layer = True
            finally:
                draws += generators.draws
            return once(lean)

        for lean in chance.LEANS:
            try:
                results.append(self._with_either_buffers(functools.partial(once, lean)))
            except Exception as error:  # as where every layer is skipped
                errors.append(error)
            if not draws:
                break
        if not results:
            raise errors[0]
        return results

    def _subject_for(self, run: PassSettings) -> Subject:
        if run.attn_implementation != "eager" or self._config is None:
            return self._subject
        # Older models choose their attention's class as they are built.
        self._eager = self._eager or Subject(
            building.from_config(self._config, eager=True), is_built=False
        )
        return self._eager

    def _sample_for(self, run: PassSettings) -> Sample:
        if self._example and run.seq_len:
            check_length(self._example, run.seq_len)
        return self.sample(run.seq_len, padded=run.attention_mask)

    def _evaluation_bytes(self, run: PassSettings, size: int, whole: bool) -> int:
        subject, sample = self._subject_for(run), self._sample_for(run)
        with self._running(subject, run, whole=whole, training=False) as tape, torch.no_grad():
            batch = batch_of(sample, size, dtype_of(run.weight_itemsize), tape.counted)
            with _autocast(subject, run, tape):
                output = subject.module(**batch)
                if _own_loss(output) is None:
                    _cross_entropy([t for t in _results(output) if t.is_floating_point()])
            if run.autocast:
                _in_float32(output)
            if not whole and tape.timeline.repeats_a_shortened_stack():
                raise NeedsEveryLayer
            return tape.timeline.peak()

    def _moments(self, run: PassSettings, micro_batch: int, whole: bool) -> list[Moment]:
        subject, sample = self._subject_for(run), self._sample_for(run)
        with self._running(subject, run, whole=whole) as tape:
            timeline = tape.timeline
            if (head := parameters.head_of(subject.module)) is not None:
                head.register_forward_pre_hook(
                    lambda *_: setattr(timeline, "vocabulary", head.out_features)
                )
            batch = batch_of(sample, micro_batch, dtype_of(run.weight_itemsize), tape.counted)
            with _autocast(subject, run, tape):
                try:
                    output = subject.module(**batch)
                except liger.LossReached as reached:
                    output = {"loss": reached.loss}
                loss = _own_loss(output)
                if loss is None:
                    loss = _stand_in_loss(output)
                elif not run.keep_logits:
                    del output
                elif run.autocast:
                    output = _in_float32(output)
            if not whole and timeline.repeats_a_shortened_stack():
                raise NeedsEveryLayer
            if not loss.requires_grad:
                raise Untraceable("its loss depends on no trained parameter")
            timeline.backward_start = timeline.now
            # backward() would leave the modes that recomputed layers need.
            torch.autograd.graph._engine_run_backward(
                (loss,),
                (torch.ones_like(loss),),
                False,
                False,
                (),
                allow_unreachable=True,
                accumulate_grad=True,
            )
            if timeline.outlives_backward():
                raise NeedsEveryLayer
            return timeline.moments(len(subject.layers), micro_batch)

    @contextlib.contextmanager
    def _running(
        self, subject: Subject, run: PassSettings, *, whole: bool, training: bool = True
    ) -> Iterator[Tape]:
        tape = Tape(self._inferred, run.device)
        with subject.lent(), attention.chosen(subject.configs, run, is_built=self._config is None):
            subject.dress(run, tape)
            subject.set_cache(training=training)
            subject.set_checkpointing(run.checkpointing)
            if run.loss != "plain":
                liger.apply(subject.pretrained, subject.modules, run, training=training)
            kinds: list[object] = [
                None if whole or kind is None else (kind, *(p.is_adapted_by(run.lora) for p in own))
                for kind, own in zip(subject.kinds, subject.of_layers, strict=True)
            ]
            # Evaluation keeps so little that what one layer leaves to the next is a large share.
            layers = Layers(tape.timeline, only_slow=not training)
            layers.watch(list(subject.layers.values()), kinds)
            with tape.active(), Kernels(run, tape.autocast):
                if not training:
                    subject.module.eval()
                yield tape


def _first_that_runs(choices: list[Any], attempt: Callable[[Any], _Value]) -> _Value:
    errors = []
    for choice in choices:
        try:
            return attempt(choice)
        except Exception as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, Untraceable)), errors[0])


def _own_loss(output: Any) -> Any:
    loss: Any
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output[0] if type(output) in (tuple, list) else output)
    return loss if torch.is_tensor(loss) and loss.numel() == 1 else None


def _autocast(
    subject: Subject, run: PassSettings, tape: Tape
) -> contextlib.AbstractContextManager[None]:
    if not run.autocast:
        return contextlib.nullcontext()
    # transformers' own code names its tensors' device.
    return tape.autocast.enabled(follow_cuda=run.device == "cuda" and subject.pretrained is None)


def _in_float32(output: Any) -> list[Any]:
    """Under autocast, accelerate hands the outputs back as float32 copies, and a cache as it is."""
    values = output.values() if isinstance(output, Mapping) else ()
    caches = [value for value in values if not tensors_in(value)]
    return [*caches, *(t.float() if t.is_floating_point() else t for t in tensors_in(output))]


def _results(output: Any) -> list[Any]:
    return tensors_in(vars(output) if hasattr(output, "__dataclass_fields__") else output)


def _stand_in_loss(output: Any) -> Any:
    """Cross-entropy keeps the most of the usual losses. The loop is taken to hold the output."""
    results = [tensor for tensor in _results(output) if tensor.requires_grad]
    if not results:
        raise Untraceable("its forward returns no tensor that depends on a trained parameter")
    return _cross_entropy(results)


def _cross_entropy(results: list[Any]) -> Any:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in results)
    return sum(functional.log_softmax(tensor.float(), -1).mean() for tensor in real)
