"""Draws a sweep and the roofline with matplotlib."""

import io
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from hwcfg._base.printable import escaped
from hwcfg._base.units import binary_size, counted, figure
from hwcfg._cli.render import roofline

_BLUE, _ORANGE, _GREY, _RED = "#1f6fb4", "#d9661f", "#777777", "#c62828"
_MAX_LABELLED_CPUS = 8


def check_destination(path: Path) -> None:
    """Raises ValueError if no plot could be saved at `path`. Call it before the slow sweep."""
    # PGF needs a LaTeX installation.
    formats = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot {path}: the name must end in one of .{', .'.join(formats)}")
    if path.is_dir():
        raise ValueError(f"--plot {path}: is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def _plot_curve(axes: Axes, points: list[dict[str, Any]], x: str, y: str, color: str) -> None:
    shown = [point for point in points if not point[y]["error"]]
    axes.plot([p[x] for p in shown], [p[y]["value"] for p in shown], "o-", color=color, ms=3.5)
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)


def _plot_by_buffer_size(axes: Axes, sweep: dict[str, Any], key: str, color: str) -> None:
    _plot_curve(axes, sweep["sizes"], "buffer_bytes", key, color)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=16, subs=[4]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: binary_size(size)))
    axes.set_xlabel("Buffer (dashed: reported cache sizes)")
    for check in sweep["caches"]:
        marker, line_color = ("?", _RED) if check["agrees"] is False else ("", _GREY)
        axes.axvline(check["reported_bytes"], color=line_color, linestyle="--", linewidth=0.9)
        axes.annotate(
            f"{check['level'].upper()}{marker}\n{binary_size(check['reported_bytes'])}",
            (check["reported_bytes"], 0.02 if key == "latency" else 0.98),
            xycoords=("data", "axes fraction"),
            xytext=(4, 0),
            textcoords="offset points",
            va="bottom" if key == "latency" else "top",
            color=line_color,
            fontsize=8,
        )


def _plot_core_pairs(axes: Axes, pairs: list[dict[str, Any]]) -> None:
    axes.set_title("Round trip between cores, ns", loc="left")
    cpus = sorted({cpu for pair in pairs for cpu in pair["cpus"]})
    grid = [[math.nan] * len(cpus) for _ in cpus]
    measured = [pair for pair in pairs if not pair["round_trip"]["error"]]
    if not measured:
        axes.text(0.5, 0.5, "needs two usable CPUs", ha="center", color=_GREY)
        axes.set_axis_off()
        return
    for pair in measured:
        first, second = map(cpus.index, pair["cpus"])
        ns = grid[first][second] = grid[second][first] = pair["round_trip"]["value"] * 1000
        if len(cpus) <= _MAX_LABELLED_CPUS:
            for x, y in ((first, second), (second, first)):
                axes.text(x, y, figure(ns), ha="center", va="center", fontsize=8)
    slowest_ns = max(pair["round_trip"]["value"] for pair in measured) * 1000
    # If the cells show numbers, the darkest blues go unused so that the numbers stay legible.
    scale_max = slowest_ns * 1.6 if len(cpus) <= _MAX_LABELLED_CPUS else slowest_ns
    image = axes.imshow(grid, cmap="Blues", vmin=0, vmax=scale_max, aspect="auto")
    if len(cpus) > _MAX_LABELLED_CPUS:
        axes.figure.colorbar(image, ax=axes)
    axes.set_xticks(range(len(cpus)), map(str, cpus), fontsize=8)
    axes.set_yticks(range(len(cpus)), map(str, cpus), fontsize=8)
    axes.set(xlabel="CPU", ylabel="CPU")


def draw(data: dict[str, Any], path: Path) -> None:
    sweep = data["sweep"]
    heights = (4, 2.5, 4) if roofline.has_rates(data) else (4, 2.5)
    picture = Figure(figsize=(11, sum(heights) + 0.5), layout="constrained")
    rows = picture.subplots(len(heights), 2, height_ratios=heights)
    (bandwidth, latency), (threads, pairs), *roofline_rows = rows
    usable, detected = data["limits"]["usable_cpus"], data["virtualization"]["detected"]
    title = (data["platform"]["cpu_model"], usable and counted(usable, "usable CPU"), detected)
    picture.suptitle(
        escaped(", ".join(filter(None, title))), weight="bold", parse_math=False, usetex=False
    )

    _plot_by_buffer_size(bandwidth, sweep, "bandwidth", _BLUE)
    bandwidth.set_title("Read bandwidth of one core, GB/s", loc="left")
    bandwidth.set_ylim(bottom=0)

    _plot_by_buffer_size(latency, sweep, "latency", _ORANGE)
    latency.set_title("Load latency, ns", loc="left")
    latency.set_yscale("log")
    latency.yaxis.set_major_locator(LogLocator(subs=[1, 2, 5]))
    latency.yaxis.set_major_formatter("{x:g}")
    latency.yaxis.set_minor_formatter(NullFormatter())

    _plot_curve(threads, sweep["threads"], "threads", "bandwidth", _BLUE)
    threads.set_title("RAM bandwidth, GB/s", loc="left")
    threads.set_xlabel("Threads")
    threads.set_ylim(0, threads.get_ylim()[1] * 1.1)
    threads.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    _plot_core_pairs(pairs, sweep["pairs"])

    for one_core, all_cores in roofline_rows:
        roofline.draw(one_core, data, all_cores=False)
        roofline.draw(all_cores, data, all_cores=True)

    # The image is rendered in memory first, so that a failure leaves an existing file intact.
    drawn = io.BytesIO()
    picture.savefig(drawn, format=path.suffix[1:].lower(), dpi=110)
    path.write_bytes(drawn.getvalue())
