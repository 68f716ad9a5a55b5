"""From what a user calls a model to its description, by a formula or by a trace."""

import numbers
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, get_args

from hwcfg._base import no_fork
from hwcfg._base.arguments import finite_number, one_of
from hwcfg._model.adapter import (
    AdapterConfig,
    BadAdapter,
    lora_defaults,
    with_adapters_head,
)
from hwcfg._model.description import Model
from hwcfg._model.float16 import overflowing_family
from hwcfg._model.formulas import (
    BadConfig,
    Decoder,
    NoFormula,
    read_shape,
    typical_decoder,
)
from hwcfg._model.formulas.config import read_task
from hwcfg._model.recipe import Quantization

Method = Literal["auto", "formula", "trace"]
METHODS: tuple[Method, ...] = get_args(Method)

_SIZE = r"(?ia)\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([KMBT]?)\s*"
_BILLIONS = {"K": 1e-6, "M": 1e-3, "B": 1, "": 1, "T": 1e3}
_TOWER_KEYS = ("vision_config", "audio_config")
_TRACE_ADVICE = "tracing it needs torch and transformers: pip install 'hwcfg[trace]'"
_SIZE_ADVICE = "For a rough figure, give the size in billions of parameters instead, such as 7"


def describe(model: object, method: object = "auto", example: object = None) -> Model:
    """`model`, `method` and `example` are as for estimate_memory()."""
    chosen = one_of("method", method, METHODS)
    if example is not None and not isinstance(example, Mapping):
        raise TypeError(
            f"example must be a dict of one sample's inputs, not {type(example).__name__}"
        )
    if example is not None and chosen == "formula":
        raise ValueError("example contradicts method='formula': only a trace can run it")

    if (billions := _size(model)) is not None:
        if chosen == "trace" or example is not None:
            asked = "method='trace'" if example is None else "example"
            raise ValueError(f"{asked} needs a config or a module, and model is only a size")
        return typical_decoder(billions)
    # Another thread may be halfway through importing torch.
    module_class = getattr(sys.modules.get("torch.nn.modules.module"), "Module", ())
    if isinstance(model, module_class):
        if chosen != "formula":
            return _from_module(model, example)
        if not hasattr(model, "config"):
            raise ValueError("method='formula' needs a config, and model is a module without one")
        model = model.config
    source, config, adapter = _config(model)
    if adapter is not None:
        config = with_adapters_head(config, adapter)
    try:
        stored = _quantization(config)
        description = _from_config(_unquantized(config), chosen, example)
        if adapter is not None:
            description.recipe_defaults = lora_defaults(adapter, description)
            if description.task in ("SEQ_CLS", "TOKEN_CLS"):
                description.assumptions += ("the head has as many labels as the base config says",)
    except (BadConfig, NoFormula) as cause:
        raise ValueError(f"{source}: {cause}. {_SIZE_ADVICE}") from None
    except BadAdapter as cause:
        advice = "For plain LoRA, give its base model and a lora_rank"
        raise ValueError(f"the adapter {model} cannot be planned: {cause}. {advice}") from None
    description.quantization, description.quant_storage_dtype, description.dequantize = stored
    if description.quantization:
        description.recipe_defaults = {
            **description.recipe_defaults,
            "quantization": description.quantization,
        }
    if description.dequantize:
        description.assumptions += ("the MXFP4 weights are unpacked, as only so are they trained",)
    description.model_type = str(config.get("model_type")).strip().lower()
    description.overflows_float16 = overflowing_family(config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    description.stored_dtype = str(dtype).removeprefix("torch.") if dtype else None
    return description


def _from_module(module: Any, example: Mapping[str, object] | None) -> Model:
    description = _trace(module, example)
    elements: Counter[str] = Counter()
    for weight in module.parameters():
        if weight.is_floating_point() and not weight.is_meta:
            elements[str(weight.dtype).removeprefix("torch.")] += weight.numel()
    description.loaded_dtype = max(elements, key=elements.__getitem__, default=None)
    found = (vars(part).get("config") for part in module.modules())
    distinct = {id(config): config for config in found if hasattr(config, "model_type")}
    configs = [vars(config) | {"model_type": config.model_type} for config in distinct.values()]
    description.model_type = configs[0]["model_type"] if configs else None
    description.overflows_float16 = next(filter(None, map(overflowing_family, configs)), None)
    return description


def _size(model: object) -> float | None:
    if isinstance(model, numbers.Real):
        return finite_number("model", model)
    if (
        isinstance(model, str)
        and (size := re.fullmatch(_SIZE, model))
        and not os.path.exists(model)
    ):
        return finite_number("model", float(size[1]) * _BILLIONS[size[2].upper()])
    return None


def _config(model: object) -> tuple[str, Mapping[str, object], AdapterConfig | None]:
    """What to call it, the config, and the config of the saved adapter that led to it."""
    if isinstance(model, str | os.PathLike):
        with no_fork:  # json takes longer to import than a plan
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


def _from_config(
    config: Mapping[str, object], method: Method, example: Mapping[str, object] | None
) -> Model:
    if method == "trace" or example is not None:
        return _trace(config, example)
    other_head = read_task(config) is None
    towers = any(config.get(key) for key in _TOWER_KEYS)
    if method == "auto" and (other_head or towers) and _can_trace():
        return _trace(config, None)
    try:
        decoder = Decoder(read_shape(config))
    except NoFormula as cause:
        if method == "formula":
            raise NoFormula(f"{cause}, so method='formula' cannot describe it") from None
        if not _can_trace():
            raise NoFormula(f"{cause}, and {_TRACE_ADVICE}") from None
        return _trace(config, None)
    if towers and method == "auto":
        raise NoFormula(
            f"no formula covers its vision or audio tower, and {_TRACE_ADVICE}. "
            "method='formula' plans the language model alone"
        )
    if config.get("text_config"):
        decoder.summary += ", the language model only"
    if towers:
        decoder.assumptions += ("the vision or audio tower is left out; a trace counts it",)
    if other_head:
        decoder.assumptions += ("the head is taken for a causal language model's",)
    return decoder


def _can_trace() -> bool:
    with no_fork:
        from hwcfg._model import tracing

        return tracing.available()


def _trace(model: object, example: Mapping[str, object] | None) -> Model:
    with no_fork:
        from hwcfg._model import tracing

    return tracing.trace_model(model, example)


def _unquantized(config: Mapping[str, object]) -> dict[str, object]:
    return {
        key: _unquantized(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def _quantization(config: Mapping[str, object]) -> tuple[Quantization | None, str | None, bool]:
    """The config's own packing, the type that holds it, and whether it is undone for training."""
    given, text_config = config.get("quantization_config"), config.get("text_config")
    if not given and isinstance(text_config, Mapping):
        given = text_config.get("quantization_config")
    if not given:
        return None, None, False
    if hasattr(given, "to_dict"):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        raise BadConfig(f"'quantization_config' must be an object, not {type(given).__name__}")
    kind = given.get("quant_method") or "bitsandbytes"
    if kind == "mxfp4":
        return None, None, True
    if kind != "bitsandbytes" or not (given.get("load_in_4bit") or given.get("_load_in_4bit")):
        named = f"quant_method {str(kind)[:40]!r}" if kind != "bitsandbytes" else "another format"
        raise BadConfig(
            f"'quantization_config' asks for {named}, and only MXFP4 and bitsandbytes' 4-bit "
            "formats can be planned; use the unquantized model's config, or one without that key"
        )
    skipped = given.get("llm_int8_skip_modules") or []
    if skipped not in ([], ["lm_head"]):
        raise BadConfig(
            "'quantization_config' leaves modules unpacked with 'llm_int8_skip_modules', which "
            "cannot be planned; use the unquantized model's config, or one without that key"
        )
    storage = str(given.get("bnb_4bit_quant_storage") or "uint8").removeprefix("torch.")
    # FP4 is stored as NF4 is.
    return "nf4-double" if given.get("bnb_4bit_use_double_quant") else "nf4", storage, False
