"""Runs rows (checks) with time limits, and logs each outcome as soon as it is known. Linux only.

A part's rows share a worker process, so that torch is imported once. A row that raises, crashes or
hangs may leave CUDA unusable, so the next row gets a new worker. This process never calls a driver.
"""

import contextlib
import ctypes
import faulthandler
import fnmatch
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from bench.harness import Row

# The keys are "part/row", or only "row" in the result of a part's checks().
Checks = Mapping[str, Callable[[], Iterable[Row]]]
RESULTS, LOG = "results.txt", "log.txt"
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5


class Limits(NamedTuple):
    """Time limits in seconds. A part and the whole run stop `reserve` seconds early to clean up."""

    whole: float = 20 * 60
    part: float = 8 * 60
    row: float = 150
    reserve: float = 15


class Outcome(NamedTuple):
    status: str
    reason: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status in ("FAILED", "CUT OFF", "NOT RUN")


class Skipped(Exception):
    """Raised, with the reason, by a row that this machine cannot run."""


def require(*packages: str) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise Skipped(f"{package} is not installed")


def choose(checks: Checks, patterns: Sequence[str]) -> Checks:
    """Returns the rows whose name or prefix matches a pattern, in the order of `checks`."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = fnmatch.filter(checks, pattern) + fnmatch.filter(checks, f"{pattern}/*")
        if not found:
            raise ValueError(f"no row matches {pattern!r}; --list names them all")
        chosen.update(found)
    return {name: check for name, check in checks.items() if name in chosen}


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # the process has ended meanwhile
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def _kill_descendants() -> None:
    """Kills every process that the rows started.

    Killing a process group would miss torchrun's ranks, as each has its own session. Instead this
    process is a subreaper, so orphans become its children and are killed in turn. A process that is
    stuck in the kernel is left behind.
    """
    deadline = time.monotonic() + _KILL_SECONDS
    while (children := _children()) and time.monotonic() < deadline:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        for pid in children:
            os.waitpid(pid, os.WNOHANG)


def _worker_loop(checks: Checks, pipe: Connection) -> None:
    """Runs each row that the parent names, and sends back its result lines.

    The last message for a row is None if it ran to its end, and otherwise an Outcome.
    """
    while True:
        name, seconds = pipe.recv()
        print(f"\n==== {name}", flush=True)
        faulthandler.dump_traceback_later(0.95 * seconds)  # shows in the log where a row hangs
        outcome = None
        try:
            for line in checks[name]():
                pipe.send(line)
        except Skipped as reason:
            outcome = Outcome("skipped", str(reason))
        except BaseException as error:
            traceback.print_exc()
            outcome = Outcome("FAILED", f"{type(error).__name__}: {error}")
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        pipe.send(outcome)


class _Worker:
    def __init__(self, checks: Checks, log: Path) -> None:
        self._checks, self._log = checks, log
        self._pipe: Connection | None = None

    def _start(self) -> Connection:
        self._scratch = tempfile.mkdtemp()  # a killed row cannot remove its own files
        ours, theirs = Pipe()
        if not os.fork():
            try:
                ours.close()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.environ["TMPDIR"] = tempfile.tempdir = self._scratch
                with self._log.open("ab") as log:
                    os.dup2(log.fileno(), 1)
                    os.dup2(log.fileno(), 2)
                faulthandler.enable()
                _worker_loop(self._checks, theirs)
            finally:
                os._exit(1)
        theirs.close()
        return ours

    def stop(self) -> None:
        if self._pipe:
            _kill_descendants()
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._pipe = None

    def run(self, name: str, seconds: float, write: Callable[[str], None]) -> Outcome:
        deadline = time.monotonic() + seconds
        verdicts: list[bool | None] = []
        pipe = self._pipe = self._pipe or self._start()
        outcome = Outcome("CUT OFF", "its time ran out")
        try:
            pipe.send((name, seconds))
            while (left := deadline - time.monotonic()) > 0 and pipe.poll(left):
                message = pipe.recv()
                if message is None:
                    return _outcome_of(verdicts)
                if isinstance(message, Outcome):
                    outcome = message
                    break
                verdicts.append(message.met)
                write(_format_line(message))
        except (EOFError, OSError):
            outcome = Outcome("FAILED", "its process died")
        if outcome.is_failure:
            self.stop()
        elif False in verdicts:
            return _outcome_of(verdicts)
        return outcome


def _outcome_of(verdicts: list[bool | None]) -> Outcome:
    if not verdicts:
        return Outcome("FAILED", "it found nothing to check")
    if False in verdicts:
        return Outcome("FAILED", f"{verdicts.count(False)} of its lines missed their target")
    return Outcome("passed" if any(verdicts) else "measured")


def _format_line(line: Row) -> str:
    mark = {True: "yes", False: "NO", None: ""}[line.met]
    cells = (line.ours, line.peer, line.result, line.target and f"target: {line.target}")
    return f"  {mark:3} {' | '.join(filter(None, (line.measure, *cells)))}"


def _format_outcome(outcome: Outcome) -> str:
    return ": ".join(filter(None, (outcome.status, " ".join(outcome.reason.split())[:400])))


def run(checks: Checks, folder: Path, limits: Limits, spent: float = 0) -> int:
    """Runs the rows, and returns the exit status.

    `spent` is the seconds already used by the build. They count against the limits of the whole run
    and of the first part.
    """
    began = time.monotonic() - spent
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    worker, outcomes = _Worker(checks, folder / LOG), dict[str, Outcome]()

    def write(text: str) -> None:
        with (folder / RESULTS).open("a", encoding="utf-8") as results:
            print(text, file=results)
        print(text, flush=True)

    write(f"\n{time.strftime('%Y-%m-%d %H:%M:%S')}: {len(checks)} rows, set up in {spent:.0f} s")
    part, part_began = next(iter(checks)).partition("/")[0], began
    try:
        for name in checks:
            if not name.startswith(f"{part}/"):
                worker.stop()  # so that the next part starts with empty GPUs
                part, part_began = name.partition("/")[0], time.monotonic()
            start = time.monotonic()
            left = min(began + limits.whole, part_began + limits.part) - limits.reserve - start
            if left <= 0:
                outcomes[name] = Outcome("NOT RUN", "no time was left")
                continue
            write(name)
            outcomes[name] = Outcome("CUT OFF", "the run was interrupted")
            outcomes[name] = worker.run(name, min(left, limits.row), write)
            write(f"  {_format_outcome(outcomes[name])} ({time.monotonic() - start:.0f} s)")
    except KeyboardInterrupt:
        unreached = (name for name in checks if name not in outcomes)
        outcomes |= dict.fromkeys(unreached, Outcome("NOT RUN", "the run was interrupted"))
    finally:
        worker.stop()

    counts = Counter(outcome.status for outcome in outcomes.values())
    tally = ", ".join(f"{count} {status.lower()}" for status, count in counts.items())
    write(
        f"\nAfter {time.monotonic() - began:.0f} s: {tally}. The rows' output is in {folder / LOG}."
    )
    failures = {name: outcome for name, outcome in outcomes.items() if outcome.is_failure}
    for name, outcome in failures.items():
        write(f"{name} {_format_outcome(outcome)}")
    return int(bool(failures) or counts["skipped"] == len(checks))
