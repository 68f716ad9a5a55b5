"""Checks of a caller's arguments. NumPy's scalars count as numbers, and booleans do not."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    _Choice = TypeVar("_Choice", bound=str)

_INFINITY = float("inf")
_LARGEST_COUNT = 1 << 40


def _is_other_number(value: object, kind: str) -> bool:
    import numbers  # This import would slow a cold start by a sixth, so built-in types skip it.

    return isinstance(value, getattr(numbers, kind)) and not isinstance(value, bool)


def whole_number(name: str, value: object, *, minimum: int | None = None) -> int:
    if type(value) is not int and not _is_other_number(value, "Integral"):
        if isinstance(value, float) and not abs(value) < _INFINITY:
            raise ValueError(f"{name} must be a whole number, not {value}")
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    number: int = int(value)  # type: ignore[call-overload]
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return number


def finite_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Returns a finite float that is above zero, or at least zero if `allow_zero` is set."""
    if type(value) not in (int, float) and not _is_other_number(value, "Real"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)  # type: ignore[arg-type]
    except OverflowError:
        number = _INFINITY
    if not 0 <= number < _INFINITY or (number == 0 and not allow_zero):
        bound = "zero or more" if allow_zero else "above zero"
        raise ValueError(f"{name} must be finite and {bound}, not {number:g}")
    return number


def count(name: str, value: object, *, minimum: int = 1) -> int:
    """Returns a whole number that is small enough to be a length, a batch size or a rank count."""
    number = whole_number(name, value, minimum=minimum)
    if number > _LARGEST_COUNT:
        raise ValueError(f"{name} must be at most {_LARGEST_COUNT}")
    return number


def optional_count(name: str, value: object, *, minimum: int = 1) -> int | None:
    return None if value is None else count(name, value, minimum=minimum)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def one_of(name: str, value: object, choices: "tuple[_Choice, ...]") -> "_Choice":
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}")
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices[choices.index(value)]
