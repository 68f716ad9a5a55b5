"""Turns the ranks' entries into one result for the job."""

from collections.abc import Hashable, Iterator
from typing import Any

from hwcfg._base.units import cpu_list, figure, some_of
from hwcfg._preflight.comparison import Node, compare
from hwcfg._preflight.finding import Finding, error, warning
from hwcfg._preflight.stragglers import LABELS
from hwcfg._preflight.traits import TRAITS, traits_of

Entry = dict[str, Any]
SCHEMA_VERSION = 1


def ranks_text(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some_of(cpu_list(ranks).split(','), 6)}"


def _nodes(entries: list[Entry]) -> list[tuple[Node, list[int]]]:
    """A node's ranks count once, unless they see different things."""
    alike: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        key = entry["node"], entry["host"], *traits_of(entry["report"]).values()
        alike.setdefault(key, []).append(entry)
    nodes = []
    for group in alike.values():
        first, ranks = group[0], [entry["rank"] for entry in group]
        name = f"node {first['node']} ({first['host']}, {ranks_text(ranks)})"
        nodes.append((Node.of(name, first["report"]), ranks))
    return nodes


def _between_nodes(comparison: dict[str, Any], ranks: dict[str, list[int]]) -> Iterator[Finding]:
    for difference in comparison["differences"]:
        usual, *others = difference["values"]
        make = error if TRAITS[difference["id"]].breaks_jobs else warning
        for odd in others:
            yield make(
                f"odd-{difference['id']}",
                f"{difference['label']}: {odd['value']} on {some_of(odd['members'], 2)}, but "
                f"{usual['value']} on {some_of(usual['members'], 1)}.",
                "Set the nodes up alike, or leave the odd ones out of the job.",
            ) | {"ranks": sorted(rank for name in odd["members"] for rank in ranks[name])}
    for slow in comparison["stragglers"]:
        yield error(
            "straggler",
            f"{LABELS[slow['probe']]}: {figure(slow['gbps'])} GB/s on {slow['name']}, where its "
            f"like reach {figure(slow['usual_gbps'])}.",
            "Leave the node out, and check its memory modules, PCIe links and cooling.",
        ) | {"ranks": ranks[slow["name"]]}


def summarize(entries: list[Entry], silent: list[int], *, strict: bool) -> dict[str, Any]:
    """`silent` are the ranks that should have answered and did not."""
    entries = sorted(entries, key=lambda entry: entry["rank"])
    merged: dict[Hashable, Finding] = {}
    for entry in entries:
        for finding in entry["findings"]:
            key = finding["id"], finding["message"]
            merged.setdefault(key, finding | {"ranks": []})["ranks"].append(entry["rank"])
    nodes = _nodes(entries)
    comparison = compare([node for node, _ in nodes])
    findings = [*merged.values(), *_between_nodes(comparison, {n.name: r for n, r in nodes})]
    if silent:
        message = f"No answer came from {ranks_text(silent)}."
        remedy = "Read those ranks' logs, and check that their nodes are up and reach MASTER_ADDR."
        findings.insert(0, error("rank-silent", message, remedy) | {"ranks": silent})
    findings.sort(key=lambda finding: finding["severity"] != "error")
    absent = [{"rank": rank, "answered": False} for rank in silent]
    return {
        "schema_version": SCHEMA_VERSION,
        "ok": not any(strict or finding["severity"] == "error" for finding in findings),
        "findings": findings,
        **comparison,
        "ranks": sorted([*entries, *absent], key=lambda entry: entry["rank"]),
    }
