"""One thing that is wrong, as facts. catalogue.py has its severity and its words."""

from collections.abc import Iterable, Mapping
from typing import Any

from hwcfg._base import Record


class Finding(Record):
    """What a check yields.

    Attributes:
        id: The stable name of its kind.
        variant: Chooses among several wordings of that kind.
        details: The values that its words quote. They must suit JSON.
        gpus: The `index` of each GPU concerned.
        ranks: The ranks concerned, for a finding between nodes.
        lenient: It is only a warning here, though its kind is an error.
    """

    id: str
    variant: str | None = None
    details: Mapping[str, Any] = {}
    gpus: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    lenient: bool = False


def found(name: str, /, **details: Any) -> Finding:
    """`name` is an id, or "id/variant"."""
    kind, _, variant = name.partition("/")
    return Finding(id=kind, variant=variant or None, details=details)


def merge_gpus(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the GPUs that have the same."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        key = repr(finding._replace(gpus=()))
        gpus = {*finding.gpus, *merged.get(key, finding).gpus}
        merged[key] = finding._replace(gpus=tuple(sorted(gpus)))
    return list(merged.values())
