"""How far a config lets a model's positions go."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_LENGTH_KEY = re.compile(r"positions?($|_embeddings$)|seq(uence)?_len|context_length|n_ctx")
_LARGEST = 1 << 40


class Positions(NamedTuple):
    """A model's lengths in tokens. Each is None if the config does not give it.

    Attributes:
        limit: Its max_position_embeddings, times any linear or dynamic scaling that extends it.
        with_yarn: The length to which its YaRN scaling extends it, if it has that.
        rotary_rows: The positions for which vLLM computes the rotary embedding in advance.
    """

    limit: int | None = None
    with_yarn: int | None = None
    rotary_rows: int | None = None


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config's `text_config` if it has one, and otherwise the config itself."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) and nested else config


def read_positions(config: Mapping[str, Any], trained_positions: int | None) -> Positions:
    """`trained_positions` may be a default of transformers', which only a nested config means."""
    own = language_config(config)
    is_nested = own is not config
    if not trained_positions or not (is_nested or any(map(_LENGTH_KEY.search, map(str, config)))):
        return Positions()
    rope = own.get("rope_parameters") or own.get("rope_scaling")
    rope = rope.get("full_attention", rope) if isinstance(rope, Mapping) else {}
    rope = rope if isinstance(rope, Mapping) else {}
    kind, factor = rope.get("rope_type") or rope.get("type"), _size(rope.get("factor")) or 1
    if kind == "yarn":
        original = _size(rope.get("original_max_position_embeddings")) or trained_positions
        extended = max(int(original * factor), trained_positions)
        return Positions(trained_positions, extended, extended)
    scaled = int(trained_positions * factor) if kind in ("linear", "dynamic") else trained_positions
    is_scaled_already = "gemma3" in str(config.get("model_type"))
    return Positions(trained_positions if is_scaled_already else scaled, None, scaled)


def _size(value: object) -> float | None:
    return value if isinstance(value, int | float) and 1 <= value <= _LARGEST else None
