"""Draws a roofline: the most FLOP/s that code can reach, against its FLOPs per byte read."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from hwcfg._base.units import counted, figure
from hwcfg._measure import compute
from hwcfg._measure.series import Measurement, is_doubtful
from hwcfg._measure.suite import MEMORY_LEVELS
from hwcfg._report.roofline import ram_key, ridges

_DTYPE_COLORS = {"float32": "#1f6fb4", "bfloat16": "#d9661f", "int8": "#2e8b57"}
_LEVEL_COLORS = {"L1": "#cccccc", "L2": "#aaaaaa", "L3": "#808080", "RAM": "#222222"}


def _measured(probes: dict[str, Measurement], keys: dict[str, str]) -> dict[str, Measurement]:
    return {name: probes[key] for name, key in keys.items() if probes.get(key, {}).get("value")}


def _roofs(data: dict[str, Any], *, all_cores: bool) -> dict[str, Measurement]:
    keys = {name: compute.key_of(name, all_cores=all_cores) for name in compute.BYTES_PER_ELEMENT}
    return _measured(data["probes"], keys)


def _slopes(data: dict[str, Any], *, all_cores: bool) -> dict[str, Measurement]:
    caches = {} if all_cores else {n: f"bandwidth_{level}" for level, n in MEMORY_LEVELS.items()}
    return _measured(data["probes"], caches | {"RAM": ram_key(all_cores=all_cores)})


def has_rates(data: dict[str, Any]) -> bool:
    return bool(_roofs(data, all_cores=False) or _roofs(data, all_cores=True))


def _line_style(name: str, result: Measurement) -> dict[str, Any]:
    doubtful = is_doubtful(result)
    return {
        "label": f"{name} {figure(result['value'])} {result['unit']}{'*' if doubtful else ''}",
        "linestyle": ":" if doubtful else "-",
        "color": (_DTYPE_COLORS | _LEVEL_COLORS)[name],
    }


def draw(axes: Axes, data: dict[str, Any], *, all_cores: bool) -> None:
    roofs, slopes = _roofs(data, all_cores=all_cores), _slopes(data, all_cores=all_cores)
    if not (roofs and slopes):
        axes.text(0.5, 0.5, "the roofline was not measured", ha="center", color="#777777")
        axes.set_axis_off()
        return
    gflops = [result["value"] for result in roofs.values()]
    gbps = [result["value"] for result in slopes.values()]
    left, right = min(gflops) / max(gbps) / 4, max(gflops) / min(gbps) * 16
    for name, result in reversed(roofs.items()):
        rate = result["value"]
        axes.plot([rate / max(gbps), right], [rate, rate], **_line_style(name, result))
    for name, result in slopes.items():
        rate = result["value"]
        points = [left, max(gflops) / rate], [left * rate, max(gflops)]
        axes.plot(*points, **_line_style(name, result))
    for ridge in ridges(data, all_cores=all_cores):
        point, color = (ridge.flops_per_byte, ridge.gflops), _DTYPE_COLORS[ridge.dtype]
        axes.plot(*point, "o", color=color, ms=4.5)
        label = f"batch {ridge.batch_size}"
        axes.annotate(label, point, (5, -10), textcoords="offset points", color=color, fontsize=8)

    threads = next(iter(roofs.values()))["setup"]["threads"]
    who = counted(threads, "thread") if all_cores else "one core"
    axes.set_title(f"Roofline of {who}, GFLOP/s", loc="left")
    has_doubts = any(map(is_doubtful, (roofs | slopes).values()))
    axes.set_xlabel(f"FLOPs per byte read{' (* dotted: less reliable)' if has_doubts else ''}")
    axes.set(xscale="log", yscale="log", xlim=(left, right))
    axes.set_ylim(min(gflops) / 16, max(gflops) * 1.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=[1, 3]))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", fontsize=8, frameon=False)
