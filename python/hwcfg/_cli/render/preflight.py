"""Prints the results of `check` and `compare`. The output stays short for any number of nodes."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

from hwcfg._base.units import counted, figure, short_list
from hwcfg._cli.render.sheet import Sheet
from hwcfg._preflight.checks.report_faults import faults_in
from hwcfg._preflight.comparison.groups import Difference, Group, Node
from hwcfg._preflight.comparison.stragglers import LABELS
from hwcfg._preflight.comparison.traits import ABSENT, TRAITS
from hwcfg._preflight.node.report import NodeReport
from hwcfg._preflight.wording import WordedFinding, format_ranks, format_rate

if TYPE_CHECKING:  # Each command has already imported its own result, and needs no other.
    from hwcfg._preflight.comparison.files import CompareResult
    from hwcfg._preflight.job.result import CheckResult, CollectivesResult

# With these line budgets for findings, a job's output fits a screen of 24 lines, and a single
# node's has room for everything that is usually wrong.
_JOB_FINDING_LINES, _NODE_FINDING_LINES = 15, 60
_MAX_MESSAGES = 8
_MAX_ROWS = 3
_MAX_DIFFERENCES = 4
_LABEL_WIDTH = 17
_COLOURS = {"error": "red", "warning": "yellow"}


# hwcfg check


def show_check(result: "CheckResult") -> None:
    sheet, is_job = Sheet(), result.rank_count > 1
    group_count = len(result.comparison.groups)
    configurations = f", with {group_count:,} different configurations" if group_count > 1 else ""
    sheet.line((f"Checked {_what_was_checked(result)}{configurations}.", "bold"))
    if group_count == 1:
        _draw_node(sheet, result.entries[0].report)
    _draw_what_works(sheet, result)
    line_budget = _JOB_FINDING_LINES if is_job else _NODE_FINDING_LINES
    # A pass must say what it did not check. A failed job needs all the room for its findings.
    if result.ok or not is_job:
        line_budget -= _draw_notes(sheet, result.notes)
    hosts = {entry.rank: entry.identity.host for entry in result.entries} if is_job else {}
    _draw_findings(sheet, result.findings, line_budget, hosts)
    errors = sum(finding.severity == "error" for finding in result.findings)
    totals = f"{counted(errors, 'error')}, {counted(len(result.findings) - errors, 'warning')}."
    sheet.line()
    sheet.line(("Passed: ", "bold green") if result.ok else ("Failed: ", "bold red"), totals)
    sheet.show()


def _what_was_checked(result: "CheckResult") -> str:
    entries = result.entries
    if result.rank_count == 1:
        is_part_of_job = any(f.id == "ranks-not-compared" for f in result.findings + result.notes)
        return f"rank {entries[0].rank} alone" if is_part_of_job else "this node"
    nodes = counted(len({(entry.identity.node, entry.identity.host) for entry in entries}), "node")
    answered = f"{len(entries):,} of " if result.silent_ranks else ""
    return f"{answered}{counted(result.rank_count, 'rank')} on {nodes}"


def _draw_node(sheet: Sheet, report: NodeReport) -> None:
    _, traits, rates = Node.from_report("", report)
    count, model = traits["gpu-count"], traits["gpu-model"]
    parts = (
        count is not None and counted(count, "GPU") + (f" ({model})" if model else ""),
        traits["usable-cpus"] and counted(traits["usable-cpus"], "usable CPU"),
        traits["rdma-ports"] != ABSENT and traits["rdma-ports"],
        *(f"{LABELS[rate.probe]}: {figure(rate.value)} GB/s" for rate in rates),
    )
    sheet.hanging("  ", "; ".join(part for part in parts if part))


def _format_range(values: list[float]) -> str:
    lowest, highest = format_rate(min(values)), format_rate(max(values))
    return lowest if lowest == highest else f"{lowest} to {highest}"


def _describe_all_reduces(collectives: "CollectivesResult") -> Iterator[str]:
    whole_job = collectives.all_reduce
    if not whole_job.error:
        rate = f" at {format_rate(whole_job.bus_gbps)} GB/s" if whole_job.bus_gbps else ""
        ranks = counted(whole_job.ranks, "rank")
        yield f"{collectives.backend} all-reduce verified on {ranks}{rate}"
    if rates := [pair.bus_gbps for pair in collectives.pairs if pair.bus_gbps]:
        yield f"pairs: {_format_range(rates)} GB/s"


def _draw_what_works(sheet: Sheet, result: "CheckResult") -> None:
    """Lists what the check saw working, so that the reader knows what a pass proves."""
    entries = result.entries
    working = {(e.identity.host, e.gpu_ids[index]) for e in entries for index in e.proven_gpus}
    probes = (probe for entry in entries for probe in entry.report.probes.values())
    tflops = [probe["value"] for probe in probes if probe["unit"] == "TFLOP/s" and probe["value"]]
    parts = [f"CUDA works on {counted(len(working), 'GPU')}"] if working else []
    if tflops:
        parts.append(f"matmul: {_format_range(tflops)} TFLOP/s")
    if result.collectives:
        parts += _describe_all_reduces(result.collectives)
    elif result.ok and len(entries) > 1:
        parts.append("no all-reduce was run (add --bench)")
    sheet.hanging("  ", "; ".join(parts))


def _omitted_suffix(count: int) -> str:
    return f" ({count:,} similar not shown.)" if count else ""


def _line_count(texts: Sequence[str], width: int) -> int:
    return sum(len(textwrap.wrap(text, width)) for text in texts)


def _draw_notes(sheet: Sheet, notes: list[WordedFinding]) -> int:
    """Draws the first note of each id, and returns the number of lines used."""
    counts, prefix = Counter(note.id for note in notes), "  Note: "
    first_messages = {note.id: note.message for note in reversed(notes)}
    texts = [
        first_messages[note_id] + _omitted_suffix(count - 1) for note_id, count in counts.items()
    ]
    for text in texts:
        sheet.hanging(prefix, text, "dim")
    return _line_count(texts, sheet.width - len(prefix))


def _ranks_and_hosts(ranks: list[int], hosts: dict[int, str], width: int) -> str:
    """Names the ranks, and as many of their hosts as fit, since hosts are what one drains."""
    if all(rank in hosts for rank in ranks):
        names = list(dict.fromkeys(hosts[rank] for rank in ranks))
        for shown in (3, 2, 1):
            text = f"{format_ranks(ranks, shown)} on {short_list(names, shown)}"
            if len(text) <= width:
                return text
    return format_ranks(ranks, 3)


def _draw_findings(
    sheet: Sheet, findings: list[WordedFinding], line_budget: int, hosts: dict[int, str]
) -> None:
    """Draws findings with the same id under one title and one remedy.

    For a job, `hosts` has each rank's host name, and only the first message of each id is shown.
    For a single rank it is empty.
    """
    is_job = bool(hosts)
    groups: dict[object, list[WordedFinding]] = {}
    for finding in findings:
        key = finding.id, finding.severity, None if is_job else finding.remedy
        groups.setdefault(key, []).append(finding)
    left_out = Counter[str]()
    for number, group in enumerate(groups.values()):
        first, shown = group[0], group[: 1 if is_job else _MAX_MESSAGES]
        messages = [finding.message for finding in shown]
        messages[-1] += _omitted_suffix(len(group) - len(shown))
        line_budget -= 2 + _line_count([*messages, first.remedy], sheet.width - 2)
        if line_budget < 0 and number > 0:
            left_out[first.id] += len(group)
            continue
        ranks = sorted({rank for finding in group for rank in finding.ranks})
        title = f"{first.severity} {first.id}"
        where = _ranks_and_hosts(ranks, hosts, sheet.width - len(title) - 2) if is_job else ""
        sheet.line()
        sheet.line((title, f"bold {_COLOURS[first.severity]}"), (f"  {where}", "dim"))
        for message in messages:
            sheet.hanging("  ", message)
        sheet.hanging("  ", first.remedy, "cyan")
    if left_out:
        rest = counted(left_out.total(), "more finding")
        sheet.hanging("", f"and {rest} ({short_list([*left_out], 2)}); see --json", "dim")


# hwcfg report


def draw_health(sheet: Sheet, data: dict[str, Any]) -> None:
    """Adds a report's RDMA ports to its page, and a line for each fault of a card or a port."""
    report = NodeReport.from_json(data)
    if (ports := TRAITS["rdma-ports"].read(report)) not in (None, ABSENT):
        sheet.field("RDMA", ports)
    for fault in faults_in(report):
        label = "Fault" if fault.severity == "error" else "Warning"
        sheet.field(label, fault.message, style=_COLOURS[fault.severity])


# hwcfg compare


def show_comparison(result: "CompareResult") -> None:
    sheet, (groups, differences, stragglers) = Sheet(), result.comparison
    reports = counted(sum(len(group.members) for group in groups), "report")
    outcome = f"{len(groups):,} different configurations" if len(groups) > 1 else "no differences"
    sheet.line((f"Compared {reports}: {outcome}.", "bold"))
    if differences:
        _draw_groups(sheet, groups)
        _draw_differences(sheet, differences)
    if stragglers:
        sheet.heading("Stragglers")
        for slow in stragglers[:_MAX_ROWS]:
            rates = f"{figure(slow.value)} GB/s, usually {figure(slow.usual)}"
            _draw_row(sheet, LABELS[slow.probe], f"{rates} · {slow.name}")
        _draw_omitted(sheet, stragglers, "straggler")
    _draw_by_file(sheet, "GPU problems", result.gpu_problems)
    _draw_by_file(sheet, "Faults", [(file, finding.message) for file, finding in result.faults])
    _draw_by_file(sheet, "Not compared", result.unreadable)
    sheet.show()


def _draw_row(sheet: Sheet, label: str, text: str) -> None:
    sheet.hanging(f"  {label} ".ljust(_LABEL_WIDTH), text)


def _draw_omitted(sheet: Sheet, items: Sized, noun: str, indent: int = 2) -> None:
    """Says how many items were left out after the first _MAX_ROWS."""
    if len(items) > _MAX_ROWS:
        rest = counted(len(items) - _MAX_ROWS, f"more {noun}")
        sheet.hanging(" " * indent, f"and {rest}; see --json", "dim")


def _draw_groups(sheet: Sheet, groups: list[Group]) -> None:
    for group in groups[:_MAX_ROWS]:
        traits = short_list([TRAITS[name].label for name in group.differs_in], 2)
        text = short_list(group.members, 2) + (f" (differing in {traits})" if traits else "")
        _draw_row(sheet, counted(len(group.members), "report"), text)
    _draw_omitted(sheet, groups, "group")


def _draw_differences(sheet: Sheet, differences: list[Difference]) -> None:
    sheet.heading("Differences")
    # All differences are shown for two machines, and only the most serious ones for more.
    more_than_two = any(sum(len(v.members) for v in d.variants) > 2 for d in differences)
    shown = differences[:_MAX_DIFFERENCES] if more_than_two else differences
    for difference in shown:
        labels = itertools.chain([TRAITS[difference.trait].label], itertools.repeat(""))
        for label, variant in zip(labels, difference.variants[:_MAX_ROWS], strict=False):
            text = f"{difference.describe(variant, 3)} · {short_list(variant.members, 2)}"
            _draw_row(sheet, label, text)
        _draw_omitted(sheet, difference.variants, "value", _LABEL_WIDTH)
    if others := [TRAITS[difference.trait].label for difference in differences[len(shown) :]]:
        _draw_row(sheet, "Also", f"{', '.join(others)}; see --json")


def _draw_by_file(sheet: Sheet, title: str, rows: Sequence[tuple[str, str]]) -> None:
    if rows:
        sheet.heading(title)
        for file, text in rows[:_MAX_ROWS]:
            sheet.hanging("  ", f"{file}: {text}", "red")
        _draw_omitted(sheet, rows, "line")
