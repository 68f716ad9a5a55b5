"""The report's topology: a matrix of the GPUs where it fits, else a line for each."""

import itertools
from typing import Any

from hwcfg._base.units import cpu_list, some_of
from hwcfg._cli.render.sheet import Sheet

Entry = dict[str, Any]

_LEGEND = {
    "NV": "NV#: that many NVLinks",
    "XGMI": "XGMI: AMD's own link",
    "PIX": "PIX: one PCIe switch",
    "PXB": "PXB: several switches",
    "PHB": "PHB: a host bridge",
    "NODE": "NODE: within a NUMA node",
    "SYS": "SYS: across NUMA nodes",
    "?": "?: unknown",
}


def _adapter(gpu: Entry) -> str:
    nearest = gpu["nearest_adapters"]
    return f"{some_of(nearest, 1)} ({gpu['adapter_distance']})" if nearest else ""


def _table(topology: Entry) -> list[list[str]]:
    gpus = topology["gpus"]
    labels = [f"GPU{gpu['index']}" for gpu in gpus]
    rows = [["", *labels, "CPUs", "nearest adapter" * any(map(_adapter, gpus))]]
    for gpu, label, distances in zip(gpus, labels, topology["matrix"], strict=False):
        cells = (distance or "?" for distance in distances[: len(gpus)])
        rows.append([label, *cells, gpu["cpu_list"] or "?", _adapter(gpu)])
    return rows


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {' '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def _lines(sheet: Sheet, gpus: list[Entry]) -> None:
    def parts(gpu: Entry) -> list[str | None]:
        return [
            gpu["cpu_list"] and f"CPUs {gpu['cpu_list']}",
            _adapter(gpu) and f"nearest adapter {_adapter(gpu)}",
            gpu["peers"] and f"linked to GPU {cpu_list(gpu['peers'])}",
        ]

    for shown, group in itertools.groupby(gpus, parts):
        sheet.field(f"GPU {cpu_list(gpu['index'] for gpu in group)}", *shown)


def draw(sheet: Sheet, topology: Entry) -> None:
    gpus = topology["gpus"]
    if not any(gpu["bridges"] or gpu["peers"] or gpu["numa_node"] is not None for gpu in gpus):
        return
    sheet.heading("Topology")
    used = {gpu["adapter_distance"] for gpu in gpus}
    rows = _table(topology)
    lines = _aligned(rows)
    if len(gpus) > 1 and max(map(len, lines)) <= sheet.width:
        sheet.line((lines[0], "dim"))
        for line in lines[1:]:
            sheet.line(line)
        used |= {cell.rstrip("0123456789") for row in rows[1:] for cell in row[1:-2]}
    else:
        _lines(sheet, gpus)
    legend = (text.replace(" ", "\xa0") for name, text in _LEGEND.items() if name in used)
    sheet.hanging("  ", ", ".join(legend), "dim")
