"""The watcher's loop: it samples a job until the job ends, and then prints the summary."""

import os
import signal
import struct
from collections.abc import Callable

from hwcfg import _core
from hwcfg._base.printable import escaped
from hwcfg._watch import notice
from hwcfg._watch.alerts import Alerts
from hwcfg._watch.checks.endings import shell_signal
from hwcfg._watch.explanation import Explanation, explain
from hwcfg._watch.pace import SHORTEST_INTERVAL, Pace
from hwcfg._watch.record import Alert, End, Exit, Gap, Process, Record, Signal
from hwcfg._watch.recorder import Recorder
from hwcfg._watch.roles import RANK_VARIABLES, WORKER_NAME
from hwcfg._watch.status import signal_of
from hwcfg._watch.summary import summary_lines

_SUPERVISOR_EVENT = struct.Struct("ii")
# A sample that comes this late means that the watcher itself was stopped.
_GAP_SECONDS = 10
_SECONDS_PER_DEATH_SAMPLE = 4
# How long to wait for the supervisor to report the status of a job that has ended.
_STATUS_WAIT_SECONDS = 2


class _Watch:
    """The state of one watch, whether hwcfg started the job or attached to it."""

    def __init__(
        self, sampler: "_core.Sampler", out: str | None, say: Callable[[str], None], attached: bool
    ) -> None:
        self.sampler, self._out, self._say = sampler, out, say
        self.recorder = Recorder(sampler, out, lambda text: say(f"hwcfg: {text}"), attached)
        self.record = self.recorder.record
        self._alerts, self._pace = Alerts(self.record, say), Pace()
        self._sampled_at, self._next_for_death = 0.0, float("-inf")
        self.sample()
        self.recorder.watch_gpus()

    @property
    def job_has_ended(self) -> bool:
        return 0 in self.record.exits

    def wait(self) -> str:
        """Waits until the next sample is due, or for input. Returns the sampler's reason."""
        due = self._sampled_at + self._pace.interval
        reason = self.sampler.wait_until(due)
        if reason != "death":
            return reason
        # When many processes die together one sample serves for all, and when they die all the
        # time the regular samples do.
        due = min(due, max(self._sampled_at + SHORTEST_INTERVAL, self._next_for_death))
        while reason == "death" and self.sampler.now() < due:
            reason = self.sampler.wait_until(due)
        if self._next_for_death <= (now := self.sampler.now()):
            self._next_for_death = max(self._next_for_death, now - 60) + _SECONDS_PER_DEATH_SAMPLE
        return reason

    def sample(self, *, check: bool = True) -> None:
        now = self.sampler.now()
        if now - self._sampled_at > _GAP_SECONDS:
            self.recorder.add([Gap(self._sampled_at, now)])
        self._sampled_at = now
        entries = self.recorder.take_sample()
        self._pace.note(self.record.samples[-1])
        # Once the job has ended, the summary says it all.
        if check and not self.job_has_ended:
            has_news = any(map(_is_news, entries))
            if self._alerts.check(now, has_news=has_news, is_closing_in=self._pace.is_closing_in):
                self._pace.checked()
        if from_alerts := self._alerts.take_entries():
            self.recorder.add(from_alerts)

    def finish(self, end: End) -> Explanation:
        is_complete = self.recorder.close(end)
        explanation = explain([self.record])
        has_warned = any(isinstance(event, Alert) for event in self.record.events)
        if self._out is None and explanation.ok and end.status == 0 and not has_warned:
            self.recorder.file.remove()
        path = self.recorder.file.path
        lines = summary_lines(explanation, path if is_complete else None)
        if path and not is_complete:
            lines.append(f"hwcfg: The end of the record {escaped(path)} could not be written.")
        self._say("\n".join(lines))
        return explanation


def _is_news(entry: object) -> bool:
    """Whether an entry may call for a line at once. Processes come and go all the time."""
    if isinstance(entry, Exit):
        return entry.status is None or bool(signal_of(entry.status) or shell_signal(entry.status))
    return not isinstance(entry, Process)


class _SupervisorEvents:
    """Reads what supervisor.run_job reports: signals, and the children that it has reaped."""

    def __init__(self, watch: _Watch, descriptor: int, job_pid: int) -> None:
        self._watch, self._descriptor, self._job_pid = watch, descriptor, job_pid
        self.job_status: int | None = None
        self.is_open = True
        watch.sampler.wake_on_input(descriptor, True)

    def read(self) -> None:
        watch = self._watch
        data = os.read(self._descriptor, 512 * _SUPERVISOR_EVENT.size)
        if not data:
            self.is_open = False
            watch.sampler.wake_on_input(self._descriptor, False)
        for pid, value in _SUPERVISOR_EVENT.iter_unpack(data):
            if pid == 0:
                # The job ignores what hwcfg was started to ignore, such as SIGHUP under nohup.
                if signal.getsignal(value) != signal.SIG_IGN:
                    watch.recorder.add([Signal(watch.sampler.now(), value)])
            elif pid == self._job_pid:
                self.job_status = value
            else:
                watch.recorder.note_status(pid, value)


def watch_job(
    sampler: "_core.Sampler", job_pid: int, supervisor_pid: int, events_fd: int, *, out: str | None
) -> None:
    """Watches the job that supervisor.run_job has started. `sampler` was made before the job."""
    found = sampler.follow(job_pid, supervisor_pid, RANK_VARIABLES, WORKER_NAME)
    watch = _Watch(sampler, out, notice.write_lines, attached=False)
    if found == "denied":
        watch.recorder.remark("The job runs as another user, so most of its counters are hidden.")
    events = _SupervisorEvents(watch, events_fd, job_pid)
    while events.job_status is None and not watch.job_has_ended and found != "gone":
        if watch.wait() == "input":
            events.read()
        else:
            watch.sample()
    ended_at = sampler.now()
    while events.is_open and events.job_status is None:
        reason = sampler.wait_until(ended_at + _STATUS_WAIT_SECONDS)
        if reason == "time":
            break
        if reason == "input":
            events.read()
    if events.job_status is not None:
        watch.recorder.note_status(job_pid, events.job_status)
    if not watch.job_has_ended:
        # This notes the other ends in the order in which they happened.
        while sampler.wait_until(0) == "death":
            pass
        watch.sample(check=False)
    first = watch.record.exits.get(0)
    status = first.status if first and events.job_status is None else events.job_status
    if found == "gone":
        watch.recorder.add([Process(0, 0.0, job_pid, None, "")])
    if not first:
        watch.recorder.add([Exit(0, ended_at, status)])
    watch.finish(End(sampler.now(), status))


def _follow_running(pid: int) -> "_core.Sampler":
    status = (_core.read_file(None, f"proc/{pid}/status") or b"").decode(errors="replace")
    fields = dict(line.split(":\t", 1) for line in status.split("\n") if ":\t" in line)
    if fields.get("Tgid", str(pid)) != str(pid):
        raise ValueError(f"{pid} is a thread; give the pid of its process, {fields['Tgid']}")
    if pid == os.getpid():
        raise ValueError(f"{pid} is the pid of hwcfg itself")
    sampler = _core.new_sampler()
    found = sampler.follow(pid, 0, RANK_VARIABLES, WORKER_NAME)
    if found == "gone":
        raise ValueError(f"there is no process {pid}; it may have ended")
    if found == "denied":
        raise ValueError(f"process {pid} belongs to another user, so hwcfg may not watch it")
    if fields.get("State", "").startswith("Z") and fields.get("Threads") == "1":
        raise ValueError(f"process {pid} has already ended")
    return sampler


def watch_process(
    pid: int, out: str | None, *, on_sample: Callable[[Record], None], say: Callable[[str], None]
) -> Explanation:
    """Watches a job that is already running, until it ends or the user stops watching.

    Args:
        pid: The job's first process.
        out: The record's file, or None for a name of its own.
        on_sample: Called after each sample.
        say: Called with each line for the user.

    Raises:
        ValueError: The process is gone or is another user's.
    """

    def say_lines(text: str) -> None:
        for line in text.split("\n"):
            say(line)

    sampler, stop_requests = _follow_running(pid), list[int]()
    previous = {
        number: signal.signal(number, lambda number, _: stop_requests.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        watch = _Watch(sampler, out, say_lines, attached=True)
        while not watch.job_has_ended and not stop_requests:
            on_sample(watch.record)
            watch.wait()
            watch.sample()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    first = watch.record.exits.get(0)
    return watch.finish(End(sampler.now(), first and first.status, detached=not first))
