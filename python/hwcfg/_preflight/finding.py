"""The record that a check yields for a problem. catalogue.py has its severity and its text."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Finding(NamedTuple):
    """One problem, before it is put into words.

    Attributes:
        id: The stable name of this kind of problem.
        variant: Selects one of several messages that share the id.
        details: The values that the message and the remedy quote.
        gpus: The `index` of each affected GPU.
        ranks: The affected ranks, for a problem that only a comparison of ranks shows.
        downgraded: Report it as a warning, even if the catalogue lists it as an error.
    """

    id: str
    variant: str | None
    details: Mapping[str, Any]
    gpus: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    downgraded: bool = False

    def on_gpus(self, *indices: int) -> "Finding":
        return self._replace(gpus=indices)

    def on_ranks(self, ranks: Iterable[int]) -> "Finding":
        return self._replace(ranks=tuple(sorted(ranks)))

    def as_warning(self, *, when: bool = True) -> "Finding":
        return self._replace(downgraded=True) if when else self


def found(name: str, /, **details: Any) -> Finding:
    """Creates a finding. `name` is a key of the catalogue: an id, or "id/variant"."""
    finding_id, _, variant = name.partition("/")
    return Finding(finding_id, variant or None, details)


def merge_across_gpus(findings: Iterable[Finding]) -> list[Finding]:
    """Combines findings that differ only in their GPUs into one that lists all those GPUs."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        key = repr(finding.on_gpus())
        gpus = {*finding.gpus, *merged.get(key, finding).gpus}
        merged[key] = finding.on_gpus(*sorted(gpus))
    return list(merged.values())
