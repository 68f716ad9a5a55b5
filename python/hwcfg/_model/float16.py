"""Recognizes the model families whose forward pass overflows in float16.

They were trained in bfloat16, and their hidden states grow past 65,504, so loss scaling cannot
help. For Gemma 3 see huggingface/transformers#36822, and for T5 1.1 and its descendants, #23918.
"""

from collections.abc import Mapping

_GEMMA_3_PREFIXES = ("gemma3", "shieldgemma2", "t5gemma2")
_T5_DESCENDANTS = ("mt5", "umt5", "longt5", "pix2struct", "switch_transformers")
_MAX_CONFIG_DEPTH = 4


def overflowing_family(config: Mapping[str, object], depth: int = 0) -> str | None:
    """Returns the name of such a family, if this config or one nested in it belongs to one."""
    model_type = str(config.get("model_type")).strip().lower()
    if model_type.startswith(_GEMMA_3_PREFIXES):
        return "Gemma 3"
    # Flan-T5, ByT5 and UL2 have the same model type as the original T5, but a gated MLP.
    is_gated = config.get("is_gated_act") or "gated" in str(config.get("feed_forward_proj")).lower()
    if model_type in _T5_DESCENDANTS or (model_type == "t5" and is_gated):
        return "T5 1.1 and its descendants"
    if depth < _MAX_CONFIG_DEPTH:
        for nested in config.values():
            if isinstance(nested, dict) and (family := overflowing_family(nested, depth + 1)):
                return family
    return None
