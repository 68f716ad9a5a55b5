"""Checks of numeric arguments. NumPy's scalars pass; booleans do not."""

_INFINITY = float("inf")


def _is_other_number(value: object, kind: str) -> bool:
    import numbers  # would add a sixth to a cold HardwareConfig, and built-in types need none of it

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
    """A real number above zero, or from zero upward."""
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
