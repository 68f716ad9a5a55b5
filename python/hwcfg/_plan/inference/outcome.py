"""What an engine makes of a request on some devices."""

from typing import Any, NamedTuple, Protocol

from hwcfg._plan.wording.reason import Reason


class Outcome(NamedTuple):
    """The details of a plan.

    Attributes:
        fields: Those of InferencePlan that the engine decides.
        reasons: Its choices, facts, warnings and assumptions.
        verdict: The figures that decide whether it fits, in words.
        bytes_read: For each device that a token passes through in turn, the bytes that it reads,
            and its memory's bandwidth if that is known. It is empty if PCIe decides the speed.
    """

    fields: dict[str, Any]
    reasons: list[Reason]
    verdict: str
    bytes_read: list[tuple[int, float | None]]


class Attempt(Protocol):
    """An engine's try at a request. Only `outcome` takes long, so remedies do not call it."""

    @property
    def fits(self) -> bool: ...

    def outcome(self) -> Outcome: ...
