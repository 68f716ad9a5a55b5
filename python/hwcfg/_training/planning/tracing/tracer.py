"""Runs one forward and backward pass of a module on weightless tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hwcfg._training.planning.model import FLOAT32, Moment, Parameter, Pass
from hwcfg._training.planning.tracing import adapters, attention, building, liger, parameters
from hwcfg._training.planning.tracing.inputs import Inputs, Sample, batch_of, readings_of
from hwcfg._training.planning.tracing.kernels import Kernels
from hwcfg._training.planning.tracing.layers import Layers, find_layers, kind_of
from hwcfg._training.planning.tracing.results import Results
from hwcfg._training.planning.tracing.tape import Tape
from hwcfg._training.planning.tracing.weightless import Untraceable, constant, tensors_in, unknown

_PROBE = Pass(
    seq_len=None,
    weight=FLOAT32,
    trained=FLOAT32,
    autocast=False,
    checkpointing=False,
    lora_rank=0,
    lora_targets="all-linear",
    lora_dropout=0.0,
    packed=False,
    loss="plain",
    keep_logits=False,
    attention_mask=True,
    attn_implementation="sdpa",
    device="cuda",
    flash_sdpa=True,
)
_PROBE_TOKENS = 64
_NO_LOSS = (
    "it computes no loss of its own here, so only its output and that output's gradient are counted"
)


def _dtype(element: int) -> torch.dtype:
    """float16 would keep the same tensors, and the CPU has fewer kernels for it."""
    return torch.float32 if element == FLOAT32 else torch.bfloat16


class Subject:
    """A module on the meta device, with what every trace needs to know of it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module.train()
        self.pretrained = parameters.pretrained(module)
        self.modules = list(module.modules())
        self.parameters = parameters.by_role(module)
        self.layers = find_layers(module)
        described = [parameter for _, _, parameter in self.parameters]
        self.of_layers, self.outer = parameters.in_layers(described, list(self.layers))
        # Nothing is known of what other code does with its layers, so they are all traced.
        self.kinds = [
            hash(kind_of(layer))
            if type(layer).__module__.startswith("transformers.") and not any(p.tied for p in own)
            else None
            for layer, own in zip(self.layers.values(), self.of_layers, strict=True)
        ]
        self.configs = attention.configs_of(self.modules)
        for config, _ in self.configs:
            config.use_cache = False  # as Trainer sets it
            if hasattr(config, "apply_spec_augment"):  # it draws from NumPy's generator
                config.apply_spec_augment = False

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Undoes whatever a trace does to the modules."""
        originals = [vars(module) for module in self.modules]
        for module, fields in zip(self.modules, originals, strict=True):
            own = {k: v.copy() if isinstance(v, dict | list) else v for k, v in fields.items()}
            object.__setattr__(module, "__dict__", own)
        try:
            yield
        finally:
            for module, fields in zip(self.modules, originals, strict=True):
                object.__setattr__(module, "__dict__", fields)

    def dress(self, run: Pass, tape: Tape) -> None:
        """Gives the modules weightless parameters, buffers and adapters."""
        strict = tuple(getattr(self.pretrained, "_keep_in_fp32_modules_strict", None) or ())
        dtype, made = _dtype(run.weight), {}
        for module, name, parameter in self.parameters:
            original = module._parameters[name]
            if id(original) not in made:
                trained = not run.lora_rank or parameter.role == "classifier"
                wide = any(word in f"{parameter.module}.{name}" for word in strict)
                own = torch.float32 if wide else dtype
                own = own if original.is_floating_point() else original.dtype
                made[id(original)] = _weight(original.shape, own, trained and not parameter.frozen)
            module._parameters[name] = made[id(original)]
            _adapt(module, name, parameter, run)
        for module in self.modules:
            for holder in (module._buffers, vars(module)):
                for name, original in holder.items():
                    if isinstance(original, torch.Tensor):
                        if id(original) not in made:
                            made[id(original)] = _buffer(original, dtype, tape)
                        holder[name] = made[id(original)]


def _weight(shape: Any, dtype: torch.dtype, trained: bool) -> Any:
    weight = unknown(shape, dtype)
    weight._is_param = weight.storage_.is_weight = True
    if trained:
        weight.requires_grad_()
        weight.grad = gradient = unknown(shape, dtype)
        gradient.storage_.is_gradient = True
    return weight


def _buffer(original: torch.Tensor, dtype: torch.dtype, tape: Tape) -> Any:
    floating = original.is_floating_point()
    buffer = tape.counted(unknown(original.shape, dtype) if floating else constant(original))
    buffer.storage_.is_weight, buffer.storage_.allocation.kind = True, "buffers"
    return buffer


def _adapt(module: nn.Module, name: str, parameter: Parameter, run: Pass) -> None:
    is_packed = run.packed and parameter.role == "linear"
    if is_packed:
        module.forward = adapters.packed(parameter.shape[0], _dtype(run.compute))
    if run.adapts(parameter):
        shapes = parameter.adapter_shapes(run.lora_rank)
        down, up = (_weight(shape, _dtype(run.trained), True) for shape in shapes)
        if parameter.lora_names:
            module.forward = adapters.merged(module.forward, module._parameters, name, down, up)
        else:
            module.forward = adapters.adapted(
                module.forward, down, up, run.lora_dropout, is_packed=is_packed
            )


class Tracer:
    """`source` is a config, or a module that building.copy_of() made."""

    def __init__(self, source: Any, example: dict[str, Any] | None) -> None:
        self._config = source if isinstance(source, Mapping) else None
        self._subject = Subject(
            building.from_config(source) if self._config is not None else source
        )
        self._eager: Subject | None = None
        self._inferred: dict[object, Results] = {}
        self._example: Sample | None = None
        self._inputs: Inputs | None = None
        self._media, self._placeholders = Sample({}), 0
        self._has_loss = True
        model = self._subject.pretrained
        if not self._subject.parameters:
            raise Untraceable("it has no parameters to train")
        if example is not None:
            _first_that_runs(readings_of(example), self._try_example)
        else:
            self._inputs = inputs = Inputs(model)
            media = inputs.media()
            if inputs.reads_text and (not media or parameters.predicts_tokens(model)):
                untraced = "samples are text alone; give example to count images or sound"
                media.append(Sample({}, (untraced,) if media else ()))
            _first_that_runs(media, self._try_media)

    def _try_example(self, sample: Sample) -> None:
        self._example = sample
        self._probe(_PROBE)

    def _try_media(self, media: Sample) -> None:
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
            features = (model.get_image_features if is_image else model.get_audio_features)(**batch)
            features = tensors_in(getattr(features, "pooler_output", features))
            projector = getattr(model, "multi_modal_projector", None)
            width = model.get_input_embeddings().weight.shape[-1]
            if features[0].shape[-1] != width and projector is not None:  # Llama 4 projects later
                width = features[0].shape[-1]
            return int(sum(tensor.numel() for tensor in features) // width)

    def _probe(self, run: Pass) -> None:
        sample = self.sample(run.seq_len, padded=run.attention_mask)
        with self._running(self._subject, run, whole=False) as tape:
            batch = batch_of(sample, 2, torch.float32, tape.counted)
            self._has_loss = _own_loss(self._subject.module(**batch)) is not None

    def sample(self, seq_len: int | None, *, padded: bool) -> Sample:
        if self._example:
            return self._example
        assert self._inputs
        length = seq_len or 1
        return self._inputs.sample(self._media, self._placeholders, length, padded=padded)

    def describe(self) -> dict[str, Any]:
        """The attributes of a Model."""
        subject, model = self._subject, self._subject.pretrained
        layers = len(subject.layers)
        summary = type(subject.module).__name__
        summary += f" with {layers} layer{'s' * (layers != 1)}" if layers else ""
        length = self._probe_length() if self._inputs else None
        assumptions = list(self.sample(length, padded=True).assumptions)
        if self._config is not None and not self._config.get("architectures"):
            assumptions.append(f"the head is {type(model).__name__}'s, as the config names none")
        if not self._has_loss:
            assumptions.append(_NO_LOSS)
        classes = {type(module) for module in subject.modules}
        library = [c.__name__.lower() for c in classes if c.__module__.startswith("transformers.")]
        if any("expert" in name or "moe" in name for name in library):
            assumptions.append("tokens are routed evenly among the experts")
        if any(word in name for name in library for word in ("mamba", "deltanet", "mixer", "rwkv")):
            assumptions.append("recurrent layers run in torch, without optional kernel packages")
        facts: dict[str, Any] = {
            "summary": summary,
            "blocks": parameters.blocks_of(list(subject.layers), subject.of_layers),
            "outer": subject.outer,
            "needs_seq_len": bool(self._inputs and self._inputs.needs_seq_len),
            "task": parameters.task_of(model)[0],
            "can_checkpoint": bool(model is not None and model.supports_gradient_checkpointing),
            "attn_implementations": attention.implementations(model),
        }
        if model is not None and facts["needs_seq_len"]:
            facts["positions"], facts["trained_positions"] = parameters.positions_of(model)
        if "sdpa" not in facts["attn_implementations"]:
            assumptions.append("attention is the model's own eager code, as it has no SDPA")
        return facts | {"assumptions": tuple(assumptions)}

    def moments(self, run: Pass, micro_batch: int, whole: bool = False) -> list[Moment]:
        """`whole` traces every layer."""
        subject = self._subject
        if run.attn_implementation == "eager" and self._config is not None:
            # Older models choose their attention's class as they are built.
            subject = self._eager = self._eager or Subject(
                building.from_config(self._config, eager=True)
            )
        sample = self.sample(run.seq_len, padded=run.attention_mask)
        with self._running(subject, run, whole=whole) as tape:
            timeline = tape.timeline
            if (head := parameters.head_of(subject.module)) is not None:
                head.register_forward_pre_hook(
                    lambda *_: setattr(timeline, "vocabulary", head.out_features)
                )
            batch = batch_of(sample, micro_batch, _dtype(run.weight), tape.counted)
            with torch.autocast("cpu", torch.bfloat16, enabled=run.autocast):
                try:
                    output = subject.module(**batch)
                except liger.LossReached as reached:
                    output = {"loss": reached.loss}
                loss = _own_loss(output)
                if loss is None:
                    loss = _stand_in_loss(output)
                elif not run.keep_logits:
                    del output
                elif run.autocast:  # accelerate hands the outputs back in float32
                    output = [t.float() if t.is_floating_point() else t for t in tensors_in(output)]
            if not loss.requires_grad:
                raise Untraceable("its loss depends on no trained parameter")
            timeline.backward_start = timeline.now
            # Given a tensor, backward() would leave the modes that recomputed layers need.
            torch.autograd.backward(
                torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss)
            )
            return timeline.moments(len(subject.layers), micro_batch)

    @contextlib.contextmanager
    def _running(self, subject: Subject, run: Pass, *, whole: bool) -> Iterator[Tape]:
        tape = Tape(self._inferred, run.device)
        with subject.lent(), attention.chosen(subject.pretrained, subject.configs, run):
            subject.dress(run, tape)
            _set_checkpointing(subject, run.checkpointing)
            if run.loss != "plain":
                liger.apply(subject.pretrained, subject.modules, run)
            kinds: list[object] = [
                None if whole or kind is None else (kind, *map(run.adapts, own))
                for kind, own in zip(subject.kinds, subject.of_layers, strict=True)
            ]
            Layers(tape.timeline).watch(list(subject.layers.values()), kinds)
            with tape.active(), Kernels(run):
                yield tape


def _first_that_runs(samples: list[Sample], attempt: Callable[[Sample], None]) -> None:
    errors = []
    for sample in samples:
        try:
            return attempt(sample)
        except Exception as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, Untraceable)), errors[0])


def _set_checkpointing(subject: Subject, enabled: bool) -> None:
    model = subject.pretrained
    if enabled:
        enable = getattr(model, "activation_checkpointing_enable", None)
        # Replaying the random state would set it, for all threads.
        options = {"use_reentrant": False, "preserve_rng_state": False}
        (enable or model.gradient_checkpointing_enable)(options)
    elif model is not None:
        for module in subject.modules:
            if vars(module).get("gradient_checkpointing"):
                module.gradient_checkpointing = False


def _own_loss(output: Any) -> Any:
    loss: Any
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output[0] if type(output) in (tuple, list) else output)
    return loss if torch.is_tensor(loss) and loss.numel() == 1 else None


def _stand_in_loss(output: Any) -> Any:
    results = tensors_in(vars(output) if hasattr(output, "__dataclass_fields__") else output)
    results = [tensor for tensor in results if tensor.requires_grad]
    if not results:
        raise Untraceable("its forward returns no tensor that depends on a trained parameter")
    return sum(tensor.mean() for tensor in results)
