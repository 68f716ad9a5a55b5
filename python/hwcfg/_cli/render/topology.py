"""Draws the report's topology: a GPU-to-GPU matrix if it fits, or else one line for each GPU."""

import itertools
from typing import Any

from hwcfg._base.units import cpu_list, short_list
from hwcfg._cli.render.sheet import Sheet, keep_together

# The report's `topology` section, and one item of its `gpus` list.
TopologySection = dict[str, Any]
GpuConnections = dict[str, Any]

_LEGEND = {
    "NV": "NV#: that many NVLinks",
    "XGMI": "XGMI: AMD's GPU-to-GPU link",
    "PIX": "PIX: one PCIe switch",
    "PXB": "PXB: several PCIe switches",
    "PHB": "PHB: a host bridge",
    "NODE": "NODE: within a NUMA node",
    "SYS": "SYS: across NUMA nodes",
    "?": "?: unknown",
}


def _nearest_adapter_text(gpu: GpuConnections) -> str:
    nearest = gpu["nearest_adapters"]
    return f"{short_list(nearest, 1)} ({gpu['adapter_distance']})" if nearest else ""


def _matrix_rows(topology: TopologySection) -> list[list[str]]:
    gpus = topology["gpus"]
    labels = [f"GPU{gpu['index']}" for gpu in gpus]
    has_adapters = any(gpu["nearest_adapters"] for gpu in gpus)
    rows = [["", *labels, "CPUs", "nearest adapter" if has_adapters else ""]]
    for gpu, label, distances in zip(gpus, labels, topology["matrix"], strict=False):
        cells = (distance or "?" for distance in distances[: len(gpus)])
        rows.append([label, *cells, gpu["cpu_list"] or "?", _nearest_adapter_text(gpu)])
    return rows


def _align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {' '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def _draw_gpu_list(sheet: Sheet, gpus: list[GpuConnections]) -> None:
    """Draws a line for each GPU. Consecutive GPUs with the same description share one line."""

    def describe(gpu: GpuConnections) -> list[str | None]:
        return [
            gpu["cpu_list"] and f"CPUs {gpu['cpu_list']}",
            gpu["nearest_adapters"] and f"nearest adapter {_nearest_adapter_text(gpu)}",
            gpu["peers"] and f"linked to GPU {cpu_list(gpu['peers'])}",
        ]

    for parts, group in itertools.groupby(gpus, describe):
        sheet.field(f"GPU {cpu_list(gpu['index'] for gpu in group)}", *parts)


def draw(sheet: Sheet, topology: TopologySection) -> None:
    gpus = topology["gpus"]
    if not any(gpu["bridges"] or gpu["peers"] or gpu["numa_node"] is not None for gpu in gpus):
        return
    sheet.heading("Topology")
    codes_shown = {gpu["adapter_distance"] for gpu in gpus}
    rows = _matrix_rows(topology)
    lines = _align_columns(rows)
    if len(gpus) > 1 and max(map(len, lines)) <= sheet.width:
        sheet.line((lines[0], "dim"))
        for line in lines[1:]:
            sheet.line(line)
        codes_shown |= {cell.rstrip("0123456789") for row in rows[1:] for cell in row[1:-2]}
    else:
        _draw_gpu_list(sheet, gpus)
    legend = (keep_together(text) for code, text in _LEGEND.items() if code in codes_shown)
    sheet.hanging("  ", ", ".join(legend), "dim")
