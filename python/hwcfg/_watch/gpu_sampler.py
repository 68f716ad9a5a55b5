"""Decides when to read what from each GPU, and which of the GPUs are the job's.

Everything here runs on the monitor's thread, because any call to a driver can hang.
"""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from hwcfg import _core
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.vendors.health import with_readings
from hwcfg._gpu.vendors.meter import ACTIVITY, COUNTERS, PROCESSES, Meter, Reading
from hwcfg._watch.gpu_faults import HealthLog
from hwcfg._watch.gpu_totals import RunningTotals
from hwcfg._watch.record import Entry, Gpu, Remark
from hwcfg._watch.sample import GpuUsage

_Answer = TypeVar("_Answer")

# A CUDA context alone takes more memory than this, and a desktop's windows seldom do.
_RISE_BYTES = 256 << 20
_LASTING_SECONDS = 3
# An activity reading stands for the time since the one before, unless that is longer ago.
_MAX_GAP_SECONDS = 15
# Slurm sets these for a job to which it has given GPUs.
_GRANT_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
# Linux gives the PID namespace of the host this fixed number.
_HOST_PID_NAMESPACE = b"pid:[4026531836]"


class Ration:
    """Spaces out one kind of reading, so that it takes at most `share` of a core.

    The readings are `shortest` to `longest` seconds apart, even if the latter exceeds the share.
    """

    # A reading that is urgent may run this far ahead of the share.
    _CREDIT_SECONDS = 1800

    def __init__(self, share: float, shortest: float, longest: float = math.inf) -> None:
        self._share, self._shortest, self._longest = share, shortest, longest
        self._last = self._paid_at = -math.inf

    def is_due(self, now: float) -> bool:
        return now >= max(self._last + self._shortest, self._paid_at)

    def has_credit(self, now: float) -> bool:
        return now >= self._paid_at - self._CREDIT_SECONDS

    def charge(self, now: float, cpu_seconds: float) -> None:
        self._last = now
        paid_at = max(self._paid_at, now) + cpu_seconds / self._share
        self._paid_at = min(paid_at, now + self._longest)


class _Card:
    """What is known about one meter's GPU. `gpu` is None while it is hidden and not the job's."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.identity = meter.card
        self.gpu: Gpu | None = None
        self.totals = RunningTotals(0)
        self.health = HealthLog()
        self.reading = Reading()
        self.read_at: float | None = None
        self.ecc_uncorrected: int | None = None
        # Each of these is a reason to read the card's health early.
        self.needs_health = self.has_new_error = self.has_stopped = False
        self.listed_at = 0.0
        # These are the evidence of the job's use where PIDs cannot be matched.
        self.least_memory: int | None = None
        self.rose_at: float | None = None
        self.first_pids: set[int] | None = None

    @property
    def is_used(self) -> bool:
        return self.gpu is not None and self.gpu.used_since is not None

    @property
    def memory_has_risen(self) -> bool:
        memory, least = self.reading.memory_bytes, self.least_memory
        return memory is not None and least is not None and memory - least >= _RISE_BYTES

    def needs_listing(self, now: float) -> bool:
        """Memory that rises may be the job's first use, so its processes are listed twice."""
        if self.is_used or not self.memory_has_risen:
            return False
        return self.rose_at is None or self.listed_at < self.rose_at + _LASTING_SECONDS <= now


def _in_host_pid_namespace() -> bool:
    return _core.read_link(None, "proc/self/ns/pid") == _HOST_PID_NAMESPACE


def _exists(pid: int) -> bool:
    """Unlike /proc, this also sees other users' processes under the mount option hidepid."""
    try:
        os.getpgid(pid)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return pid > 0


class GpuSampler:
    """Reads the GPUs, one `step` at a time. Other threads may use only its attributes.

    Attributes:
        usage: The latest totals of the GPUs in the record.
        job_pids: Maps the PID of each of the job's processes to its `id`. The owner sets it.
        asking: The card that the last call to the driver was about.
        answers: The number of calls that the driver has answered.
    """

    def __init__(
        self, clock: Callable[[], float], emit: Callable[[Entry], None], *, attached: bool = False
    ) -> None:
        self.usage: tuple[GpuUsage, ...] = ()
        self.job_pids: Mapping[int, int] = {}
        self.asking = CardHealth()
        self.answers = 0
        self._clock, self._emit, self._attached = clock, emit, attached
        self._cards: list[_Card] = []
        self._shown: list[_Card] = []
        self._has_matched_pid = self._has_said_unknown = False
        self._in_host_namespace = _in_host_pid_namespace()
        # Together they take about 0.1% of a core, or more if a round of activity exceeds 6 ms.
        self._activity = Ration(0.0006, shortest=0, longest=10)
        self._processes = Ration(0.00015, shortest=5)
        self._counters = Ration(0.0001, shortest=10)
        self._health = Ration(0.00015, shortest=60)
        self._health_after_errors = Ration(0.00015, shortest=0)

    def add_meters(self, meters: Sequence[Meter]) -> None:
        """Adds one vendor's GPUs. Only those of the first vendor that has any count as visible."""
        cards = [*map(_Card, meters)]
        visible = [card for card in cards if card.identity.index is not None]
        granted = not self._attached and any(map(os.environ.get, _GRANT_VARIABLES))
        for card in () if self._cards else sorted(visible, key=lambda c: c.identity.index or 0):
            self._show(card, granted=granted)
        for card in cards:
            if not card.gpu:
                card.identity = card.identity._replace(index=None)
        self._cards += cards

    def _show(self, card: _Card, *, granted: bool = False) -> None:
        index, meter = len(self._shown), card.meter
        card.identity = card.identity._replace(index=index)
        card.gpu = Gpu(index, meter.name, meter.card.pci_bus_id, meter.total_bytes, granted=granted)
        card.totals, card.needs_health = RunningTotals(index), True
        self._shown.append(card)
        self._emit(card.gpu)

    def step(self, *, thorough: bool = False) -> None:
        """Takes the readings that are due, or with `thorough` all that concern the job."""
        now = self._clock()
        if thorough or self._activity.is_due(now):
            self._read(self._activity, self._read_activity, self._shown)
        if thorough or self._processes.is_due(now):
            self._read(self._processes, self._read_processes, self._cards)
        elif self._processes.has_credit(now):
            newly_filled = [card for card in self._shown if card.needs_listing(now)]
            self._read(self._processes, self._read_processes, newly_filled)
        if thorough or self._counters.is_due(now):
            self._read(self._counters, self._read_counters, self._shown)

        self._read(self._health, self._read_health, [c for c in self._shown if c.needs_health])
        own = [card for card in self._shown if card.is_used or (card.gpu and card.gpu.granted)]
        if self._health_after_errors.has_credit(now):
            failing = [card for card in own if card.has_new_error]
            self._read(self._health_after_errors, self._read_health, failing)
        if thorough or self._health.is_due(now):
            self._read(self._health, self._read_health, own)
        elif self._health.has_credit(now):
            self._read(self._health, self._read_health, [c for c in own if c.has_stopped])

    def _read(self, ration: Ration, read: Callable[[_Card], None], cards: Sequence[_Card]) -> None:
        if cards:
            start = time.thread_time()
            for card in cards:
                read(card)
            self.usage = tuple(card.totals.usage for card in self._shown)
            ration.charge(self._clock(), time.thread_time() - start)

    def _ask(self, card: _Card, call: Callable[..., _Answer], *arguments: int) -> _Answer:
        self.asking = card.identity
        answer = call(*arguments)
        self.answers += 1
        return answer

    def _read_activity(self, card: _Card) -> None:
        asked_at = self._clock()
        before, reading = card.reading, self._ask(card, card.meter.read, ACTIVITY)
        now = self._clock()
        gap = 0 if card.read_at is None else asked_at - card.read_at
        # The time for which the driver made this call wait is not measured time.
        card.reading, card.read_at = reading, (now if now - asked_at > 0.25 else asked_at)
        slowdowns = card.totals.slowdowns_seen
        seconds = gap if gap <= _MAX_GAP_SECONDS else 0
        card.totals.add_activity(reading, seconds, used_by_job=card.is_used)

        memory = reading.memory_bytes
        if memory is not None and (card.least_memory is None or memory < card.least_memory):
            card.least_memory = memory
        if not card.memory_has_risen:
            card.rose_at = None
        card.needs_health |= card.totals.slowdowns_seen != slowdowns
        # A fault often shows first as an error, or as a busy GPU that suddenly has no work.
        card.has_stopped |= (before.busy_percent or 0) >= 50 and reading.busy_percent == 0
        card.has_new_error |= reading.error not in (0, before.error)

    def _read_counters(self, card: _Card) -> None:
        reading = self._ask(card, card.meter.read, COUNTERS)
        if reading.energy_mj is not None:
            card.totals.add_energy_counter(reading.energy_mj, self._clock())
        card.has_new_error |= card.ecc_uncorrected not in (None, reading.ecc_uncorrected)
        card.ecc_uncorrected = reading.ecc_uncorrected

    def _read_health(self, card: _Card) -> None:
        health = with_readings(card.identity, self._ask(card, card.meter.read_health))
        if card.reading.busy_percent == 0 and not card.needs_health:
            health = health._replace(pcie_width=None)  # some cards drop lanes to save power
        card.needs_health = card.has_new_error = card.has_stopped = False
        for entry in card.health.add(self._clock(), health, card.totals.slowdowns_seen):
            self._emit(entry)

    def _read_processes(self, card: _Card) -> None:
        pids, job_pids = self._ask(card, card.meter.read, PROCESSES).pids, self.job_pids
        now = card.listed_at = self._clock()
        if card.memory_has_risen and card.rose_at is None:
            card.rose_at = now
        if card.first_pids is None:
            card.first_pids = set(pids or ())

        if processes := sorted({job_pids[pid] for pid in pids or () if pid in job_pids}):
            self._note_job_processes(card, processes, now)
        elif card.gpu and not card.is_used and not self._can_match(pids, card):
            if self._attached:
                self._say_unknown(card, now)
            elif card.rose_at is not None and now >= card.rose_at + _LASTING_SECONDS:
                self._update(card, used_since=card.rose_at)

    def _can_match(self, pids: list[int] | None, card: _Card) -> bool:
        """Whether the driver would list a process of the job under the PID that it has here."""
        if pids is None:
            return False
        if self._has_matched_pid or self._in_host_namespace:
            return True
        return any(map(_exists, set(pids) - (card.first_pids or set())))

    def _note_job_processes(self, card: _Card, processes: list[int], now: float) -> None:
        if not self._has_matched_pid:
            # The driver's PIDs are this namespace's after all, so a rise in memory proves nothing.
            self._has_matched_pid = True
            for other in self._shown:
                if other is not card and other.is_used:
                    self._update(other, used_since=None)
        if not card.gpu:
            self._show(card)
            address = card.identity.pci_bus_id or card.identity.name
            text = (
                f"The job uses the GPU {address}, which is not among those that hwcfg itself was "
                f"given. It is called GPU {card.identity.index} here."
            )
            self._emit(Remark(now, text))
        if card.gpu and not set(processes) <= set(card.gpu.processes):
            since = card.gpu.used_since
            self._update(card, used_since=now if since is None else since, processes=processes)

    def _update(self, card: _Card, **changes: object) -> None:
        if card.gpu:
            card.gpu = card.gpu._replace(**changes)  # type: ignore[arg-type]
            self._emit(card.gpu)

    def _say_unknown(self, card: _Card, now: float) -> None:
        is_occupied = (card.reading.memory_bytes or 0) >= _RISE_BYTES
        # The first listing can come before the job's PIDs, and before the listing of its own GPU.
        if is_occupied and now >= 5 and not self._has_said_unknown:
            self._has_said_unknown = True
            text = (
                "The GPU driver does not list the job's processes, as is usual in a container. So "
                "hwcfg cannot tell which GPUs are the job's, and reports no finding about them."
            )
            self._emit(Remark(now, text))
