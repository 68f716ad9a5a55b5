"""Explains one run from its records: how it ended, what was wrong, and what it used."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base.stored import to_json
from hwcfg._base.units import duration
from hwcfg._watch import status
from hwcfg._watch.checks import endings
from hwcfg._watch.checks.registry import findings_of
from hwcfg._watch.checks.stall import was_working
from hwcfg._watch.checks.straggler import find_straggler
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Alert, Record, Remark, Signal
from hwcfg._watch.roles import Roles
from hwcfg._watch.usage import Usage, usage_of

_SCHEMA_VERSION = 1


class NodeFinding(NamedTuple):
    """A finding, and the position in `Explanation.nodes` of the node that it is about."""

    node: int
    finding: Finding


class Node(NamedTuple):
    """The run on one machine. The field names are the keys of the JSON.

    Attributes:
        host: The machine's name.
        started, seconds: When the watch began, in seconds since 1970, and how long it lasted.
        state: "ended", "running", "detached" (the user stopped watching) or "broken-off".
        exit_code, signal: How the job ended, if it has and that is known.
        failed: The job or its trainer failed, or may have, since the record breaks off.
        stopped_by: The signal from outside, such as Ctrl-C's, after which it failed.
        outcome: The same in a sentence or two.
    """

    host: str
    started: float
    seconds: float
    state: str
    exit_code: int | None
    signal: str | None
    failed: bool
    stopped_by: str | None
    outcome: str
    usage: Usage


class Explanation(NamedTuple):
    """Everything that `hwcfg explain` and the summary of `hwcfg run` print.

    Attributes:
        ok: Nothing was found, no job failed or ended with an unknown status, and no record breaks
            off.
        findings: The errors and then the warnings, each in the order in which they happened.
        notes: Hints, and what hwcfg could not see.
    """

    ok: bool
    findings: list[NodeFinding]
    notes: list[NodeFinding]
    nodes: list[Node]

    def to_json(self) -> dict[str, Any]:
        return {
            "schema_version": _SCHEMA_VERSION,
            "ok": self.ok,
            "findings": [*map(self._finding_to_json, self.findings)],
            "notes": [*map(self._finding_to_json, self.notes)],
            "nodes": to_json(self.nodes),
        }

    def _finding_to_json(self, located: NodeFinding) -> dict[str, Any]:
        data: dict[str, Any] = to_json(located.finding)
        del data["subject"]
        return {**data, "host": self.nodes[located.node].host, "node": located.node}


def _state_and_outcome(record: Record) -> tuple[str, str]:
    span = duration(record.seconds)
    if record.breaks_off:
        return "broken-off", f"The record breaks off after {span}, before the job's end."
    if not record.end:
        return "running", f"The job is still running after {span}."
    if record.end.detached:
        return "detached", f"The job was still running when the watch ended after {span}."
    return "ended", f"The job {status.describe(record.end.status)} after {span}."


def _stop_request(record: Record, roles: Roles) -> Signal | None:
    """Returns the signal from outside with which the job's end began, if there was one."""
    request = endings.request_before(record, record.seconds)
    first = endings.first_failure(record, roles)
    # A terminal's signal reaches the job a moment before the watcher hears of it.
    return request if request and (not first or request.time <= first.time + 1) else None


def _what_came_first(record: Record, roles: Roles, request: Signal | None) -> str:
    """Returns a sentence about the request or the failure with which a job's end began, or ""."""
    if hidden := endings.hidden_failure(record, roles):
        return f" But {roles.label(hidden.id)} {status.describe(hidden.status)} just before."
    if not (record.has_failed or record.breaks_off):
        return ""
    if request and record.end and status.signal_of(record.end.status) == request.number:
        return " That signal came from outside the job."
    if request:
        return f" It was sent {status.signal_name(request.number)} after {duration(request.time)}."
    first = endings.first_failure(record, roles)
    if not first:
        return ""
    how = "" if first.status is None else f", which {status.describe(first.status)}"
    return f" The first process to end was {roles.label(first.id)}{how}."


def _node(record: Record) -> Node:
    state, outcome = _state_and_outcome(record)
    wait_status = record.end.status if record.end else None
    number = status.signal_of(wait_status)
    failed, request = record.has_failed or record.breaks_off, None
    if record.samples:
        roles = Roles(record)
        request = _stop_request(record, roles) if failed else None
        outcome += _what_came_first(record, roles, request)
        failed |= bool(endings.hidden_failure(record, roles))
    return Node(
        host=record.header.host,
        started=record.header.started,
        seconds=record.seconds,
        state=state,
        exit_code=status.exit_code_of(wait_status),
        signal=status.signal_name(number) if number else None,
        failed=failed,
        stopped_by=status.signal_name(request.number) if request else None,
        outcome=outcome,
        usage=usage_of(record),
    )


def _remarks(record: Record) -> list[Finding]:
    remarks = [event for event in record.events if isinstance(event, Remark)]
    return [Finding("not-watched", "note", remark.text, "", remark.time) for remark in remarks]


def _passing_alerts(record: Record, findings: list[Finding]) -> list[Finding]:
    """Returns a note for each kind of problem that was reported live, but is no finding by now."""
    alerts = {event.finding_id: event for event in record.events if isinstance(event, Alert)}
    # A kill's finding tells of the growth before it.
    ids = {finding.id for finding in findings}
    ids |= {"memory-running-out"} if "oom-killed" in ids else set()
    return [
        Finding(
            alert.finding_id,
            "note",
            f"This was reported after {duration(alert.time)}, but did not last: {alert.message}",
            "",
            alert.time,
        )
        for alert in alerts.values()
        if alert.finding_id not in ids
    ]


def _findings_and_notes(record: Record) -> list[Finding]:
    findings = findings_of(record)
    return [*findings, *_passing_alerts(record, findings), *_remarks(record)]


def _excuse_waiting_nodes(records: Sequence[Record], located: list[NodeFinding]) -> None:
    """A node that waits while another evaluates or saves looks stalled, but the job is not."""
    stalled = {item.node for item in located if item.finding.id == "stalled"}
    for index, (node, finding) in enumerate(located):
        if finding.id != "stalled":
            continue
        began = records[node].header.started + finding.time
        others = (record for number, record in enumerate(records) if number not in stalled)
        if any(was_working(record, began - record.header.started) for record in others):
            message = f"{finding.message} Another node was working at that time."
            located[index] = NodeFinding(node, finding._replace(severity="note", message=message))


def explain(records: Sequence[Record]) -> Explanation:
    """Explains one job from its records, of which there is one for each node."""
    nodes = [*map(_node, records)]
    located = [
        NodeFinding(index, finding)
        for index, record in enumerate(records)
        for finding in _findings_and_notes(record)
    ]
    if len(records) > 1 and not any(item.finding.id == "straggler" for item in located):
        straggler = find_straggler(records, [*map(Roles, records)])
        located += [NodeFinding(*straggler)] if straggler else []
    _excuse_waiting_nodes(records, located)
    located.sort(key=lambda x: (x.finding.severity, nodes[x.node].started + x.finding.time))
    findings = [item for item in located if item.finding.severity != "note"]
    notes = [item for item in located if item.finding.severity == "note"]
    # Under --pid, an older kernel may not give the status of a job that has ended.
    failed = any(n.failed or (n.state == "ended" and n.exit_code is None) for n in nodes)
    return Explanation(not findings and not failed, findings, notes, nodes)
