"""Values from a stored report, in which any key may be missing or of another type."""

from collections.abc import Mapping
from typing import Any


def value_at(data: object, *path: str) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def number_at(data: object, *path: str) -> float | None:
    """None unless it is above zero and of a size that a machine could have."""
    value = value_at(data, *path)
    usable = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e18
    return float(value) if usable else None
