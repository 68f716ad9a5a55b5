"""Describes a model that is to generate text, with its weights as its checkpoint stores them."""

from typing import Any, NamedTuple

from hwcfg._model.decoder_stack import MOST_LAYERS
from hwcfg._model.description import Model
from hwcfg._model.formulas import BadConfig
from hwcfg._model.positions import Positions, read_positions
from hwcfg._model.quantization_config import quantization_settings
from hwcfg._model.sources import describe, is_torch_module
from hwcfg._model.weight_formats import WeightFormat, read_weight_format


class LanguageModel(NamedTuple):
    description: Model
    weight_format: WeightFormat | None
    positions: Positions

    @property
    def quant_method(self) -> str | None:
        return self.weight_format.method if self.weight_format else None


def describe_language_model(model: Any, method: object) -> LanguageModel:
    """Takes what describe() does. Raises ValueError for a model that does not continue a text."""
    if is_torch_module(model):
        if not hasattr(model, "generate"):
            raise ValueError(f"{type(model).__name__} has no generate(), so it cannot be planned")
        # Its config says how it is quantized, and needs no trace if a formula covers it.
        if type(model).__module__.startswith("transformers."):
            own = {"architectures": [type(model).__name__], "dtype": str(model.dtype)}
            model = model.config.to_dict() | own
    description = describe(model, method, to_train=False)
    if description.has_adapters:
        raise ValueError(
            "a model with adapters cannot be planned for inference; plan its base model, which "
            "is what remains once the adapters are merged into it"
        )
    if description.task != "CAUSAL_LM":
        raise ValueError(
            f"inference can be planned only for a causal language model, and {description.summary} "
            "is not one; load_model() takes any model with a device"
        )
    if description.layer_count > MOST_LAYERS:
        raise ValueError(f"the model has more layers than the limit of {MOST_LAYERS:,}")
    try:
        settings = quantization_settings(description.config)
        weight_format = read_weight_format(settings) if settings else None
    except BadConfig as cause:
        raise ValueError(f"{description.model_type}: {cause}") from None
    positions = read_positions(description.config, description.trained_positions)
    return LanguageModel(description, weight_format, positions)
