"""The result of `hwcfg check`, and its JSON form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base.stored import to_json
from hwcfg._preflight.comparison.groups import Comparison
from hwcfg._preflight.job.entry import RankEntry
from hwcfg._preflight.wording import WordedFinding

_SCHEMA_VERSION = 1


class JobAllReduce(NamedTuple):
    """The all-reduce over all ranks that took part. `ranks` is their number."""

    ranks: int
    bus_gbps: float | None
    error: str | None


class PairAllReduce(NamedTuple):
    """The all-reduce over the ranks of two nodes. `nodes` has their names."""

    nodes: list[str]
    bus_gbps: float | None
    error: str | None


class CollectivesResult(NamedTuple):
    """The all-reduces of `--bench`. The field names here and above are the keys of the JSON."""

    backend: str
    message_bytes: int
    all_reduce: JobAllReduce
    pairs: list[PairAllReduce]


class CheckResult(NamedTuple):
    """Everything that `hwcfg check` prints.

    Attributes:
        ok: The check passed.
        findings: The errors, then the warnings.
        notes: The findings that never fail a check.
        comparison: How the nodes differ.
        collectives: The all-reduces, or None if none ran.
        entries: The entry of each rank that answered, in order of rank.
        silent_ranks: The ranks that did not answer.
    """

    ok: bool
    findings: list[WordedFinding]
    notes: list[WordedFinding]
    comparison: Comparison
    collectives: CollectivesResult | None
    entries: list[RankEntry]
    silent_ranks: Sequence[int]

    @property
    def rank_count(self) -> int:
        return len(self.entries) + len(self.silent_ranks)

    def to_json(self) -> dict[str, Any]:
        ranks = {entry.rank: entry.to_json() for entry in self.entries}
        ranks |= {rank: {"rank": rank, "answered": False} for rank in self.silent_ranks}
        return {
            "schema_version": _SCHEMA_VERSION,
            "ok": self.ok,
            "findings": [finding.to_json() for finding in self.findings],
            "notes": [note.to_json() for note in self.notes],
            **self.comparison.to_json(),
            "collectives": to_json(self.collectives),
            "ranks": [ranks[rank] for rank in sorted(ranks)],
        }
