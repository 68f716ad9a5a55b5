"""Turns the `model` that a user passes into a description, by a formula or by a trace."""

import numbers
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, get_args

from hwcfg._base import no_fork
from hwcfg._base.arguments import finite_number, one_of
from hwcfg._model.adapter import AdapterConfig, BadAdapter, lora_defaults, with_adapter_head
from hwcfg._model.description import Model
from hwcfg._model.float16 import overflowing_family
from hwcfg._model.formulas import (
    BadConfig,
    Decoder,
    NoFormula,
    read_shape,
    read_task,
    typical_decoder,
)
from hwcfg._model.quantization_config import (
    StoredQuantization,
    read_quantization,
    without_quantization,
)

Method = Literal["auto", "formula", "trace"]
METHODS: tuple[Method, ...] = get_args(Method)

_SIZE_PATTERN = r"(?ia)\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([KMBT]?)\s*"  # such as "1.3B"
_BILLIONS_BY_SUFFIX = {"K": 1e-6, "M": 1e-3, "B": 1, "": 1, "T": 1e3}
_TOWER_KEYS = ("vision_config", "audio_config")
_TRACE_ADVICE = "tracing it needs torch and transformers: pip install 'hwcfg[trace]'"
_SIZE_ADVICE = "For a rough figure, give the size in billions of parameters instead, such as 7"


def describe(
    model: object, method: object = "auto", example: object = None, *, to_train: bool = True
) -> Model:
    """Returns the description of a model. The first arguments are those of estimate_memory().

    Unless it is `to_train`, the config's quantization is left for the caller to read.
    """
    valid_method = one_of("method", method, METHODS)
    if example is not None and not isinstance(example, Mapping):
        raise TypeError(
            f"example must be a dict of one sample's inputs, not {type(example).__name__}"
        )
    if example is not None and valid_method == "formula":
        raise ValueError("example contradicts method='formula': only a trace can run it")

    if (billions := _parse_billions(model)) is not None:
        if valid_method == "trace" or example is not None:
            argument = "method='trace'" if example is None else "example"
            raise ValueError(f"{argument} needs a config or a module, and model is only a size")
        return typical_decoder(billions)
    if is_torch_module(model):
        if valid_method != "formula":
            return _describe_module(model, example)
        if not hasattr(model, "config"):
            raise ValueError("method='formula' needs a config, and model is a module without one")
        model = model.config

    source_name, config, adapter = _load_config(model)
    try:
        return _describe_config(config, adapter, valid_method, example, to_train=to_train)
    except (BadConfig, NoFormula) as cause:
        raise ValueError(f"{source_name}: {cause}. {_SIZE_ADVICE}") from None
    except BadAdapter as cause:
        advice = "To plan plain LoRA instead, give its base model and a lora_rank"
        raise ValueError(f"the adapter {model} cannot be planned: {cause}. {advice}") from None


def _parse_billions(model: object) -> float | None:
    """Returns the billions of parameters, if `model` is a size such as 7 or "125M"."""
    if isinstance(model, numbers.Real):
        return finite_number("model", model)
    if (
        isinstance(model, str)
        and (size := re.fullmatch(_SIZE_PATTERN, model))
        and not os.path.exists(model)
    ):
        return finite_number("model", float(size[1]) * _BILLIONS_BY_SUFFIX[size[2].upper()])
    return None


def is_torch_module(model: object) -> bool:
    """Never imports torch, and is safe while another thread is halfway through importing it."""
    module_class = getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)
    return module_class is not None and isinstance(model, module_class)


def _describe_module(module: Any, example: Mapping[str, object] | None) -> Model:
    description = _trace(module, example)
    description.has_adapters = hasattr(module, "peft_config")
    elements_by_dtype: Counter[str] = Counter()
    for weight in module.parameters():
        if weight.is_floating_point() and not weight.is_meta:
            elements_by_dtype[str(weight.dtype).removeprefix("torch.")] += weight.numel()
    if elements_by_dtype:
        description.loaded_dtype = elements_by_dtype.most_common(1)[0][0]

    # The module may wrap one or more transformers models. The outermost one comes first.
    configs: dict[int, dict[str, Any]] = {}
    for submodule in module.modules():
        config: Any = vars(submodule).get("config")
        if hasattr(config, "model_type") and id(config) not in configs:
            configs[id(config)] = vars(config) | {"model_type": config.model_type}
    description.config = next(iter(configs.values()), {})
    description.model_type = description.config.get("model_type")
    families = map(overflowing_family, configs.values())
    description.overflows_float16 = next(filter(None, families), None)
    return description


def _load_config(model: object) -> tuple[str, Mapping[str, object], AdapterConfig | None]:
    """Returns a name for error messages, the model's config, and a saved adapter's config."""
    if isinstance(model, str | os.PathLike):
        with no_fork:  # This is imported late because importing json takes longer than a plan.
            from hwcfg._model import hub

        return hub.read_config(model)
    if not isinstance(model, Mapping) and hasattr(model, "to_dict"):
        model = model.to_dict()
    if not isinstance(model, Mapping):
        raise TypeError(
            "model must be a config (a dict, a config.json, its folder or an object with "
            f"to_dict()), a hub name, a torch module or a size, not {type(model).__name__}"
        )
    return "model config", model, None


def _describe_config(
    config: Mapping[str, object],
    adapter: AdapterConfig | None,
    method: Method,
    example: Mapping[str, object] | None,
    *,
    to_train: bool,
) -> Model:
    """Describes the architecture, and adds what the config and adapter say about the checkpoint."""
    if adapter is not None:
        config = with_adapter_head(config, adapter)
    quantization = read_quantization(config) if to_train else StoredQuantization()
    description = _describe_architecture(without_quantization(config), method, example)

    recipe_defaults = {}
    if adapter is not None:
        recipe_defaults = lora_defaults(adapter, description)
        if description.task in ("SEQ_CLS", "TOKEN_CLS"):
            description.assumptions += (
                "the classifier has the number of labels in the base model's config",
            )
    if quantization.format:
        recipe_defaults["quantization"] = quantization.format
    if quantization.is_mxfp4:
        description.assumptions += ("the MXFP4 weights are dequantized, as training requires",)
    description.config = config
    description.recipe_defaults = recipe_defaults
    description.has_adapters = adapter is not None
    description.quantization = quantization.format
    description.quant_storage_dtype = quantization.storage_dtype
    description.dequantize = quantization.is_mxfp4
    description.model_type = str(config.get("model_type")).strip().lower()
    description.overflows_float16 = overflowing_family(config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    description.stored_dtype = str(dtype).removeprefix("torch.") if dtype else None
    return description


def _describe_architecture(
    config: Mapping[str, object], method: Method, example: Mapping[str, object] | None
) -> Model:
    """Chooses between a formula and a trace. "auto" takes the formula if it covers the model."""
    if method == "trace" or example is not None:
        return _trace(config, example)
    has_unknown_head = read_task(config) is None
    has_tower = any(config.get(key) for key in _TOWER_KEYS)
    if method == "auto" and (has_unknown_head or has_tower) and _can_trace():
        return _trace(config, None)
    try:
        decoder = Decoder(read_shape(config))
    except NoFormula as cause:
        if method == "formula":
            raise NoFormula(f"{cause}, so method='formula' cannot describe it") from None
        if not _can_trace():
            raise NoFormula(f"{cause}, and {_TRACE_ADVICE}") from None
        return _trace(config, None)
    if has_tower and method == "auto":
        raise NoFormula(
            f"no formula covers its vision or audio tower, and {_TRACE_ADVICE}. "
            "method='formula' plans the language model alone"
        )
    if config.get("text_config"):
        decoder.summary += ", the language model only"
        decoder.has_module_names = False
    if has_tower:
        decoder.assumptions += ("the vision or audio tower is left out; a trace counts it",)
    if has_unknown_head:
        decoder.assumptions += ("the model is assumed to have a causal language model's head",)
    return decoder


def _can_trace() -> bool:
    with no_fork:
        from hwcfg._model import tracing

        return tracing.available()


def _trace(model: object, example: Mapping[str, object] | None) -> Model:
    with no_fork:
        from hwcfg._model import tracing

    return tracing.trace_model(model, example)
