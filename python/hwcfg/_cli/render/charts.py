"""The page's measurements, as bars."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base.units import binary_size, counted, figure
from hwcfg._cli.render.sheet import Sheet
from hwcfg._cli.render.terminal import bar
from hwcfg._measure.gpu_copies import DIRECTIONS, key_of
from hwcfg._measure.series import Measurement
from hwcfg._measure.suite import RUNGS

_WARNINGS = {
    "busy": "other programs took the CPU",
    "throttled": "the CPU quota throttled the probe",
    "noisy": "the samples disagree",
    "memory_capped": "too little memory for a full-sized buffer",
    "assumed_cache": "no such cache is reported, so a typical size is assumed",
}
_LABEL, _BUFFER, _RATE, _LATENCY = 18, 9, 13, 10


class _Row(NamedTuple):
    label: str
    bandwidth: Measurement
    latency: Measurement | None = None


def _plus_or_minus(result: Measurement) -> str:
    return "" if result["spread"] is None else f"±{result['spread'] / 2:.0%}"


class _Charts:
    """Marks each doubtful figure with a star, and explains the stars once."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self._flags: set[str] = set()

    def star(self, result: Measurement) -> str:
        doubts = _WARNINGS.keys() & result["flags"]
        self._flags |= doubts
        return "*" if doubts else ""

    def footnote(self) -> None:
        if reasons := [text for flag, text in _WARNINGS.items() if flag in self._flags]:
            self.sheet.hanging("  * ", f"Doubtful: {'; '.join(reasons)}.", "yellow")

    def _without_columns(self, title: str, rows: Sequence[_Row]) -> None:
        self.sheet.heading(title)
        for label, rate, latency in rows:
            size = rate["setup"].get("buffer_bytes")
            self.sheet.field(
                label,
                rate["error"] and f"not measured: {rate['error']}",
                size and binary_size(size),
                rate["value"] and f"{rate['value']:.1f} GB/s{self.star(rate)}",
                _plus_or_minus(rate),
                latency
                and latency["value"]
                and f"{figure(latency['value'])} ns{self.star(latency)}",
            )

    def bars(self, title: str, rows: Sequence[_Row]) -> None:
        width = self.sheet.width - _LABEL - _BUFFER - _RATE - _LATENCY - 3
        if width < 0:
            self._without_columns(title, rows)
            return
        columns = f"{'buffer':>{_BUFFER}}  {'':{width}}{'GB/s':>7}{'':6}"
        if any(row.latency for row in rows):
            columns += f"{'latency':>{_LATENCY}}"
        self.sheet.heading(title.ljust(_LABEL), columns)
        top = max(row.bandwidth["value"] or 0 for row in rows) or 1
        for label, rate, latency in rows:
            lead = f"  {label} ".ljust(_LABEL)
            if rate["error"]:
                self.sheet.hanging(lead, f"not measured: {rate['error']}", "yellow")
                continue
            size = rate["setup"].get("buffer_bytes")
            timed = latency and latency["value"]
            self.sheet.line(
                lead,
                (f"{binary_size(size) if size else '':>{_BUFFER}}  ", "dim"),
                (bar(rate["value"] / top, width).ljust(width) if width else "", "green"),
                (f"{rate['value']:7.1f}", "bold"),
                (f"{self.star(rate):1}", "yellow"),
                (f"{_plus_or_minus(rate):5}", "dim"),
                f"{figure(timed):>{_LATENCY - 3}} ns" if timed else "",
                (self.star(latency) if latency else "", "yellow"),
            )

    def microseconds(self, result: Measurement, suffix: str = "") -> str | None:
        if result["error"]:
            return None
        return f"{figure(result['value'])}\xa0µs{self.star(result)}{suffix}"


def _ladder(charts: _Charts, probes: dict[str, Measurement]) -> None:
    rows = [
        _Row(name, probes[f"bandwidth_{rung}"], probes[f"latency_{rung}"])
        for rung, name in RUNGS.items()
    ]
    together = probes["bandwidth_dram_all_cores"]
    if (threads := together["setup"].get("threads")) != 1:
        rows.append(_Row(f"RAM, {threads or 'all'} threads", together))
    charts.bars("Read speed", rows)
    trips = (
        charts.microseconds(probes["sync_block"], " sleeping"),
        charts.microseconds(probes["sync_spin"], " spinning"),
    )
    said = ", ".join(filter(None, trips)) or f"not measured: {probes['sync_block']['error']}"
    charts.sheet.hanging("  Thread round trip  ", said)


def _gpu_copies(charts: _Charts, data: dict[str, Any]) -> None:
    found = {
        gpu["index"]: {
            name: result
            for key, name in DIRECTIONS.items()
            if (result := data["probes"].get(key_of(gpu["index"], key)))
        }
        for gpu in data["gpus"]
    }
    if any(found.values()):
        charts.sheet.heading("GPU copies", "  GB/s" + ", all GPUs at once" * (len(found) > 1))
    for index, results in found.items():
        parts = [
            f"not measured: {r['error']}"
            if r["error"]
            else f"{name} {r['value']:.1f}{charts.star(r)}"
            for name, r in results.items()
        ]
        if parts:
            charts.sheet.field(f"GPU {index}", *dict.fromkeys(parts))


def _pairs(charts: _Charts, pairs: list[dict[str, Any]]) -> None:
    trips = sorted(
        (pair for pair in pairs if not pair["round_trip"]["error"]),
        key=lambda pair: pair["round_trip"]["value"],
    )
    if not trips:
        return
    charts.sheet.heading("Between cores", f"  spinning round trip, {counted(len(trips), 'pair')}")
    picks = {"Nearest": trips[0], "Median": trips[len(trips) // 2], "Farthest": trips[-1]}
    for label, pair in picks.items() if len(trips) > 1 else [("Pair", trips[0])]:
        cpus = "CPUs {} and {}".format(*pair["cpus"])
        charts.sheet.field(label, charts.microseconds(pair["round_trip"]), cpus)


def _sweep(charts: _Charts, sweep: dict[str, Any]) -> None:
    ends = {check["measured_bytes"]: check["level"].upper() for check in sweep["caches"]}
    rows = []
    for point in sweep["sizes"]:
        level = ends.get(point["buffer_bytes"])
        rows.append(_Row(f"{level} ends" if level else "", point["bandwidth"], point["latency"]))
    charts.bars("By buffer size", rows)
    for check in sweep["caches"]:
        charts.sheet.bullet(check["note"], "" if check["agrees"] else "yellow")
    rows = [_Row(counted(p["threads"], "thread"), p["bandwidth"]) for p in sweep["threads"]]
    charts.bars("RAM by threads", rows)
    _pairs(charts, sweep["pairs"])


def draw(sheet: Sheet, data: dict[str, Any]) -> None:
    charts = _Charts(sheet)
    if data["probes"]:
        _ladder(charts, data["probes"])
        _gpu_copies(charts, data)
    if "sweep" in data:
        _sweep(charts, data["sweep"])
    charts.footnote()
    # No sample shows what a neighbour or the hypervisor keeps the same for a whole report.
    if data["probes"] and data["virtualization"]["detected"]:
        sheet.hanging("  ", "On a shared host, RAM and round trips vary more between runs.", "dim")
