"""How far a config lets a model's positions go."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_LENGTH_KEY = re.compile(r"positions?($|_embeddings$)|seq(uence)?_len|context_length|n_ctx")
_LARGEST = 1 << 40


class Positions(NamedTuple):
    """A model's lengths in tokens. Each is None if the config does not give it.

    Attributes:
        stated: Its max_position_embeddings.
        with_yarn: The length to which its YaRN scaling extends it, if that is longer.
        scaled: `stated` times any factor by which its rotary embedding is scaled.
    """

    stated: int | None = None
    with_yarn: int | None = None
    scaled: int | None = None


def read_positions(config: Mapping[str, Any], trained_positions: int | None) -> Positions:
    """`trained_positions` may be a default of transformers', which only a nested config means."""
    text_config = config.get("text_config")
    is_nested = isinstance(text_config, Mapping) and bool(text_config)
    if not trained_positions or not (is_nested or any(map(_LENGTH_KEY.search, map(str, config)))):
        return Positions()
    own: Any = text_config if is_nested else config
    rope = own.get("rope_parameters") or own.get("rope_scaling")
    rope = rope.get("full_attention", rope) if isinstance(rope, Mapping) else {}
    rope = rope if isinstance(rope, Mapping) else {}
    kind, factor = rope.get("rope_type") or rope.get("type"), _size(rope.get("factor")) or 1
    if kind == "yarn":
        original = _size(rope.get("original_max_position_embeddings")) or trained_positions
        extended = max(int(original * factor), trained_positions)
        return Positions(trained_positions, extended, extended)
    factor = factor if kind in ("linear", "dynamic") else 1
    return Positions(trained_positions, None, int(trained_positions * factor))


def _size(value: object) -> float | None:
    return value if isinstance(value, int | float) and 1 <= value <= _LARGEST else None
