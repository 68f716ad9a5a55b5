"""Reads what a transformers model has besides its weights, and refuses what cannot be loaded."""

import warnings
from typing import Any, NamedTuple

from hwcfg._base.user_files import read_json_object
from hwcfg._model import hub_class
from hwcfg._model.hub_access import ADAPTER_CONFIG, CONFIG, CONFIG_LIMIT_MIB
from hwcfg.device import _checkpoint
from hwcfg.device._folders import Folder, Location
from hwcfg.device._safetensors import quoted

_GENERATION_CONFIG = "generation_config.json"
# In transformers 5.27, the from_pretrained of these reads more than a config and a checkpoint.
_TYPES_WITH_OTHER_FILES = ("qwen2_5_omni", "timm_backbone")


class ModelFiles(NamedTuple):
    fields: dict[str, Any]  # of config.json
    model_class: Any
    config: Any
    generation_config: Any  # None if the model cannot generate
    checkpoint: Location  # not downloaded yet


def _read(folder: Folder, file: str) -> dict[str, Any]:
    return read_json_object(folder.fetch(file), limit_mib=CONFIG_LIMIT_MIB)


def _refuse_adapter(folder: Folder) -> None:
    """from_pretrained would apply the adapter, even if the folder also has a whole model."""
    if folder.has(ADAPTER_CONFIG):
        base = _read(folder, ADAPTER_CONFIG).get("base_model_name_or_path")
        raise ValueError(
            f"{folder.name}: has a saved adapter. Load its base model, {quoted(base)}, with "
            "load_model, and pass that to peft.PeftModel.from_pretrained with the adapter"
        )


def _check_supported(config: Any) -> None:
    quantization = getattr(config, "quantization_config", None)
    extra_files = getattr(type(config), "extra_files", ())
    if isinstance(quantization, dict) and quantization.get("quant_method") == "torchao":
        cause = "torchao's weights need the files' metadata"
    elif config.model_type in _TYPES_WITH_OTHER_FILES or extra_files:
        cause = f"a {config.model_type} model needs files besides its checkpoint"
    else:
        return
    raise ValueError(f"{cause}, so load it with transformers' from_pretrained")


def _checkpoint_file(folder: Folder, fields: dict[str, Any]) -> str:
    named = fields.get("transformers_weights")
    if named is None:
        return _checkpoint.find_in_folder(folder)
    return _checkpoint.name_within(folder, str(named), f"{folder.name}'s {CONFIG}")


def _generation_config(folder: Folder, fields: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    has_file = _GENERATION_CONFIG in folder.names()
    # Older checkpoints have their settings for generation in config.json.
    build = GenerationConfig.from_dict if has_file else GenerationConfig.from_model_config
    settings = _read(folder, _GENERATION_CONFIG) if has_file else fields
    try:
        return build(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.name}: invalid settings for generation: {error}") from None


def _dtype_in_index(location: Location) -> Any:
    if location.file is None or not _checkpoint.is_index(location.file):
        return None
    metadata = _checkpoint.read_index(location.folder.fetch(location.file)).get("metadata")
    return metadata.get("dtype") if isinstance(metadata, dict) else None


def read_model_files(location: Location) -> ModelFiles:
    """Fetches only JSON, so that a model that cannot be loaded costs no large download."""
    folder = location.folder
    _refuse_adapter(folder)
    fields = _read(folder, CONFIG) if folder.has(CONFIG) else {}
    checkpoint = Location(folder, location.file or _checkpoint_file(folder, fields))
    if not folder.has(CONFIG):
        raise FileNotFoundError(
            f"{folder.name}: has no {CONFIG}, which says what model to build. load_weights reads "
            "a checkpoint without one"
        )
    try:
        config, model_class = hub_class.config_and_class(fields)
        _check_supported(config)
    except ValueError as error:
        raise ValueError(f"{folder.name}: {CONFIG}: {error}") from None
    if model_class.__name__ not in (named := fields.get("architectures") or ()):
        given = f"names {quoted(named)} as" if named else "does not name"
        message = f"{CONFIG} {given} its architecture, and is loaded as {model_class.__name__}"
        warnings.warn(f"{folder.name}: {message}", stacklevel=3)
    config.dtype = config.dtype or _dtype_in_index(checkpoint)
    generation_config = _generation_config(folder, fields) if model_class.can_generate() else None
    return ModelFiles(fields, model_class, config, generation_config, checkpoint)
