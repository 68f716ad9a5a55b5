"""One line of a plan's reasons, and the wording that plans for training and inference share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from hwcfg._base import Record
from hwcfg._base.units import GIB, format_gib
from hwcfg._cost.headroom import FIXED_HEADROOM
from hwcfg._plan.choice import Choice
from hwcfg._plan.hardware.machine import Machine

PRINTED_WIDTH = 100
_Plan = TypeVar("_Plan", bound=Record)


class Reason(NamedTuple):
    """One line of a plan's `reasons`, in the parts that the page lays out."""

    kind: Literal["model", "choice", "fact", "warning", "verdict", "assumption", "remedy"]
    name: str
    value: str  # This is empty except for a choice and for the verdict.
    text: str

    def sentence(self) -> str:
        return f"{self.name}{'=' if self.value else ''}{self.value}: {self.text}"


def listed_choices(choices: Mapping[str, Choice]) -> Iterator[Reason]:
    for name, (value, reason) in choices.items():
        if value is not None:
            shown = ",".join(value) if isinstance(value, tuple) else str(value)
            yield Reason("choice", name, shown, reason)


def with_reasons(kind: Callable[..., _Plan], reasons: Iterable[Reason], **fields: Any) -> _Plan:
    """Makes a plan that also keeps the parts of each reason, so that its page can lay them out."""
    listed = list(reasons)
    plan = kind(reasons=tuple(reason.sentence() for reason in listed), **fields)
    # The parts are pickled with the plan, so they are plain tuples, and the key is fixed.
    vars(plan)["_lines"] = tuple(map(tuple, listed))
    return plan


def reasons_of(plan: Any) -> list[Reason]:
    """A plan that with_reasons() did not make has only the sentences."""
    parts = vars(plan).get("_lines") or [("fact", "", "", text) for text in plan.reasons]
    return [*map(Reason._make, parts)]


# It writes changes to plan()'s keywords in the way that the reader would have to type them.
Spelling = Callable[[dict[str, Any]], str]


def as_keywords(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in changes.items())


def describe_budget(machine: Machine, budget_bytes: int, capacity_bytes: int, whose: str) -> str:
    percent_is_for, fixed_is_for = "fragmentation", "the CUDA context"
    if machine.in_ram:
        percent_is_for, fixed_is_for = "malloc and the system", "Python and torch"
    return (
        f"the budget is {format_gib(budget_bytes)} ({format_gib(capacity_bytes)} {whose}, less "
        f"{machine.headroom_percent}% for {percent_is_for} and {FIXED_HEADROOM // GIB} GiB for "
        f"{fixed_is_for})"
    )
