"""The module that is traced, and its weightless parameters, buffers and adapters."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hwcfg._model.description import FLOAT32, Parameter, PassSettings
from hwcfg._model.tracing import adapters, attention, parameters, patches
from hwcfg._model.tracing.building import is_compiled
from hwcfg._model.tracing.layers import find_layers, kind_of
from hwcfg._model.tracing.tape import Tape
from hwcfg._model.tracing.weightless import constant, mapped, tensors_in, unknown

# These gather tensors from inside every layer, which a layer that is passed over would not give.
_GATHERING = ("output_router_logits", "output_attentions", "output_hidden_states")
# Configs often leave these to the tokenizer. Their values change no shape.
_SET_BEFORE_TRAINING = ("pad_token_id", "decoder_start_token_id")
_TRAINED_COPIES = 4  # the weight, its gradient and AdamW's two moments


def dtype_of(element: int) -> torch.dtype:
    """float16 would keep the same tensors, and the CPU has fewer kernels for it."""
    return torch.float32 if element == FLOAT32 else torch.bfloat16


class Subject:
    """A module on the meta device, with what every trace needs to know of it."""

    def __init__(self, module: nn.Module, *, is_built: bool) -> None:
        """`is_built` says that the user has built it, and so chosen its types and its cache."""
        self.module, self.is_built = module.train(), is_built
        self.keeps_buffer_types = False
        self.is_compiled = any(map(is_compiled, module.modules()))
        self.pretrained = parameters.pretrained(module)
        self.modules = list(module.modules())
        self.parameters = parameters.by_role(module)
        self.layers = find_layers(module)
        described = [parameter for _, _, parameter in self.parameters]
        self.of_layers, self.outer = parameters.in_layers(described, list(self.layers))
        self.configs = attention.configs_of(self.modules)
        gathers = any(getattr(c, name, False) for c, _ in self.configs for name in _GATHERING)
        # Nothing is known of what other code does with its layers, so they are all traced.
        self.kinds = [
            hash(kind_of(layer))
            if type(layer).__module__.startswith("transformers.")
            and not (gathers or any(p.tied for p in own))
            and not any(map(patches.is_patched, layer.modules()))
            else None
            for layer, own in zip(self.layers.values(), self.of_layers, strict=True)
        ]
        config = getattr(self.pretrained, "config", None)
        self.has_cache = bool(getattr(config, "use_cache", False))
        for config, _ in self.configs:
            for name in _SET_BEFORE_TRAINING:
                if getattr(config, name, None) is None:
                    setattr(config, name, 0)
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

    def dress(self, run: PassSettings, tape: Tape) -> None:
        """Gives the modules weightless parameters, buffers and adapters."""
        strict = tuple(getattr(self.pretrained, "_keep_in_fp32_modules_strict", None) or ())
        # Where only some weights have 16 bits, as under peft's adapters, the rest stay as they are.
        types = {parameter.dtype for parameter in self.module.parameters()}
        is_mixed = bool(types & {torch.float16, torch.bfloat16})
        dtype, wider_bytes = dtype_of(run.weight_itemsize), 0
        made: dict[int, Any] = {}
        for module, name, parameter in self.parameters:
            original: Any = module._parameters[name]
            if id(original) not in made:
                trained = not parameter.frozen and parameter.is_trained_with(run.lora)
                own = dtype if original.is_floating_point() else original.dtype
                if original.dtype == torch.float32 and (
                    is_mixed or any(word in f"{parameter.module}.{name}" for word in strict)
                ):
                    own = torch.float32
                made[id(original)] = _weight(original.shape, own, trained)
                more = max(own.itemsize - run.weight_itemsize, 0) * original.numel()
                wider_bytes += more * (_TRAINED_COPIES if trained else 1)
            module._parameters[name] = made[id(original)]
            _adapt(module, name, parameter, run)
        # A Step takes every parameter to be of the planned type.
        tape.timeline.hold(wider_bytes)

        self._dress_buffers(types, dtype, made, tape)

    def _dress_buffers(
        self, types: set[torch.dtype], planned: torch.dtype, made: dict[int, Any], tape: Tape
    ) -> None:
        """They keep their types, unless the run has to convert the weights, which are of `types`.

        `module.to(dtype)` then converts the registered buffers too, and no other tensor.
        """
        converts = not (planned in types or self.keeps_buffer_types)
        # A trace's bfloat16 stands for the weights' own float16, which needs no converting.
        is_half = torch.float16 in types and planned == torch.bfloat16

        def buffer(original: torch.Tensor, *, is_registered: bool) -> Any:
            if id(original) not in made:
                dtype = original.dtype
                if is_half:
                    dtype = planned if dtype == torch.float16 else dtype
                elif converts and (is_registered or not self.is_built):
                    dtype = planned
                made[id(original)] = _buffer(original, dtype, tape)
            return made[id(original)]

        for module in self.modules:
            fields = vars(module)
            for name, value in fields.items():
                if name != "_parameters" and tensors_in(value):
                    change = functools.partial(buffer, is_registered=name == "_buffers")
                    fields[name] = mapped(change, dict(value) if name == "_buffers" else value)

    def set_cache(self, *, training: bool) -> None:
        """Trainer turns it off in the outermost config, but a user's own loop may not."""
        if self.pretrained is not None:
            self.pretrained.config.use_cache = self.has_cache and self.is_built and training

    def set_checkpointing(self, enabled: bool) -> None:
        model = self.pretrained
        if enabled:
            enable = getattr(model, "activation_checkpointing_enable", None)
            # Replaying the random state would set it, for all threads.
            options = {"use_reentrant": False, "preserve_rng_state": False}
            (enable or model.gradient_checkpointing_enable)(options)
        elif model is not None:
            for module in self.modules:
                if vars(module).get("gradient_checkpointing"):
                    vars(module)["gradient_checkpointing"] = False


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


def _adapt(module: nn.Module, name: str, parameter: Parameter, run: PassSettings) -> None:
    is_packed = run.quantized and parameter.role == "linear"
    if is_packed:
        module.forward = adapters.packed(parameter.shape[0], dtype_of(run.compute_itemsize))
    if run.lora and parameter.is_adapted_by(run.lora):
        shapes = parameter.adapter_shapes(run.lora.rank)
        down, up = (_weight(shape, dtype_of(run.trainable_itemsize), True) for shape in shapes)
        if parameter.lora_names:
            module.forward = adapters.merged(module, name, down, up)
        else:
            module.forward = adapters.adapted(
                module.forward, down, up, run.lora.dropout, is_packed=is_packed
            )
