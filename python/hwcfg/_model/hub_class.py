"""Turns a repository's config.json into transformers' config and model class, without its code."""

import json
import os
import tempfile
from typing import Any

from hwcfg._model.hub_access import CONFIG

# With these keys, transformers would import a repository's code, or read an unchecked config.
_CODE_KEYS = ("auto_map", "custom_pipelines", "trust_remote_code", "configuration_files")
_OWN_CODE = (
    "hwcfg never runs a repository's code. If you trust it, use transformers' from_pretrained "
    "with trust_remote_code=True"
)


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    """Filters one JSON object of a config."""
    if "/" in str(fields.get("backbone")) and not fields.get("backbone_config"):
        raise ValueError("its 'backbone' is another repository, which may have code of its own")
    return {
        key: value
        for key, value in fields.items()
        # An attention or experts implementation with a slash names a repository of kernels.
        if key not in _CODE_KEYS and not ("_implementation" in key and "/" in str(value))
    }


def _check_is_built_in(fields: dict[str, Any]) -> None:
    import transformers

    version, model_type = f"transformers {transformers.__version__}", fields.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError("the key 'model_type' is missing, so this is not a transformers model")
    if model_type not in transformers.CONFIG_MAPPING:
        remedy = _OWN_CODE if "auto_map" in fields else "A newer release may have it"
        raise ValueError(f"{version} has no model_type {model_type[:80]!r}. {remedy}")
    # A built-in class in place of the repository's own could silently compute something else.
    names = fields.get("architectures")
    name = str(names[0] if isinstance(names, list) and names else names)
    if "auto_map" in fields and not hasattr(transformers, name):
        raise ValueError(f"{version} has no class {name[:80]!r}. {_OWN_CODE}")


def config_and_class(fields: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the config object, and the class that a plan describes. Raises ValueError."""
    import transformers

    from hwcfg._model.tracing import building
    from hwcfg._model.tracing.errors import Untraceable

    _check_is_built_in(fields)
    checked = json.loads(json.dumps(fields), object_hook=_without_code)
    # AutoConfig takes only a file, and corrects some published configs as it reads them.
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, CONFIG), "w", encoding="utf-8") as file:
            json.dump(checked, file)
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each config class validates its fields in its own way.
            raise ValueError(f"transformers rejects this config: {error}") from error
    try:
        model_class = building.find_model_class(config)
    except Untraceable as error:
        raise ValueError(str(error)) from None
    return building.configs_by_class(config).get(model_class.config_class, config), model_class
