"""Watches the GPUs on a thread of its own, so that a driver that hangs never stalls the watcher."""

import threading
from collections import deque
from collections.abc import Callable, Mapping

from hwcfg import _core
from hwcfg._gpu.card_health import CardHealth
from hwcfg._watch.gpu_faults import health_entry
from hwcfg._watch.gpu_sampler import GpuSampler
from hwcfg._watch.record import Entry, Remark
from hwcfg._watch.sample import GpuUsage

# A longer gap between two polls means that the watcher itself was stopped, as by Ctrl-Z.
_MAX_POLL_GAP_SECONDS = 2


class GpuMonitor:
    """Starts the one thread that makes every call to a driver.

    Args:
        clock: Returns the record's time.
        job_pids: Returns a map from the PID of each live process of the job to its `id`. Only
            `poll` and `finish` call it.
        attached: The job was already running, so this process's masks are not the job's.
        interval: The seconds between two readings, if they are cheap enough.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        job_pids: Callable[[], Mapping[int, int]],
        attached: bool = False,
        interval: float = 1.0,
    ) -> None:
        self._clock, self._job_pids = clock, job_pids
        self._entries: deque[Entry] = deque()
        self._sampler = GpuSampler(clock, self._entries.append, attached=attached)
        self._stopping = threading.Event()
        self._is_working, self._wants_last_reading = True, False
        self._polled_at, self._answers, self._waited = clock(), 0, 0.0
        self._hung_card: CardHealth | None = None
        self._thread = threading.Thread(
            target=self._run, args=(attached, interval), name="hwcfg-gpus", daemon=True
        )
        self._timeout = float("inf")
        try:
            self._timeout = _core.gpu_timeout()
            self._thread.start()
        except (RuntimeError, ValueError) as error:  # no thread is allowed, or a bad timeout
            self._give_up(error)

    def poll(self) -> tuple[tuple[GpuUsage, ...], list[Entry]]:
        """Returns the latest readings, and the entries since the last call. It never blocks."""
        self._sampler.job_pids = dict(self._job_pids())
        self._check_for_hang()
        usage = self._sampler.usage
        if self._hung_card:
            usage = tuple(gpu._replace(memory_bytes=None, power_mw=None) for gpu in usage)
        return usage, [self._entries.popleft() for _ in range(len(self._entries))]

    def stop(self) -> None:
        """Ends the thread after its current reading. It never blocks."""
        self._stopping.set()

    def finish(self, seconds: float) -> tuple[tuple[GpuUsage, ...], list[Entry]]:
        """Stops after one more reading of the cards' health, and returns what `poll` would.

        A fault that ends a job comes too late for the regular readings. This waits for the driver
        for at most `seconds`, and not at all if the driver is known to hang.
        """
        self._wants_last_reading = True
        self.stop()
        if self._thread.is_alive() and not self._hung_card:
            self._thread.join(seconds)
        return self.poll()

    def _check_for_hang(self) -> None:
        now, answers = self._clock(), self._sampler.answers
        gap, self._polled_at = min(now - self._polled_at, _MAX_POLL_GAP_SECONDS), now
        is_waiting = self._is_working and answers == self._answers
        self._answers, self._waited = answers, (self._waited + gap if is_waiting else 0)
        if self._hung_card and not is_waiting:
            self._entries.append(health_entry(now, self._hung_card._replace(unresponsive=False)))
            # Each further hang must last longer, so that a flapping driver cannot fill the record.
            self._hung_card, self._timeout = None, 2 * self._timeout
        elif not self._hung_card and self._waited >= self._timeout:
            self._hung_card = self._sampler.asking._replace(unresponsive=True)
            self._entries.append(health_entry(max(now - self._waited, 0), self._hung_card))

    def _run(self, attached: bool, interval: float) -> None:
        try:
            _core.drop_gpu_deadline()
            if self._list_gpus(masks=not attached):
                self._sample(interval)
        except Exception as error:  # the rest of the watch goes on without the GPUs
            self._give_up(error)
        self._is_working = False

    def _list_gpus(self, *, masks: bool) -> bool:
        from hwcfg._gpu.survey import vendor_named

        count = 0
        for name in _core.gpu_vendors():
            try:
                meters = vendor_named(name).meters(masks=masks)
            except OSError as error:
                self._remark_on(error)
            else:
                self._sampler.add_meters(meters)
                count += len(meters)
        return count > 0

    def _sample(self, interval: float) -> None:
        is_stopping = False
        while not is_stopping:
            self._sampler.step()
            self._is_working = False
            is_stopping = self._stopping.wait(interval)
            self._is_working = True
        if self._wants_last_reading:
            self._sampler.step(thorough=True)

    def _give_up(self, error: Exception) -> None:
        self._is_working = False
        self._remark_on(error)

    def _remark_on(self, error: Exception) -> None:
        reason = str(error) or type(error).__name__
        self._entries.append(Remark(self._clock(), f"The GPUs are not watched: {reason}."))
