"""Plots a run's memory, CPUs and GPUs over time with matplotlib, and marks its findings."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hwcfg._base.printable import escaped
from hwcfg._base.units import GIB, counted
from hwcfg._cli.render.explanation import grouped, host_name
from hwcfg._watch.explanation import Explanation, Node
from hwcfg._watch.process_rows import busy_cpus
from hwcfg._watch.record import Record
from hwcfg._watch.sample import GpuUsage, Sample
from hwcfg._watch.saved_run import gap_between
from hwcfg._watch.usage import gpu_utilization, memory_use

_LINE_COLOURS = (
    *("#1f6fb4", "#2a9d5c", "#7b52ab", "#17a5b8"),
    *("#8c564b", "#d96bb0", "#9a9a1e", "#22335c"),
)
_GREY, _LIMIT_COLOUR = "#b5b5b5", "#444444"
_MARK_COLOURS = {"error": "#c62828", "warning": "#d97a00"}
_MAX_POINTS, _MAX_MARKS = 600, 8
_MIN_POINT_SECONDS = 0.2
# A run longer than the first gets a second column for its end, which would otherwise be one pixel.
_LONG_RUN_SECONDS, _CLOSE_UP_SECONDS = 3600, 300
# A limit is left off the scale if it would squeeze the use into less than this part of the height.
_MIN_FILL = 0.1
_TIME_UNITS = ((3 * 86400, 86400, "Days"), (3 * 3600, 3600, "Hours"), (180, 60, "Minutes"))
_MEMORY, _CPUS = "Memory without the page cache, GiB", "Busy CPUs"
_GPU_MEMORY, _GPU_USE, _GPU_POWER = "GPU memory, GiB", "GPU use, %", "GPU power, W"


class _Window(NamedTuple):
    """The span of one column, in seconds since the first watch began, and its axis's unit."""

    start: float
    stop: float
    zero: float
    unit: float
    label: str

    def x(self, seconds: float) -> float:
        return (seconds - self.zero) / self.unit


class _Curve(NamedTuple):
    """One line. A rate has one value for the span between each two times.

    Attributes:
        gpu: The GPU that it is about, if any.
        kind: "level", "rate", "limit", or "part" for the job's part of a level.
    """

    panel: str
    kind: str
    values: list[float | None]
    label: str = ""
    gpu: int | None = None


def draw(records: Sequence[Record], explanation: Explanation, path: Path) -> None:
    # Names from a record stay text, and one with a character that the font lacks is no error.
    settings = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        # The image is rendered in memory first, so that a failure leaves an existing file intact.
        drawn = io.BytesIO()
        picture_of(records, explanation).savefig(drawn, format=path.suffix[1:].lower(), dpi=110)
    path.write_bytes(drawn.getvalue())


def picture_of(records: Sequence[Record], explanation: Explanation) -> Figure:
    nodes, offsets = explanation.nodes, _offsets(records)
    windows = _windows(max(at + node.seconds for at, node in zip(offsets, nodes, strict=True)))
    has_gpus = any(gpu.used_by_job for node in nodes for gpu in node.usage.gpus)
    panels = [_MEMORY, _CPUS, *[_GPU_MEMORY, _GPU_USE, _GPU_POWER] * has_gpus]
    picture = Figure(figsize=(12, 2 + 1.7 * len(panels)), layout="constrained")
    picture.suptitle(textwrap.fill(escaped(_title(explanation)), 110), weight="bold", fontsize=11)
    ratios = (3, 1)[: len(windows)]
    grid = picture.subplots(
        len(panels), len(windows), sharex="col", sharey="row", squeeze=False, width_ratios=ratios
    )
    styles = _node_styles(explanation)
    for column, window in zip(grid.T, windows, strict=True):
        axes_by_panel = dict(zip(panels, column, strict=True))
        for record, node, offset, style in zip(records, nodes, offsets, styles, strict=True):
            _plot_node(axes_by_panel, window, record, node, offset, style)
        _mark_findings(column, window, explanation, offsets)
        margin = (window.stop - window.start) / 100
        column[-1].set_xlim(window.x(window.start), window.x(window.stop + margin))
        column[-1].set_xlabel(window.label)
    for panel, row in zip(panels, grid, strict=True):
        _finish_panel(panel, row)
    return picture


def _title(explanation: Explanation) -> str:
    nodes = explanation.nodes
    if len(nodes) == 1:
        return f"{host_name(nodes[0])}: {nodes[0].outcome}"
    failed = sum(node.failed for node in nodes)
    return counted(len(nodes), "node") + (
        f", of which {failed:,} failed or broke off" * bool(failed)
    )


def _offsets(records: Sequence[Record]) -> list[float]:
    """Returns each record's start on the time axis. Records of different jobs all start at 0."""
    starts = [record.header.started for record in records]
    if gap_between(records):
        return [0.0] * len(records)
    first = min(filter(None, starts), default=0.0)
    return [max(start - first, 0.0) for start in starts]


def _windows(seconds: float) -> list[_Window]:
    seconds = max(seconds, 0.1)
    unit, name = next((u[1:] for u in _TIME_UNITS if seconds >= u[0]), (1, "Seconds"))
    whole = _Window(0, seconds, 0, unit, f"{name} since the watch began")
    if seconds < _LONG_RUN_SECONDS:
        return [whole]
    return [whole, _Window(seconds - _CLOSE_UP_SECONDS, seconds, seconds, 60, "The last minutes")]


def _node_styles(explanation: Explanation) -> list[tuple[str, str] | None]:
    """Returns each node's colour and label. Among many nodes, only those with trouble get one."""
    nodes = explanation.nodes
    if len(nodes) == 1:
        return [None]
    named = list(range(len(nodes)))
    if len(nodes) > len(_LINE_COLOURS):
        failed = [index for index in named if nodes[index].failed]
        named = [*dict.fromkeys([item.node for item in explanation.findings] + failed)][:4]
    colours = dict(zip(named, _LINE_COLOURS, strict=False))
    rest = counted(len(nodes) - len(named), "other node" if named else "node")
    return [
        (colours[index], escaped(host_name(node)[:32])) if index in colours else (_GREY, rest)
        for index, node in enumerate(nodes)
    ]


def _buckets(samples: list[Sample]) -> list[list[Sample]]:
    """Gathers samples that would share a pixel. The first one stays alone, as a rate's start."""
    if len(samples) <= 1:
        return [[sample] for sample in samples]
    span = max((samples[-1].time - samples[0].time) / _MAX_POINTS, _MIN_POINT_SECONDS)
    buckets = [samples[:1], []]
    for sample in samples[1:]:
        buckets[-1].append(sample)
        if sample.time - buckets[-2][-1].time >= span:
            buckets.append([])
    # The rest is too short for a rate of its own.
    rest = buckets.pop()
    buckets[-1] += rest
    return buckets


def _peaks(
    buckets: list[list[Sample]], value_of: Callable[[Sample], float | None], unit: int = 1
) -> list[float | None]:
    known = ([v for v in map(value_of, bucket) if v is not None] for bucket in buckets)
    return [max(values) / unit if values else None for values in known]


def _host_curves(buckets: list[list[Sample]], node: Node) -> Iterator[_Curve]:
    scope = node.usage.memory_scope or "host"

    def memory(field: str) -> list[float | None]:
        return _peaks(buckets, lambda s: getattr(memory_use(s.system, scope), field, None), GIB)

    yield _Curve(_MEMORY, "level", memory("used_bytes"), f"the whole {scope}")
    yield _Curve(_MEMORY, "limit", memory("limit_bytes"), "limit")
    yield _Curve(_MEMORY, "part", _peaks(buckets, lambda s: s.system.job_bytes, GIB), "the job")
    busy = [
        busy_cpus(after.system.cpu_ms - before.system.cpu_ms, after.time - before.time)
        for before, after in itertools.pairwise(bucket[-1] for bucket in buckets)
    ]
    yield _Curve(_CPUS, "rate", busy, "the job")
    yield _Curve(_CPUS, "limit", _peaks(buckets, lambda s: s.system.cpu_share), "share")


def _watts(before: GpuUsage, after: GpuUsage, seconds: float) -> float | None:
    """Returns the average power if the card counts its energy, and else the last reading."""
    if before.energy_mj is not None and after.energy_mj is not None and seconds >= 2:
        return max(after.energy_mj - before.energy_mj, 0) / 1000 / seconds
    return None if after.power_mw is None else after.power_mw / 1000


def _gpu_curves(buckets: list[list[Sample]], gpu: int, total: int | None) -> Iterator[_Curve]:
    def reading(sample: Sample) -> GpuUsage:
        return next((usage for usage in sample.gpus if usage.gpu == gpu), None) or GpuUsage(gpu)

    uses, watts = [], []
    for before, after in itertools.pairwise(bucket[-1] for bucket in buckets):
        use = gpu_utilization(reading(before), reading(after))
        uses.append(None if use is None else 100 * use)
        watts.append(_watts(reading(before), reading(after), after.time - before.time))
    memory, label = _peaks(buckets, lambda sample: reading(sample).memory_bytes, GIB), f"GPU {gpu}"
    yield _Curve(_GPU_MEMORY, "level", memory, label, gpu)
    yield _Curve(_GPU_MEMORY, "limit", [total / GIB if total else None] * len(buckets), "capacity")
    yield _Curve(_GPU_USE, "rate", uses, gpu=gpu)
    yield _Curve(_GPU_POWER, "rate", watts, gpu=gpu)


def _plot_node(
    axes_by_panel: dict[str, Axes],
    window: _Window,
    record: Record,
    node: Node,
    offset: float,
    style: tuple[str, str] | None,
) -> None:
    """Draws one node's curves, in the colour of `style` if there are several nodes."""
    buckets = _buckets(record.samples_between(window.start - offset, window.stop - offset + 1))
    times = [window.x(offset + bucket[-1].time) for bucket in buckets]
    curves = [*_host_curves(buckets, node)]
    for gpu in node.usage.gpus:
        if gpu.used_by_job:
            curves += _gpu_curves(buckets, gpu.gpu, gpu.total_bytes)
    for curve in curves:
        if all(value is None for value in curve.values) or (style and curve.kind == "part"):
            continue
        values = [math.nan if value is None else value for value in curve.values]
        colour, label = _LINE_COLOURS[(curve.gpu or 0) % len(_LINE_COLOURS)], curve.label
        if curve.kind == "limit":
            colour = _LIMIT_COLOUR
        elif style:
            colour, label = style[0], style[1] if curve.panel == _MEMORY else ""
        elif curve.panel == _MEMORY and curve.kind == "level":
            colour = _LINE_COLOURS[1]
        axes_by_panel[curve.panel].plot(
            times,
            values[:1] + values if curve.kind == "rate" else values,
            color=colour,
            label=label,
            gid=curve.kind,
            linewidth=1 if curve.kind == "limit" or colour == _GREY else 1.4,
            linestyle="--" if curve.kind == "limit" else "-",
            drawstyle="steps-pre" if curve.kind == "rate" else "default",
            marker="." if curve.kind in ("level", "part") and len(times) < 20 else "",
            zorder=1.8 if colour == _GREY else 2,
        )


def _mark_findings(
    column: Sequence[Axes], window: _Window, explanation: Explanation, offsets: list[float]
) -> None:
    """Draws a line through all panels where each kind of finding first appears, and names it."""
    marks = []
    for group in grouped(explanation.findings)[:_MAX_MARKS]:
        times = (min(offsets[node] + finding.time, window.stop) for node, finding in group)
        if visible := [seconds for seconds in times if seconds >= window.start]:
            marks.append((min(visible), group[0].finding))
    for row, (seconds, finding) in enumerate(sorted(marks, key=lambda mark: mark[0])):
        colour, x = _MARK_COLOURS[finding.severity], window.x(seconds)
        for axes in column:
            axes.axvline(x, color=colour, linewidth=1.1, linestyle=":", gid="finding")
        is_late = seconds > (window.start + window.stop) / 2
        column[0].annotate(
            finding.id,
            (x, 1),
            xycoords=("data", "axes fraction"),
            xytext=(0, 20 + 12 * row),
            textcoords="offset points",
            ha="right" if is_late else "left",
            color=colour,
            fontsize=9,
            weight="bold",
            arrowprops={
                "arrowstyle": "-",
                "color": colour,
                "linestyle": ":",
                "relpos": (int(is_late), 0),
                "shrinkA": 0,
                "shrinkB": 0,
            },
        )


def _highest(lines: Iterable[Line2D]) -> float:
    return max((float(np.nanmax(line.get_ydata())) for line in lines), default=0.0)


def _finish_panel(panel: str, row: Sequence[Axes]) -> None:
    """Sets the title, scale and legend of one row."""
    lines = [line for axes in row for line in axes.lines if line.get_gid() != "finding"]
    limit = _highest(line for line in lines if line.get_gid() == "limit")
    use = _highest(line for line in lines if line.get_gid() != "limit")
    is_off_scale = 0 < use < limit * _MIN_FILL
    top = 100 if panel == _GPU_USE else use * 1.2 if is_off_scale else max(use, limit)
    row[0].set_ylim(0, top * 1.06 or 1)
    row[0].set_title(panel, loc="left", fontsize=10, y=1)
    for axes in row:
        axes.grid(axis="y", color="#ececec")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    if all(line.get_gid() == "limit" for line in lines):
        row[0].text(0.5, 0.5, "not recorded", ha="center", color=_GREY, transform=row[0].transAxes)
    handles = {}
    for line in sorted(lines, key=lambda x: (x.get_gid() == "limit", x.get_color() == _GREY)):
        label = str(line.get_label())
        if line.get_gid() == "limit" and is_off_scale:
            label += f": {limit:.4g}, off the scale"
        # matplotlib names a line without a label "_child0".
        if not label.startswith("_child"):
            handles[label] = line
    if handles:
        row[-1].legend(
            handles.values(),
            handles.keys(),
            loc="upper left",
            bbox_to_anchor=(1.005, 1.05),
            ncols=1 + (len(handles) - 1) // 9,
            fontsize=8,
            labelspacing=0.25,
            frameon=False,
        )
