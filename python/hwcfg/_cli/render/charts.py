"""Draws the report's measurements in the terminal, as tables with bar charts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base.units import binary_size, counted, figure
from hwcfg._cli.render.sheet import Sheet, keep_together
from hwcfg._cli.render.terminal import bar
from hwcfg._measure import compute
from hwcfg._measure.gpu_copies import DIRECTIONS, key_of
from hwcfg._measure.series import DOUBTS, Measurement
from hwcfg._measure.suite import MEMORY_LEVELS

_FOOTNOTE = "Less reliable, so no conclusion rests on it"
_LABEL_WIDTH, _BUFFER_WIDTH, _RATE_WIDTH, _LATENCY_WIDTH = 18, 9, 13, 10


class _Row(NamedTuple):
    label: str
    bandwidth: Measurement
    latency: Measurement | None = None


def _plus_or_minus(result: Measurement) -> str:
    return "" if result["spread"] is None else f"±{result['spread'] / 2:.0%}"


class _Charts:
    """Draws measurements, marks the flagged ones with a star, and explains them in one footnote."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self._flags: set[str] = set()

    def star(self, result: Measurement) -> str:
        """Returns "*" if the measurement is flagged, and saves its flags for the footnote."""
        flags = DOUBTS.keys() & result["flags"]
        self._flags |= flags
        return "*" if flags else ""

    def footnote(self) -> None:
        if reasons := [text for flag, text in DOUBTS.items() if flag in self._flags]:
            self.sheet.hanging("  * ", f"{_FOOTNOTE}: {'; '.join(reasons)}.", "yellow")

    def _narrow_layout(self, title: str, rows: Sequence[_Row]) -> None:
        """Draws the rows as wrapped text, for a terminal that is too narrow for the table."""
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
        text_width = _LABEL_WIDTH + _BUFFER_WIDTH + _RATE_WIDTH + _LATENCY_WIDTH + 3
        bar_width = self.sheet.width - text_width
        if bar_width < 0:
            self._narrow_layout(title, rows)
            return
        columns = f"{'buffer':>{_BUFFER_WIDTH}}  {'':{bar_width}}{'GB/s':>7}{'':6}"
        if any(row.latency for row in rows):
            columns += f"{'latency':>{_LATENCY_WIDTH}}"
        self.sheet.heading(title.ljust(_LABEL_WIDTH), columns)
        fastest = max(row.bandwidth["value"] or 0 for row in rows) or 1
        for label, rate, latency in rows:
            lead = f"  {label} ".ljust(_LABEL_WIDTH)
            if rate["error"]:
                self.sheet.hanging(lead, f"not measured: {rate['error']}", "yellow")
                continue
            size = rate["setup"].get("buffer_bytes")
            latency_ns = latency and latency["value"]
            drawn_bar = bar(rate["value"] / fastest, bar_width) if bar_width else ""
            self.sheet.line(
                lead,
                (f"{binary_size(size) if size else '':>{_BUFFER_WIDTH}}  ", "dim"),
                (drawn_bar.ljust(bar_width), "green"),
                (f"{rate['value']:7.1f}", "bold"),
                (f"{self.star(rate):1}", "yellow"),
                (f"{_plus_or_minus(rate):5}", "dim"),
                f"{figure(latency_ns):>{_LATENCY_WIDTH - 3}} ns" if latency_ns else "",
                (self.star(latency) if latency else "", "yellow"),
            )

    def microseconds(self, result: Measurement, suffix: str = "") -> str | None:
        if result["error"]:
            return None
        return keep_together(f"{figure(result['value'])} µs{self.star(result)}") + suffix


def _draw_read_speed(charts: _Charts, probes: dict[str, Measurement]) -> None:
    rows = [
        _Row(name, probes[f"bandwidth_{level}"], probes[f"latency_{level}"])
        for level, name in MEMORY_LEVELS.items()
    ]
    all_cores = probes["bandwidth_dram_all_cores"]
    if (threads := all_cores["setup"].get("threads")) != 1:
        rows.append(_Row(f"RAM, {threads or 'all'} threads", all_cores))
    charts.bars("Read speed", rows)
    round_trips = (
        charts.microseconds(probes["sync_block"], " sleeping"),
        charts.microseconds(probes["sync_spin"], " spinning"),
    )
    text = ", ".join(filter(None, round_trips)) or f"not measured: {probes['sync_block']['error']}"
    charts.sheet.hanging("  Thread round trip  ", text)


def _arithmetic_parts(charts: _Charts, results: list[Measurement]) -> list[str | None]:
    parts = []
    for result in results:
        if result["error"]:
            parts.append(f"not measured: {result['error']}")
            continue
        rate = f"{figure(result['value'])}{charts.star(result)} {_plus_or_minus(result)}".rstrip()
        parts.append(f"{rate} on {counted(result['setup']['threads'], 'thread')}")
    setup = results[0]["setup"]
    omitted = f" (not {setup['unmeasured']})" if "unmeasured" in setup else ""
    # An error that both measurements share is shown once.
    return [*dict.fromkeys(parts), setup.get("kernel") and f"with {setup['kernel']}{omitted}"]


def _draw_arithmetic(charts: _Charts, probes: dict[str, Measurement]) -> None:
    if compute.key_of("float32", all_cores=False) not in probes:
        return
    charts.sheet.heading("Arithmetic", "  peak GFLOP/s")
    for dtype in compute.BYTES_PER_ELEMENT:
        one, every = (probes[compute.key_of(dtype, all_cores=each)] for each in (False, True))
        results = [one] if every["setup"].get("threads") == 1 else [one, every]
        charts.sheet.field(dtype, *_arithmetic_parts(charts, results))


def _draw_gpu_copies(charts: _Charts, data: dict[str, Any]) -> None:
    results_by_gpu = {
        gpu["index"]: {
            name: result
            for key, name in DIRECTIONS.items()
            if (result := data["probes"].get(key_of(gpu["index"], key)))
        }
        for gpu in data["gpus"]
    }
    if any(results_by_gpu.values()):
        note = "  GB/s, all GPUs at once" if len(results_by_gpu) > 1 else "  GB/s"
        charts.sheet.heading("GPU copies", note)
    for index, results in results_by_gpu.items():
        parts = [
            f"not measured: {result['error']}"
            if result["error"]
            else f"{name} {result['value']:.1f}{charts.star(result)}"
            for name, result in results.items()
        ]
        if parts:
            # An error that all directions share is shown once.
            charts.sheet.field(f"GPU {index}", *dict.fromkeys(parts))


def _draw_core_pairs(charts: _Charts, pairs: list[dict[str, Any]]) -> None:
    round_trips = sorted(
        (pair for pair in pairs if not pair["round_trip"]["error"]),
        key=lambda pair: pair["round_trip"]["value"],
    )
    if not round_trips:
        return
    charts.sheet.heading(
        "Between cores", f"  spinning round trip, {counted(len(round_trips), 'pair')}"
    )
    picks = {
        "Fastest": round_trips[0],
        "Median": round_trips[len(round_trips) // 2],
        "Slowest": round_trips[-1],
    }
    if len(round_trips) == 1:
        picks = {"Pair": round_trips[0]}
    for label, pair in picks.items():
        cpus = "CPUs {} and {}".format(*pair["cpus"])
        charts.sheet.field(label, charts.microseconds(pair["round_trip"]), cpus)


def _draw_sweep(charts: _Charts, sweep: dict[str, Any]) -> None:
    level_ending_at = {check["measured_bytes"]: check["level"].upper() for check in sweep["caches"]}
    rows = []
    for point in sweep["sizes"]:
        level = level_ending_at.get(point["buffer_bytes"])
        rows.append(_Row(f"{level} ends" if level else "", point["bandwidth"], point["latency"]))
    charts.bars("By buffer size", rows)
    for check in sweep["caches"]:
        charts.sheet.bullet(check["note"], "" if check["agrees"] else "yellow")
    rows = [_Row(counted(p["threads"], "thread"), p["bandwidth"]) for p in sweep["threads"]]
    charts.bars("RAM by threads", rows)
    _draw_core_pairs(charts, sweep["pairs"])


def draw(sheet: Sheet, data: dict[str, Any]) -> None:
    charts = _Charts(sheet)
    if data["probes"]:
        _draw_read_speed(charts, data["probes"])
        _draw_arithmetic(charts, data["probes"])
        _draw_gpu_copies(charts, data)
    if "sweep" in data:
        _draw_sweep(charts, data["sweep"])
    charts.footnote()
    # The spread cannot reveal an effect of other tenants or the hypervisor that lasts all through
    # the report.
    if data["probes"] and data["virtualization"]["detected"]:
        caveat = "On a shared host, RAM speed and round-trip times vary more between runs."
        sheet.hanging("  ", caveat, "dim")
