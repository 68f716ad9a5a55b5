"""Lists the checks, and runs them."""

from collections.abc import Callable, Iterable, Sequence

from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles

Check = Callable[[Record, Roles], Iterable[Finding]]
CHECKS: tuple[Check, ...] = ()


def findings_of(record: Record, checks: Sequence[Check] = CHECKS) -> list[Finding]:
    if not record.samples:
        return []
    roles = Roles(record)
    return [finding for check in checks for finding in check(record, roles)]
