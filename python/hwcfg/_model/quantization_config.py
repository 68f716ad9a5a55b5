"""Reads the `quantization_config` of a checkpoint that is already quantized."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hwcfg._model.formulas import BadConfig
from hwcfg._model.recipe import Quantization

# Each block of weights has a float32 scale. Double quantization stores those as bytes.
NF4_WEIGHTS_PER_SCALE, NF4_SCALES_PER_NESTED_SCALE = 64, 256
_ADVICE = "use the unquantized model's config, or one without that key"


class StoredQuantization(NamedTuple):
    """How a checkpoint's weights are quantized. The defaults describe one that is not.

    Attributes:
        format: The 4-bit format of bitsandbytes that the weights stay in during training.
        storage_dtype: The type of the tensors that hold those 4-bit weights.
        is_mxfp4: Whether the weights are MXFP4, which has to be dequantized to be trained.
    """

    format: Quantization | None = None
    storage_dtype: str | None = None
    is_mxfp4: bool = False


def quantization_settings(config: Mapping[str, object]) -> Mapping[str, Any]:
    """Returns the `quantization_config` of a config or of its `text_config`, which may be empty."""
    settings, text_config = config.get("quantization_config"), config.get("text_config")
    if not settings and isinstance(text_config, Mapping):
        settings = text_config.get("quantization_config")
    if not settings:
        return {}
    if hasattr(settings, "to_dict"):
        settings = settings.to_dict()
    if not isinstance(settings, Mapping):
        raise BadConfig(f"'quantization_config' must be an object, not {type(settings).__name__}")
    return settings


def loads_in_bits(settings: Mapping[str, Any], bits: int) -> bool:
    """Reads bitsandbytes' `load_in_4bit` or `load_in_8bit`, which has two spellings."""
    return bool(settings.get(f"load_in_{bits}bit") or settings.get(f"_load_in_{bits}bit"))


def read_quantization(config: Mapping[str, object]) -> StoredQuantization:
    """Raises BadConfig if the checkpoint's format cannot be trained."""
    if not (settings := quantization_settings(config)):
        return StoredQuantization()
    method = settings.get("quant_method") or "bitsandbytes"
    if method == "mxfp4":
        return StoredQuantization(is_mxfp4=True)
    if method != "bitsandbytes":
        raise _unsupported(f"quant_method {str(method)[:40]!r}")
    if not loads_in_bits(settings, 4):
        raise _unsupported("another format")
    if (settings.get("llm_int8_skip_modules") or []) not in ([], ["lm_head"]):
        raise BadConfig(
            "'quantization_config' leaves the modules in 'llm_int8_skip_modules' unquantized, "
            f"which cannot be planned; {_ADVICE}"
        )
    # bnb_4bit_quant_type does not matter, because FP4 takes the same memory as NF4.
    return StoredQuantization(
        format="nf4-double" if settings.get("bnb_4bit_use_double_quant") else "nf4",
        storage_dtype=str(settings.get("bnb_4bit_quant_storage") or "uint8").removeprefix("torch."),
    )


def _unsupported(what: str) -> BadConfig:
    return BadConfig(
        f"'quantization_config' asks for {what}, and only MXFP4 and bitsandbytes' 4-bit formats "
        f"can be planned; {_ADVICE}"
    )


def without_quantization(config: Mapping[str, object]) -> dict[str, object]:
    """Returns a copy of the config in which neither it nor its `text_config` is quantized."""
    copy = dict(config)
    copy.pop("quantization_config", None)
    if isinstance(text_config := copy.get("text_config"), Mapping):
        copy["text_config"] = without_quantization(text_config)
    return copy
