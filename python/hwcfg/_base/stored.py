"""Records from stored JSON, in which any key may be missing or of another type."""

from functools import cache
from typing import Any, TypeVar, cast, get_args

from hwcfg._base import Record

_R = TypeVar("_R", bound=Record)
_MOST_ITEMS = 4096


@cache
def _types(kind: type) -> dict[str, Any]:
    return {name: get_args(annotation)[0] for name, annotation in kind.__annotations__.items()}


def whole(value: object) -> object:
    """Some programs write every number of a file that passes through them with a point."""
    return int(value) if type(value) is float and value.is_integer() else value


def records_from(kind: type[_R], items: object) -> list[_R]:
    """A record for each object of a list. Every field of `kind` is annotated as `TYPE | None`.

    A value that does not suit its field is left unknown.
    """
    types = _types(cast(type, kind))

    def facts(item: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in zip(item, map(whole, item.values()), strict=True)
            if type(value) is types.get(name) and (type(value) is not int or 0 <= value < 2**63)
        }

    listed = items[:_MOST_ITEMS] if isinstance(items, list) else []
    return [kind(**facts(item)) for item in listed if isinstance(item, dict)]
