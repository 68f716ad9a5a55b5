"""Prints the result of `hwcfg explain`."""

import time
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from hwcfg._base.printable import escaped
from hwcfg._base.units import binary_size, counted, duration, figure, short_list
from hwcfg._cli.render.sheet import Sheet
from hwcfg._watch import status, summary
from hwcfg._watch.explanation import Explanation, Node, NodeFinding
from hwcfg._watch.process_rows import ProcessRows, most_important
from hwcfg._watch.record import Record

_MAX_PROCESSES = 10
_MAX_MESSAGES_OF_ONE_NODE, _MAX_MESSAGES_OF_A_JOB = 8, 2
_MIN_NAME_WIDTH = 12
_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_STATES = {"running": "running", "detached": "detached", "broken-off": "breaks off"}


def show(records: Sequence[Record], explanation: Explanation) -> None:
    sheet, nodes = Sheet(), explanation.nodes
    if len(nodes) == 1:
        _draw_node(sheet, nodes[0])
        _draw_processes(sheet, records[0], "Processes")
    else:
        _draw_nodes(sheet, nodes)
        failed = (index for index, node in enumerate(nodes) if node.failed)
        index = explanation.findings[0].node if explanation.findings else next(failed, 0)
        _draw_processes(sheet, records[index], f"Processes on {host_name(nodes[index])}")
    for group in grouped([*explanation.findings, *explanation.notes]):
        _draw_findings(sheet, group, nodes)
    _draw_verdict(sheet, explanation)
    sheet.show()


def host_name(node: Node) -> str:
    return node.host[:64] or "an unknown host"


def grouped(findings: Sequence[NodeFinding]) -> list[list[NodeFinding]]:
    """Gathers the findings that have the same id and severity, and keeps their order."""
    groups: dict[tuple[str, str], list[NodeFinding]] = {}
    for item in findings:
        groups.setdefault((item.finding.id, item.finding.severity), []).append(item)
    return list(groups.values())


def _clock_time(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(seconds))
    except (OSError, OverflowError, ValueError):  # Windows has no dates after the year 3000.
        return "an unknown time"


def _since(started: float) -> str:
    return f" from {_clock_time(started)}" if started else ""


def _draw_node(sheet: Sheet, node: Node) -> None:
    sheet.hanging("", f"Watched on {host_name(node)}{_since(node.started)}.", "bold")
    sheet.hanging("", node.outcome, "bold")
    sheet.line()
    sheet.hanging("  Peak memory  ", summary.memory_words(node.usage))
    sheet.hanging("  CPU use      ", summary.cpu_words(node.usage))
    for gpu in node.usage.gpus:
        if gpu.used_by_job:
            sheet.hanging(f"  GPU {gpu.gpu:<8} ", summary.gpu_words(gpu))
    if names := dict.fromkeys(gpu.name[:64] for gpu in node.usage.gpus if gpu.name):
        sheet.hanging("  GPU model    ", short_list([*names], 2))
    sheet.hanging("  ", summary.unused_gpus_words(node.usage), "dim")


def _draw_table(sheet: Sheet, rows: Sequence[Sequence[str]], styles: Sequence[str]) -> None:
    """Draws a heading and its rows. The first column has names, which are cut if they must be."""
    rows = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = sheet.width - sum(width + 2 for width in widths[1:])
    name_width = min(widths[0], max(room, _MIN_NAME_WIDTH))
    for number, (name, *cells) in enumerate(rows):
        if cell_len(name) > name_width:
            name = set_cell_size(name, name_width - 3) + "..."
        name = set_cell_size(name, name_width)
        figures = "".join(f"  {c:>{width}}" for c, width in zip(cells, widths[1:], strict=True))
        if number == 0:
            sheet.heading(name, figures)
        else:
            sheet.line((name + figures, styles[number - 1]))


def _node_row(node: Node, *, with_gpus: bool) -> list[str]:
    usage = node.usage
    ending = "ended" if node.exit_code is None else f"status {node.exit_code}"
    memory = cpus = "unknown"
    if usage.peak_memory_bytes is not None and usage.memory_limit_bytes:
        memory = (
            f"{binary_size(usage.peak_memory_bytes)} of {binary_size(usage.memory_limit_bytes)}"
        )
    if usage.mean_cpus is not None:
        cpus = figure(usage.mean_cpus) + (f" of {usage.cpu_share:g}" if usage.cpu_share else "")
    end = _STATES.get(node.state) or node.signal or ending
    row = [f"  {host_name(node)}", end, duration(node.seconds), memory, cpus]
    if with_gpus:
        uses = [g.utilization for g in usage.gpus if g.used_by_job and g.utilization is not None]
        none = "unknown" if any(gpu.used_by_job for gpu in usage.gpus) else "none"
        row.append(summary.percent(sum(uses) / len(uses)) if uses else none)
    return row


def _draw_nodes(sheet: Sheet, nodes: Sequence[Node]) -> None:
    started = min((node.started for node in nodes if node.started), default=0.0)
    hosts = len({node.host for node in nodes})
    records = "" if hosts == len(nodes) else f", in {counted(len(nodes), 'record')},"
    sheet.hanging("", f"Watched on {counted(hosts, 'node')}{records}{_since(started)}.", "bold")
    if failed := [node for node in nodes if node.failed]:
        first = min(failed, key=lambda node: node.started + node.seconds)
        lead = "First on" if len(failed) > 1 else "On"
        sheet.hanging("", f"{lead} {host_name(first)}: {first.outcome}", "bold")
    with_gpus = any(node.usage.gpus for node in nodes)
    heading = ["Nodes", "End", "After", "Peak memory", "CPUs", *["GPU use"] * with_gpus]
    rows = [_node_row(node, with_gpus=with_gpus) for node in nodes]
    _draw_table(sheet, [heading, *rows], ["red" * node.failed for node in nodes])
    used = [gpu for node in nodes for gpu in node.usage.gpus if gpu.used_by_job]
    if used:
        fullest = max(used, key=lambda gpu: gpu.peak_memory_bytes or 0)
        energies = [gpu.energy_joules for gpu in used if gpu.energy_joules is not None]
        energy = summary.energy_words(sum(energies)) if len(energies) == len(used) else "unknown"
        totals = f"highest peak memory {summary.gpu_memory_words(fullest)}, energy {energy}"
        sheet.hanging("  ", f"{counted(len(used), 'GPU')}: {totals}")


def _ending(record: Record, process: int) -> str:
    ended = record.exits.get(process)
    if ended is None or ended.status is None:
        return ""
    number = status.signal_of(ended.status)
    return status.signal_name(number) if number else f"status {status.exit_code_of(ended.status)}"


def _draw_processes(sheet: Sheet, record: Record, title: str) -> None:
    processes = ProcessRows(record).of_whole_run()
    shown = most_important(processes, _MAX_PROCESSES)
    if not shown:
        return
    rows = [[title, "Peak own memory", "CPUs", "End"]]
    for process in shown:
        cpus = "unknown" if process.cpus is None else figure(process.cpus)
        memory = binary_size(process.own_bytes)
        rows.append([f"  {process.title}", memory, cpus, _ending(record, process.id)])
    has_endings = any(row[-1] for row in rows[1:])
    _draw_table(sheet, rows if has_endings else [row[:-1] for row in rows], [""] * len(shown))
    if len(processes) > len(shown):
        sheet.line((f"  and {len(processes) - len(shown):,} more", "dim"))


def _when(item: NodeFinding, nodes: Sequence[Node]) -> str:
    started, seconds = nodes[item.node].started, item.finding.time
    return f"after {duration(seconds)}" + (
        f" ({_clock_time(started + seconds)})" if started else ""
    )


def _draw_findings(sheet: Sheet, group: list[NodeFinding], nodes: Sequence[Node]) -> None:
    """Draws findings with one id under one title. A text that several share is drawn once."""
    first, is_job = group[0].finding, len(nodes) > 1
    by_message: dict[str, list[NodeFinding]] = {}
    for item in group:
        by_message.setdefault(item.finding.message, []).append(item)
    shown = [*by_message.values()][
        : _MAX_MESSAGES_OF_A_JOB if is_job else _MAX_MESSAGES_OF_ONE_NODE
    ]
    when = "" if first.severity == "note" else f"  {_when(group[0], nodes)}"
    sheet.line()
    sheet.line((f"{first.severity} {first.id}", _STYLES[first.severity]), (when, "dim"))
    for same in shown:
        finding, where = same[0].finding, []
        if is_job and first.id != "not-one-job":
            where.append(f"on {_hosts(same, nodes)}")
        if when and same[0] is not group[0]:
            where.append(f"after {duration(finding.time)}")
        lead = " ".join(where)
        sheet.hanging("  ", f"{lead[:1].upper()}{lead[1:]}{': ' * bool(lead)}{finding.message}")
        for stack in finding.stacks:
            sheet.hanging("    ", stack, "dim")
    if rest := [item for same in [*by_message.values()][len(shown) :] for item in same]:
        hosts = f" on {_hosts(rest, nodes)}" if is_job else ""
        sheet.hanging("  ", f"and {len(rest):,} similar{hosts}; see --json", "dim")
    for remedy in dict.fromkeys(same[0].finding.remedy for same in shown):
        sheet.hanging("  ", remedy, "cyan")


def _hosts(findings: Sequence[NodeFinding], nodes: Sequence[Node]) -> str:
    return short_list([*dict.fromkeys(host_name(nodes[item.node]) for item in findings)], 3)


def _draw_verdict(sheet: Sheet, explanation: Explanation) -> None:
    nodes, findings = explanation.nodes, explanation.findings
    errors = sum(finding.severity == "error" for _, finding in findings)
    sentences = []
    if findings:
        warnings = counted(len(findings) - errors, "warning")
        sentences.append(f"Found {counted(errors, 'error')} and {warnings}.")
    failed = [node for node in nodes if node.failed]
    if failed and not errors:
        broken = sum(node.state == "broken-off" for node in failed)
        what = "The record breaks off" if broken == len(failed) else "The job failed"
        sentences.append(what + (f" on {counted(len(failed), 'node')}." if nodes[1:] else "."))
    sentences.append(summary.verdict_of(explanation))
    colour = "red" if errors or failed else "yellow" if findings else "green"
    sheet.line()
    sheet.hanging("", " ".join(filter(None, sentences)), f"bold {colour}")
