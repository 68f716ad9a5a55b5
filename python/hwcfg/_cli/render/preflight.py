"""The results laid out for a person. However many nodes there are, a page stays short."""

import itertools
import textwrap
from collections import Counter
from typing import Any

from hwcfg._base.units import counted, figure, some_of
from hwcfg._cli.render.sheet import Sheet
from hwcfg._preflight.catalogue import ranks_text
from hwcfg._preflight.checks.saved import faults_of
from hwcfg._preflight.comparison.groups import Comparison, Difference, Group
from hwcfg._preflight.comparison.stragglers import LABELS, rates_of
from hwcfg._preflight.comparison.traits import NONE, TRAITS, traits_of

Result = dict[str, Any]

# A job's page fits a screen of 24 lines. One node's has room for all that is usually wrong.
_JOB_FINDING_LINES, _NODE_FINDING_LINES = 15, 60
_MOST_ROWS = 3
_MOST_DIFFERENCES = 4
_LEAD = 17
_COLOURS = {"error": "red", "warning": "yellow"}


def _rest(sheet: Sheet, items: list[Any], shown: int, noun: str, indent: int = 2) -> None:
    if len(items) > shown:
        rest = counted(len(items) - shown, f"more {noun}")
        sheet.hanging(" " * indent, f"and {rest}; --json has all", "dim")


def _groups(sheet: Sheet, groups: list[Group]) -> None:
    for group in groups[:_MOST_ROWS]:
        odd = some_of([TRAITS[name].label for name in group.differs_in], 2)
        body = some_of(group.members, 2) + (f" (odd in {odd})" if odd else "")
        sheet.hanging(f"  {counted(len(group.members), 'report')} ".ljust(_LEAD), body)
    _rest(sheet, groups, _MOST_ROWS, "group")


def _node(sheet: Sheet, report: Result) -> None:
    traits = traits_of(report)
    count, model = traits["gpu-count"], traits["gpu-model"]
    parts = (
        count is not None and counted(count, "GPU") + (f" ({model})" if model else ""),
        traits["usable-cpus"] and counted(traits["usable-cpus"], "usable CPU"),
        traits["rdma-ports"] != NONE and traits["rdma-ports"],
        *(f"{LABELS[r.probe]}: {figure(r.value)} GB/s" for r in rates_of(report, traits)),
    )
    sheet.hanging("  ", "; ".join(part for part in parts if part))


def _evidence(sheet: Sheet, answered: list[Result], collectives: Result | None) -> None:
    """What was seen to work, and so what a pass stands on."""
    proven = sum(len(entry["proven_gpus"]) for entry in answered)
    probes = (probe for entry in answered for probe in entry["report"].get("probes", {}).values())
    tflops = [p["value"] for p in probes if p["unit"] == "TFLOP/s" and p["value"]]
    parts = [f"CUDA works on {counted(proven, 'GPU')}"] if proven else []
    if tflops:
        parts.append(f"matrix products: {figure(min(tflops))} to {figure(max(tflops))} TFLOP/s")
    if collectives and not (whole := collectives["all_reduce"])["error"]:
        rate = f", bus bandwidth {figure(whole['bus_gbps'])} GB/s" if whole["bus_gbps"] else ""
        parts.append(f"{collectives['backend']} all-reduce verified{rate}")
    sheet.hanging("  ", "; ".join(parts))


def _findings(sheet: Sheet, findings: list[Result], *, of_job: bool) -> None:
    """A job's page shows one finding of each kind, and names the kinds that it has no room for."""
    alike: dict[object, list[Result]] = {}
    for number, finding in enumerate(findings):
        key = (finding["id"], finding["severity"]) if of_job else number
        alike.setdefault(key, []).append(finding)
    room, left_out = _JOB_FINDING_LINES if of_job else _NODE_FINDING_LINES, Counter[str]()
    for number, (first, *others) in enumerate(alike.values()):
        more = f" And {len(others):,} more like it." if others else ""
        texts = first["message"] + more, first["remedy"]
        room -= 2 + sum(len(textwrap.wrap(text, sheet.width - 2)) for text in texts)
        if room < 0 and number > 0:
            left_out[first["id"]] += 1 + len(others)
            continue
        ranks = sorted({rank for finding in (first, *others) for rank in finding["ranks"]})
        title = f"{first['severity']} {first['id']}", f"bold {_COLOURS[first['severity']]}"
        sheet.line()
        sheet.line(title, (f"  {ranks_text(ranks, 3)}" if of_job else "", "dim"))
        sheet.hanging("  ", texts[0])
        sheet.hanging("  ", texts[1], "cyan")
    if left_out:
        rest = counted(left_out.total(), "more finding")
        sheet.hanging("", f"and {rest} ({some_of([*left_out], 2)}); --json has all", "dim")


def show_check(result: Result) -> None:
    sheet, findings, notes = Sheet(), result["findings"], result["notes"]
    answered = [entry for entry in result["ranks"] if entry["answered"]]
    of_job = len(result["ranks"]) > 1
    nodes = counted(len({(entry["node"], entry["host"]) for entry in answered}), "node")
    scope = f"{counted(len(answered), 'rank')} on {nodes}" if of_job else "this node"
    kinds = f", of {len(result['groups']):,} kinds" if len(result["groups"]) > 1 else ""
    sheet.line((f"Checked {scope}{kinds}.", "bold"))
    if not kinds:
        _node(sheet, answered[0]["report"])
    _evidence(sheet, answered, result["collectives"])
    # On a job's page, findings need the room more than notes do.
    for note in () if of_job and findings else {note["id"]: note for note in notes}.values():
        sheet.hanging("  Note: ", note["message"], "dim")
    _findings(sheet, findings, of_job=of_job)
    errors = sum(finding["severity"] == "error" for finding in findings)
    tally = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}."
    sheet.line()
    sheet.line(("Passed: ", "bold green") if result["ok"] else ("Failed: ", "bold red"), tally)
    sheet.show()


def draw_health(sheet: Sheet, report: Result) -> None:
    """For the report's page: the RDMA ports, and a line for each fault of a card or a port."""
    if (ports := TRAITS["rdma-ports"].read(report)) not in (None, NONE):
        sheet.field("RDMA", ports)
    for fault in faults_of(report):
        label = "Fault" if fault["severity"] == "error" else "Warning"
        sheet.field(label, fault["message"], style=_COLOURS[fault["severity"]])


def _differences(sheet: Sheet, differences: list[Difference]) -> None:
    sheet.heading("Differences")
    # Two machines are shown in full, and a crowd by its gravest differences.
    crowd = any(sum(len(v.members) for v in d.variants) > 2 for d in differences)
    shown = differences[:_MOST_DIFFERENCES] if crowd else differences
    for difference in shown:
        labels = itertools.chain([TRAITS[difference.trait].label], itertools.repeat(""))
        for label, variant in zip(labels, difference.variants[:_MOST_ROWS], strict=False):
            body = f"{difference.describe(variant, 3)} · {some_of(variant.members, 2)}"
            sheet.hanging(f"  {label} ".ljust(_LEAD), body)
        _rest(sheet, difference.variants, _MOST_ROWS, "value", _LEAD)
    if others := [TRAITS[difference.trait].label for difference in differences[len(shown) :]]:
        sheet.hanging("  Also ".ljust(_LEAD), f"{', '.join(others)}; --json has all")


def show_comparison(comparison: Comparison, by_file: dict[str, list[Result]]) -> None:
    sheet, groups = Sheet(), comparison.groups
    reports = counted(sum(len(group.members) for group in groups), "report")
    outcome = f"{len(groups):,} kinds of machine" if len(groups) > 1 else "no differences"
    sheet.line((f"Compared {reports}: {outcome}.", "bold"))
    if comparison.differences:
        _groups(sheet, groups)
        _differences(sheet, comparison.differences)
    if comparison.stragglers:
        sheet.heading("Stragglers")
        for slow in comparison.stragglers[:_MOST_ROWS]:
            rates = f"{figure(slow.value)} GB/s against {figure(slow.usual)}"
            sheet.hanging(f"  {LABELS[slow.probe]} ".ljust(_LEAD), f"{rates} · {slow.name}")
        _rest(sheet, comparison.stragglers, _MOST_ROWS, "straggler")
    for title, key, text in (
        ("GPU problems", "gpu_problems", "reason"),
        ("Faults", "faults", "message"),
        ("Not compared", "unreadable", "reason"),
    ):
        if by_file[key]:
            sheet.heading(title)
            for item in by_file[key][:_MOST_ROWS]:
                sheet.hanging("  ", f"{item['file']}: {item[text]}", "red")
            _rest(sheet, by_file[key], _MOST_ROWS, "line")
    sheet.show()
