"""Measures how much an error counter grew during the check, and how much it was allowed to."""

from typing import TYPE_CHECKING

# A job's watcher uses this module too, and has no memory to spare for the snapshot's imports.
if TYPE_CHECKING:
    from hwcfg._preflight.node.snapshot import Snapshot


def growth(before: int | None, after: int | None) -> int:
    """Returns a counter's increase, or 0 if either reading is unknown."""
    return 0 if before is None or after is None else after - before


def allowed_growth(snapshot: "Snapshot", per_period: float, period_seconds: float) -> float:
    """Scales a limit on a counter's rate to the time between the snapshot's two samples.

    A short check always gets one whole period's allowance, as a brief burst does not prove a rate.
    """
    seconds = snapshot.latest.taken_at - snapshot.first.taken_at
    return per_period * max(seconds / period_seconds, 1)
