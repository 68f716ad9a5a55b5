"""The families whose forward pass overflows float16, so that scaling the loss cannot help.

They were trained in bfloat16, and their hidden states grow past 65,504. For Gemma 3 see
huggingface/transformers#36822, and for T5 1.1 and its descendants, #23918.
"""

from collections.abc import Mapping

_GEMMA_3 = ("gemma3", "shieldgemma2", "t5gemma2")  # the beginnings of their model types
_T5_DESCENDANTS = ("mt5", "umt5", "longt5", "pix2struct", "switch_transformers")
_DEEPEST_PART = 4


def overflowing_family(config: Mapping[str, object], depth: int = 0) -> str | None:
    """The family's name, if the model or a part of it, such as its language model, is of one."""
    kind = str(config.get("model_type")).strip().lower()
    if kind.startswith(_GEMMA_3):
        return "Gemma 3"
    # Flan-T5, ByT5 and UL2 share the first T5's model type, and differ from it by a gated MLP.
    gated = config.get("is_gated_act") or "gated" in str(config.get("feed_forward_proj")).lower()
    if kind in _T5_DESCENDANTS or (kind == "t5" and gated):
        return "T5 1.1 and its descendants"
    parts = config.values() if depth < _DEEPEST_PART else ()
    found = (overflowing_family(part, depth + 1) for part in parts if isinstance(part, dict))
    return next(filter(None, found), None)
