"""The live view of `hwcfg run --pid`: a few lines that are redrawn in place on standard error.

It uses plain ANSI codes, because Rich would not fit in the watcher's memory. It changes no mode of
the terminal, and leaves the cursor visible below its last line, so even SIGKILL leaves no harm.
"""

import contextlib
import os
import sys

from hwcfg._base.printable import escaped
from hwcfg._base.units import binary_size, duration, figure
from hwcfg._watch.process_rows import ProcessRow, ProcessRows, busy_cpus, most_important
from hwcfg._watch.record import Process, Record
from hwcfg._watch.sample import GpuUsage, Sample
from hwcfg._watch.summary import cpu_count, percent
from hwcfg._watch.usage import gpu_utilization, nearest_limit

_DEFAULT_COLUMNS, _DEFAULT_LINES = 80, 24
_MAX_PROCESSES = 16
_BAR_WIDTH, _MIN_WIDTH_FOR_BARS = 20, 76
_ERASE_LINE, _ERASE_BELOW = "\x1b[K", "\x1b[J"


def terminal_of_standard_error() -> str | None:
    """Returns the terminal's path, or None if there is none that can move its cursor."""
    try:
        if sys.stderr is None or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
            return None
        return os.ttyname(sys.stderr.fileno())
    except OSError:
        return "/dev/tty"  # A container may have a terminal whose device file is outside it.


class LiveView:
    """Prints lines that stay, and if `redraws` is true, the job's present state below them."""

    def __init__(self, *, redraws: bool) -> None:
        self._redraws = redraws
        self._lines_drawn = 0
        self._rows: ProcessRows | None = None
        self._processes: list[Process | None] = []

    def say(self, line: str) -> None:
        """Prints a line in place of the view, which the next update draws below it."""
        self._write(f"{self._erasure()}{escaped(line)}\n")

    def update(self, record: Record) -> None:
        if not self._redraws or not record.samples:
            return
        if not _is_in_foreground():
            self.forget()
            return
        columns, height = _terminal_size()
        # The cursor takes a line, and some terminals wrap as soon as the last column is written.
        lines = view_lines(record, self._process_rows(record), columns - 1, height - 1)
        text = "".join(f"{_ERASE_LINE}{line}\n" for line in lines)
        self._write(f"{self._to_top()}{text}{_ERASE_BELOW}")
        self._lines_drawn = len(lines)

    def forget(self) -> None:
        """Leaves what was drawn where it is, because something else has printed below it."""
        self._lines_drawn = 0

    def close(self) -> None:
        self._write(self._erasure())

    def _process_rows(self, record: Record) -> list[ProcessRow]:
        before, after = _last_two(record)
        processes = [record.processes.get(process) for process in after.processes]
        if self._rows is None or processes != self._processes:
            self._rows, self._processes = ProcessRows(record), processes
        return self._rows.between(before, after)

    def _to_top(self) -> str:
        lines, self._lines_drawn = self._lines_drawn, 0
        return f"\r\x1b[{lines}A" if lines else "\r"

    def _erasure(self) -> str:
        return self._to_top() + _ERASE_BELOW if self._lines_drawn else ""

    def _write(self, text: str) -> None:
        # A terminal that has gone away, or a closed pipe, does not end the watch.
        with contextlib.suppress(OSError):
            if text and sys.stderr is not None:
                data = text.encode(sys.stderr.encoding, "backslashreplace")
                while data:
                    data = data[os.write(sys.stderr.fileno(), data) :]


def view_lines(record: Record, rows: list[ProcessRow], width: int, height: int) -> list[str]:
    """Returns at most `height` lines of at most `width` columns about the last sample."""
    before, after = _last_two(record)
    gauges = [_memory_gauge(after), _cpu_gauge(before, after), *_gpu_gauges(record, before, after)]
    lines = [
        f"{label:<7}{_bar(fraction) if width >= _MIN_WIDTH_FOR_BARS else ''}{text}"
        for label, fraction, text in gauges
    ]
    # The table needs a line for its heading, and another if some processes are left out.
    room = min(height - len(lines) - 1, _MAX_PROCESSES + 1)
    shown = most_important(rows, max(room if len(rows) <= room else room - 1, 0))
    if shown:
        heading = f"Processes after {duration(after.time)}"
        table = [(heading, "Own memory", "CPUs"), *map(_process_cells, shown)]
        name_width = max(min(max(_columns(cells[0]) for cells in table), width - 19), 8)
        for name, memory, cpus in table:
            cut = _cut(name, name_width)
            lines.append(f"{cut}{' ' * (name_width - _columns(cut))}{memory:>12}{cpus:>7}")
        if len(shown) < len(rows):
            lines.append(f"  and {len(rows) - len(shown):,} more")
    return [_cut(line, width) for line in lines[: max(height, 0)]]


_Gauge = tuple[str, float | None, str]


def _last_two(record: Record) -> tuple[Sample, Sample]:
    return record.samples[-2:][0], record.samples[-1]


def _memory_gauge(sample: Sample) -> _Gauge:
    use, job = nearest_limit(sample.system), f"job {binary_size(sample.system.job_bytes)}"
    if use is None:
        return "Memory", None, f"{job}, limit unknown"
    sizes = f"{binary_size(use.used_bytes)} of {binary_size(use.limit_bytes)}"
    return "Memory", use.fraction, f"{use.scope} {sizes}, {job}"


def _cpu_gauge(before: Sample, after: Sample) -> _Gauge:
    share, seconds = after.system.cpu_share, after.time - before.time
    busy = busy_cpus(after.system.cpu_ms - before.system.cpu_ms, seconds)
    if busy is None:
        return "CPU", None, "not measured yet"
    if not share:
        return "CPU", None, f"{figure(busy)} CPUs"
    return "CPU", busy / share, f"{figure(busy)} of {cpu_count(share)}"


def _gpu_gauges(record: Record, before: Sample, after: Sample) -> list[_Gauge]:
    """Returns a gauge for each GPU that the job uses, or for all of them until it uses one."""
    used = [gpu for gpu in record.gpus.values() if gpu.used_since is not None]
    earlier, latest = ({usage.gpu: usage for usage in sample.gpus} for sample in (before, after))
    gauges = []
    for gpu in sorted(used or record.gpus.values(), key=lambda gpu: gpu.gpu):
        now = latest.get(gpu.gpu, GpuUsage(gpu.gpu))
        use = gpu_utilization(earlier.get(gpu.gpu, now), now)
        memory = "memory unknown" if now.memory_bytes is None else binary_size(now.memory_bytes)
        if now.memory_bytes is not None and gpu.total_bytes:
            memory += f" of {binary_size(gpu.total_bytes)}"
        parts = (
            "use unknown" if use is None else f"{percent(use)} busy",
            memory,
            now.power_mw is not None and f"{now.power_mw / 1000:.0f} W",
            not used and "not used by the job",
        )
        gauges.append((f"GPU {gpu.gpu}", use, ", ".join(part for part in parts if part)))
    return gauges


def _process_cells(row: ProcessRow) -> tuple[str, str, str]:
    cpus = "" if row.cpus is None else figure(row.cpus)
    return f"  {row.title}", binary_size(row.own_bytes), cpus


def _bar(fraction: float | None) -> str:
    filled = "#" * round(min(fraction or 0, 1) * _BAR_WIDTH)
    return f"[{filled:{_BAR_WIDTH}}] "


def _columns(text: str) -> int:
    """Returns the most columns that the text can take. A character outside ASCII may take two."""
    return len(text) if text.isascii() else sum(1 + (not char.isascii()) for char in text)


def _cut(text: str, width: int) -> str:
    """Returns the start of the text, as the terminal's encoding will print it, that fits."""
    if not text.isascii():
        encoding = getattr(sys.stderr, "encoding", None) or "ascii"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
    text = text[: max(width, 0)]
    while text and _columns(text) > width:
        text = text[:-1]
    return text


def _terminal_size() -> tuple[int, int]:
    try:
        columns, lines = os.get_terminal_size(sys.stderr.fileno())
    except OSError:
        columns = lines = 0
    return columns or _DEFAULT_COLUMNS, lines or _DEFAULT_LINES


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # Standard error is a terminal other than the one that controls this process.
        return True
