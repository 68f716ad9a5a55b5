"""Checks of numeric arguments. NumPy's scalars pass; booleans do not."""

import math
import numbers


def whole_number(name: str, value: object, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} must be a whole number, not {value}")
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def finite_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """A real number above zero, or from zero upward."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        bound = "zero or more" if allow_zero else "above zero"
        raise ValueError(f"{name} must be finite and {bound}, not {number:g}")
    return number
