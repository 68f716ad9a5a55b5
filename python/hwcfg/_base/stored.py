"""Converts records to JSON data, and reads JSON data back into records.

A record is a NamedTuple or a `Record`. The data comes from a saved file, a child process or another
rank, so any key may be missing or have the wrong type.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

_T = TypeVar("_T")
# Converts JSON data to one type, or raises ValueError.
_Reader = Callable[[Any], Any]
_MAX_RECORDS = 4096


def to_json(value: Any) -> Any:
    """Returns `value` with every record in it replaced by a dict, ready for `json.dumps`."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value


def from_json(expected_type: type[_T], data: object) -> _T:
    """Converts JSON data to `expected_type`, following the annotations of the records in it.

    Keys that a record does not have are ignored. A field annotated `X | None` becomes None if its
    value is not a valid X. An int is valid only from 0 to 2**63 - 1.

    Raises:
        ValueError: A required field is missing or has the wrong type.
    """
    annotation: Any = expected_type
    value: _T = _reader_for(annotation)(data)
    return value


def records_from(record_type: type[_T], items: object) -> list[_T]:
    """Reads a list of records from a saved file, and skips whatever is not a JSON object."""
    listed = items[:_MAX_RECORDS] if isinstance(items, list) else []
    return [from_json(record_type, item) for item in listed if isinstance(item, dict)]


def value_at(data: object, *path: str) -> Any:
    """Returns the value under a path of keys, or None if the path does not exist."""
    for key in path:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def number_at(data: object, *path: str) -> float | None:
    """Returns the number under a path of keys, or None unless it is positive and plausible."""
    value = value_at(data, *path)
    is_valid = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e18
    return float(value) if is_valid else None


@cache
def _reader_for(annotation: Any) -> _Reader:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return lambda data: data
    if annotation is int:
        return _read_int
    if annotation is float:
        return lambda data: float(data) if type(data) is int else _require(float, data)
    if annotation in (str, bool):
        return partial(_require, annotation)
    if origin is Literal:
        return partial(_read_choice, arguments)
    if origin in (list, Sequence):
        read_item = _reader_for(arguments[0])
        return lambda data: [read_item(item) for item in _require(list, data)]
    if origin is tuple:
        readers = [_reader_for(argument) for argument in arguments]
        return lambda data: tuple(
            read(item) for read, item in zip(readers, _require(list, data), strict=True)
        )
    if origin is dict:
        key_type, read_value = arguments[0], _reader_for(arguments[1])
        return lambda data: {key_type(k): read_value(v) for k, v in _require(dict, data).items()}
    if NoneType in arguments:
        (inner_type,) = set(arguments) - {NoneType}
        return partial(_read_optional, _reader_for(inner_type))
    fields = {name: _reader_for(hint) for name, hint in get_type_hints(annotation).items()}
    return partial(_read_record, annotation, fields)


def _require(json_type: type, data: Any) -> Any:
    if type(data) is not json_type:
        raise ValueError(f"expected {json_type.__name__}, got {type(data).__name__}")
    return data


def _read_int(data: Any) -> int:
    # Some programs rewrite every number in a JSON file as a float, such as 16.0.
    number: int = int(data) if type(data) is float and data.is_integer() else _require(int, data)
    if not 0 <= number < 2**63:
        raise ValueError("an integer is out of range")
    return number


def _read_choice(choices: tuple[object, ...], data: Any) -> Any:
    if data not in choices:
        raise ValueError(f"expected one of {choices}")
    return data


def _read_optional(read: _Reader, data: Any) -> Any:
    try:
        return None if data is None else read(data)
    except ValueError:
        return None


def _read_record(record_type: type, fields: dict[str, _Reader], data: Any) -> Any:
    given = _require(dict, data)
    values = {name: read(given[name]) for name, read in fields.items() if name in given}
    try:
        return record_type(**values)
    except TypeError as missing_field:
        raise ValueError(str(missing_field)) from None
