"""Checks of the arguments that estimate_memory and plan share."""

from typing import TypeVar

from hwcfg._base.arguments import whole_number

_Choice = TypeVar("_Choice", bound=str)
_LARGEST_COUNT = 1 << 40


def count(name: str, value: object, *, minimum: int = 1) -> int:
    number = whole_number(name, value, minimum=minimum)
    if number > _LARGEST_COUNT:
        raise ValueError(f"{name} must be at most {_LARGEST_COUNT}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def one_of(name: str, value: object, choices: tuple[_Choice, ...]) -> _Choice:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}")
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices[choices.index(value)]


def zero_stage(value: object) -> int:
    stage = whole_number("zero", value)
    if not 0 <= stage <= 3:
        raise ValueError(f"zero must be 0, 1, 2 or 3, not {stage}")
    return stage
