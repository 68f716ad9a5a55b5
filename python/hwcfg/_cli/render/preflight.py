"""The results laid out for a person. However many nodes there are, a page stays short."""

import itertools
from typing import Any

from hwcfg._base.units import counted, figure, some_of
from hwcfg._cli.render.sheet import Sheet
from hwcfg._preflight.job import ranks_text
from hwcfg._preflight.stragglers import LABELS, rates_of
from hwcfg._preflight.traits import TRAITS, traits_of

Result = dict[str, Any]

_MOST_FINDINGS = 8
_MOST_ROWS = 3
_MOST_DIFFERENCES = 4
_LEAD = 17


def _rest(sheet: Sheet, items: list[Any], shown: int, noun: str, indent: int = 2) -> None:
    if len(items) > shown:
        rest = counted(len(items) - shown, f"more {noun}")
        sheet.hanging(" " * indent, f"and {rest}; --json has all", "dim")


def _groups(sheet: Sheet, groups: list[Result], noun: str) -> None:
    for group in groups[:_MOST_ROWS]:
        odd = some_of([TRAITS[name].label for name in group["differs_in"]], 2)
        body = some_of(group["members"], 2) + (f" (odd in {odd})" if odd else "")
        sheet.hanging(f"  {counted(len(group['members']), noun)} ".ljust(_LEAD), body)
    _rest(sheet, groups, _MOST_ROWS, "group")


def _node(sheet: Sheet, report: Result) -> None:
    traits = traits_of(report)
    count, model = traits["gpu-count"], traits["gpu-model"]
    parts = (
        count is not None and counted(count, "GPU") + (f" ({model})" if model else ""),
        traits["usable-cpus"] and counted(traits["usable-cpus"], "usable CPU"),
        *(f"{LABELS[r.probe]}: {figure(r.gbps)} GB/s" for r in rates_of(report, traits)),
    )
    sheet.hanging("  ", "; ".join(part for part in parts if part))


def show_check(result: Result) -> None:
    sheet, findings = Sheet(), result["findings"]
    answered = [entry for entry in result["ranks"] if entry["answered"]]
    several = len(result["ranks"]) > 1
    nodes = counted(len({(entry["node"], entry["host"]) for entry in answered}), "node")
    scope = f"{counted(len(answered), 'rank')} on {nodes}" if several else "this node"
    sheet.line((f"Checked {scope}.", "bold"))
    if len(result["groups"]) > 1:
        _groups(sheet, result["groups"], "node")
    else:
        _node(sheet, answered[0]["report"])
    for finding in findings[:_MOST_FINDINGS]:
        colour = "red" if finding["severity"] == "error" else "yellow"
        where = f"  {ranks_text(finding['ranks'])}" if several else ""
        sheet.line()
        sheet.line((f"{finding['severity']} {finding['id']}", f"bold {colour}"), (where, "dim"))
        sheet.hanging("  ", finding["message"])
        if not finding["message"].endswith(finding["remedy"]):
            sheet.hanging("  ", finding["remedy"], "cyan")
    _rest(sheet, findings, _MOST_FINDINGS, "finding", indent=0)
    errors = sum(finding["severity"] == "error" for finding in findings)
    tally = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}."
    sheet.line()
    sheet.line(("Passed: ", "bold green") if result["ok"] else ("Failed: ", "bold red"), tally)
    sheet.show()


def _differences(sheet: Sheet, differences: list[Result]) -> None:
    sheet.heading("Differences")
    # Two machines are shown in full, and a crowd by its gravest differences.
    crowd = any(sum(len(v["members"]) for v in d["values"]) > 2 for d in differences)
    shown = differences[:_MOST_DIFFERENCES] if crowd else differences
    for difference in shown:
        labels = itertools.chain([difference["label"]], itertools.repeat(""))
        for label, variant in zip(labels, difference["values"][:_MOST_ROWS], strict=False):
            value = "; ".join(some_of(part.split(", "), 3) for part in variant["value"].split("; "))
            sheet.hanging(f"  {label} ".ljust(_LEAD), f"{value} · {some_of(variant['members'], 2)}")
        _rest(sheet, difference["values"], _MOST_ROWS, "value", _LEAD)
    if others := [difference["label"] for difference in differences[len(shown) :]]:
        sheet.hanging("  Also ".ljust(_LEAD), f"{', '.join(others)}; --json has all")


def show_comparison(result: Result) -> None:
    sheet, groups = Sheet(), result["groups"]
    reports = counted(sum(len(group["members"]) for group in groups), "report")
    outcome = f"{len(groups):,} kinds of machine" if len(groups) > 1 else "no differences"
    sheet.line((f"Compared {reports}: {outcome}.", "bold"))
    if result["differences"]:
        _groups(sheet, groups, "report")
        _differences(sheet, result["differences"])
    if result["stragglers"]:
        sheet.heading("Stragglers")
        for slow in result["stragglers"][:_MOST_ROWS]:
            rates = f"{figure(slow['gbps'])} GB/s against {figure(slow['usual_gbps'])}"
            sheet.hanging(f"  {LABELS[slow['probe']]} ".ljust(_LEAD), f"{rates} · {slow['name']}")
        _rest(sheet, result["stragglers"], _MOST_ROWS, "straggler")
    for title, key in (("GPU problems", "gpu_problems"), ("Not compared", "unreadable")):
        if result[key]:
            sheet.heading(title)
            for item in result[key][:_MOST_ROWS]:
                sheet.hanging("  ", f"{item['file']}: {item['reason']}", "red")
            _rest(sheet, result[key], _MOST_ROWS, "line")
    sheet.show()
