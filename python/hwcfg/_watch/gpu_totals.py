"""Turns a GPU's momentary readings into the running totals of a sample."""

from hwcfg._gpu.vendors.meter import SLOWDOWN_FIELDS, Reading
from hwcfg._watch.sample import GpuUsage

_BY_DRIVER = 1 << SLOWDOWN_FIELDS.index("software_thermal_slowdown")
# No GPU draws this much, so an energy counter that seems to has jumped.
_MAX_POWER_MW = 10_000_000


class RunningTotals:
    """The totals of one GPU.

    Attributes:
        usage: The totals so far.
        slowdowns_seen: The bits of `Reading.slowdowns` that have ever lasted.
    """

    def __init__(self, gpu: int) -> None:
        self.usage = GpuUsage(gpu)
        self.slowdowns_seen = 0
        self._busy_ms = self._measured_ms = 0.0
        self._last_bits = self._lasting_bits = 0
        # The energy is exact up to the counter's last reading, and estimated from the power since.
        self._counter: tuple[float, int] | None = None
        self._counted_mj = self._estimated_mj = 0.0

    def add_activity(self, reading: Reading, seconds: float, *, used_by_job: bool) -> None:
        """Adds a reading that stands for the last `seconds`."""
        usage, memory = self.usage, reading.memory_bytes
        if reading.busy_percent is not None:
            self._measured_ms += 1000 * seconds
            self._busy_ms += 10 * seconds * reading.busy_percent
        if reading.power_mw is not None:
            self._estimated_mj += seconds * reading.power_mw

        # A change of performance state sets a bit for a moment, so two readings in a row must show
        # it. Throttling costs the job nothing while the GPU has no work.
        bits = (reading.slowdowns or 0) if used_by_job and reading.busy_percent != 0 else 0
        lasting = bits & self._last_bits
        began = bool(lasting and not self._lasting_bits)
        self._last_bits, self._lasting_bits = bits, lasting
        self.slowdowns_seen |= lasting
        milliseconds = round(1000 * seconds)

        peak = usage.peak_memory_bytes
        self.usage = GpuUsage(
            gpu=usage.gpu,
            busy_ms=round(self._busy_ms),
            measured_ms=round(self._measured_ms),
            memory_bytes=memory,
            peak_memory_bytes=peak if memory is None else max(peak or 0, memory),
            power_mw=reading.power_mw,
            energy_mj=usage.energy_mj if reading.power_mw is None else self._energy_mj(),
            slowed_ms=usage.slowed_ms + (milliseconds if lasting & ~_BY_DRIVER else 0),
            overheated_ms=usage.overheated_ms + (milliseconds if lasting == _BY_DRIVER else 0),
            slowdowns=usage.slowdowns + began,
        )

    def add_energy_counter(self, millijoules: int, now: float) -> None:
        """Replaces the estimate since the counter's last reading, unless the counter was reset."""
        gained = self._estimated_mj
        if self._counter:
            then, before = self._counter
            if 0 < millijoules - before <= _MAX_POWER_MW * max(now - then, 1):
                gained = millijoules - before
        self._counter = now, millijoules
        self._counted_mj, self._estimated_mj = self._counted_mj + gained, 0.0
        if self._counted_mj:
            self.usage = self.usage._replace(energy_mj=self._energy_mj())

    def _energy_mj(self) -> int:
        """An estimate may have been too high, but a running total never falls."""
        return max(round(self._counted_mj + self._estimated_mj), self.usage.energy_mj or 0)
