"""The model that is traced, and the replacement of its parameters and buffers by TraceTensors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hwcfg._model.description import FLOAT32, Dropout, Parameter, PassSettings
from hwcfg._model.tracing import adapters, attention, parameters, torch_private, user_patches
from hwcfg._model.tracing.building import is_compiled
from hwcfg._model.tracing.layers import find_layers, layer_signature
from hwcfg._model.tracing.recorder import Recorder
from hwcfg._model.tracing.tensor import constant_tensor, map_tensors, tensors_in, unknown_tensor

# These collect tensors from inside every layer, which a skipped layer would not provide.
_COLLECTING_OPTIONS = ("output_router_logits", "output_attentions", "output_hidden_states")
# Configs often leave these for the tokenizer to fill in. Their values change no shape.
_REQUIRED_TOKEN_IDS = ("pad_token_id", "decoder_start_token_id")
_COPIES_OF_TRAINED_WEIGHT = 4  # the weight, its gradient and AdamW's two moments


def dtype_of(itemsize: int) -> torch.dtype:
    """bfloat16 also represents float16, which saves the same tensors but has fewer CPU kernels."""
    return torch.float32 if itemsize == FLOAT32 else torch.bfloat16


class MetaModel:
    """A module on the meta device, with what every trace needs to know about it.

    Attributes:
        module: The module.
        is_user_built: Whether it is a copy of the user's module, rather than built from a config.
            The user has then chosen its dtypes, its attention and whether it uses a KV cache.
        hf_model: The transformers model that the module is or wraps, or None.
        configs: Each config in the module, with the transformers model that it is for.
        layers: The layers, by name.
        layer_kinds: For each layer, a number that identical layers share, or None if the layer
            must not be skipped.
        layer_parameters, outer_parameters: The parameters of each layer, and all the others.
        keep_buffer_dtypes: Set this to stop buffers from being converted with the weights.
    """

    def __init__(self, module: nn.Module, *, is_user_built: bool) -> None:
        self.module, self.is_user_built = module.train(), is_user_built
        self.modules = list(module.modules())
        self.is_compiled = any(map(is_compiled, self.modules))
        self.hf_model = parameters.hf_model_of(module)
        self.configs = attention.configs_of(self.modules)
        self.parameters = parameters.describe_parameters(module)
        self.layers = find_layers(module)
        self.layer_parameters, self.outer_parameters = parameters.split_by_layer(
            [parameter.description for parameter in self.parameters], list(self.layers)
        )
        self.layer_kinds = [
            hash(layer_signature(layer)) if self._can_skip(layer, own_parameters) else None
            for layer, own_parameters in zip(
                self.layers.values(), self.layer_parameters, strict=True
            )
        ]
        self.keep_buffer_dtypes = False
        self.uses_cache = bool(getattr(getattr(self.hf_model, "config", None), "use_cache", False))
        for config, _ in self.configs:
            for name in _REQUIRED_TOKEN_IDS:
                if getattr(config, name, None) is None:
                    setattr(config, name, 0)
            if hasattr(config, "apply_spec_augment"):  # SpecAugment draws from NumPy's generator.
                config.apply_spec_augment = False

    def _can_skip(self, layer: nn.Module, layer_parameters: list[Parameter]) -> bool:
        """Only transformers' unpatched layers qualify, as other code may treat each differently."""
        return (
            type(layer).__module__.startswith("transformers.")
            and not any(getattr(c, n, False) for c, _ in self.configs for n in _COLLECTING_OPTIONS)
            and not any(parameter.tied for parameter in layer_parameters)
            and not any(map(user_patches.runs_user_code, layer.modules()))
        )

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """Gives each module a temporary copy of its attributes, which a trace is free to change."""
        originals = [vars(module) for module in self.modules]
        for module, attributes in zip(self.modules, originals, strict=True):
            copied = {
                k: v.copy() if isinstance(v, dict | list) else v for k, v in attributes.items()
            }
            object.__setattr__(module, "__dict__", copied)
        try:
            yield
        finally:
            for module, attributes in zip(self.modules, originals, strict=True):
                object.__setattr__(module, "__dict__", attributes)

    def install_trace_tensors(self, settings: PassSettings, recorder: Recorder) -> None:
        """Replaces the parameters and buffers by TraceTensors, and adds LoRA and quantization."""
        float32_names = getattr(self.hf_model, "_keep_in_fp32_modules_strict", None) or ()
        original_dtypes = {parameter.dtype for parameter in self.module.parameters()}
        # If a model has both 16-bit and float32 weights, as under peft, the float32 ones stay so.
        has_16_bit_weights = bool(original_dtypes & {torch.float16, torch.bfloat16})
        planned_dtype, extra_bytes = dtype_of(settings.weight_itemsize), 0
        replacements: dict[int, Any] = {}  # by the original's id, so that tied tensors stay tied
        for module, name, parameter in self.parameters:
            own_parameters = torch_private.own_parameters(module)
            original = own_parameters[name]
            is_trained = not parameter.frozen and parameter.is_trained_with(settings.lora)
            # peft trains a copy of a whole module, which is tied to nothing.
            key = id(parameter) if settings.lora and is_trained else id(original)
            if key not in replacements:
                dtype = planned_dtype if original.is_floating_point() else original.dtype
                if original.dtype == torch.float32 and (
                    has_16_bit_weights
                    or any(part in f"{parameter.module}.{name}" for part in float32_names)
                ):
                    dtype = torch.float32
                replacements[key] = _make_weight(original.shape, dtype, is_trained)
                excess = max(dtype.itemsize - settings.weight_itemsize, 0) * original.numel()
                extra_bytes += excess * (_COPIES_OF_TRAINED_WEIGHT if is_trained else 1)
            own_parameters[name] = replacements[key]
            _add_quantization_and_lora(module, name, parameter, settings)
        if settings.lora:
            recorder.gradient_itemsize = settings.trainable_itemsize
        # hwcfg._cost counts every parameter in the planned dtype, so what wider ones add goes here.
        recorder.timeline.allocate_permanent(extra_bytes)
        self._install_buffers(original_dtypes, planned_dtype, replacements, recorder)

    def _install_buffers(
        self,
        weight_dtypes: set[torch.dtype],
        planned_dtype: torch.dtype,
        replacements: dict[int, Any],
        recorder: Recorder,
    ) -> None:
        """Replaces the registered buffers, and any other tensor that is a module's attribute.

        They keep their dtypes unless the weights have to be converted to the planned one. The
        user's `module.to(dtype)` then converts the registered buffers too, but no other tensor.
        """
        is_converted = not (planned_dtype in weight_dtypes or self.keep_buffer_dtypes)
        # A trace uses bfloat16 to represent float16, so a float16 model is not being converted.
        is_float16 = torch.float16 in weight_dtypes and planned_dtype == torch.bfloat16

        def replace(original: torch.Tensor, *, is_registered: bool) -> Any:
            if id(original) not in replacements:
                dtype = original.dtype
                if is_float16:
                    dtype = planned_dtype if dtype == torch.float16 else dtype
                elif is_converted and (is_registered or not self.is_user_built):
                    dtype = planned_dtype
                replacements[id(original)] = _make_buffer(original, dtype, recorder)
            return replacements[id(original)]

        for module in self.modules:
            attributes = vars(module)
            for name, value in attributes.items():
                if name != torch_private.PARAMETERS_KEY and tensors_in(value):
                    is_registered = name == torch_private.BUFFERS_KEY
                    attributes[name] = map_tensors(
                        functools.partial(replace, is_registered=is_registered),
                        dict(value) if is_registered else value,
                    )

    def set_use_cache(self, *, training: bool) -> None:
        """Trainer turns the KV cache off in the outermost config, but a user's own loop may not."""
        if self.hf_model is not None:
            self.hf_model.config.use_cache = self.uses_cache and self.is_user_built and training

    def set_dropout(self, dropout: Dropout) -> None:
        if dropout == "off":
            self.module.eval()
        elif dropout == "modules-off":
            for module in self.modules:
                if isinstance(module, nn.Dropout):
                    module.p = 0

    def set_checkpointing(self, enabled: bool) -> None:
        hf_model = self.hf_model
        if enabled:
            enable = getattr(hf_model, "activation_checkpointing_enable", None)
            # Restoring the random state for the recomputation would affect all threads.
            options = {"use_reentrant": False, "preserve_rng_state": False}
            (enable or hf_model.gradient_checkpointing_enable)(options)
        elif hf_model is not None:
            for module in self.modules:
                if vars(module).get("gradient_checkpointing"):
                    vars(module)["gradient_checkpointing"] = False


def _make_weight(shape: Any, dtype: torch.dtype, is_trained: bool) -> Any:
    """A trained weight starts with a .grad, so that the recorder sees backward add to it."""
    weight = unknown_tensor(shape, dtype)
    torch_private.mark_as_parameter(weight)
    weight.storage_.is_weight = True
    if is_trained:
        weight.requires_grad_()
        weight.grad = gradient = unknown_tensor(shape, dtype)
        gradient.storage_.is_gradient = True
    return weight


def _make_buffer(original: torch.Tensor, dtype: torch.dtype, recorder: Recorder) -> Any:
    if original.is_floating_point():
        buffer = recorder.track(unknown_tensor(original.shape, dtype))
    else:
        buffer = recorder.track(constant_tensor(original))
    buffer.storage_.is_weight, buffer.storage_.allocation.kind = True, "buffers"
    return buffer


def _add_quantization_and_lora(
    module: nn.Module, name: str, parameter: Parameter, settings: PassSettings
) -> None:
    is_quantized, lora = settings.quantized and parameter.role == "linear", settings.lora
    if is_quantized:
        compute_dtype = dtype_of(settings.compute_itemsize)
        module.forward = adapters.quantized_linear(parameter.shape[0], compute_dtype)
    if lora and parameter.is_adapted_by(lora):
        lora_a, lora_b = (
            _make_weight(shape, dtype_of(settings.trainable_itemsize), is_trained=True)
            for shape in parameter.adapter_shapes(lora.rank)
        )
        if parameter.lora_names:
            module.forward = adapters.lora_on_parameter(module, name, lora_a, lora_b)
        else:
            module.forward = adapters.lora_linear(
                module.forward, lora_a, lora_b, lora.dropout, is_quantized=is_quantized
            )
