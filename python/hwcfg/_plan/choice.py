"""A choice that a plan makes, together with its reason."""

from typing import Any, NamedTuple


class Choice(NamedTuple):
    value: Any
    reason: str  # as the plan prints it beside the value


AS_GIVEN = "as given"


def as_given(value: object) -> Choice:
    """Returns the choice for a value that the caller pinned."""
    return Choice(value, AS_GIVEN)
