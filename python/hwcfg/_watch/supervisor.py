"""Runs a job and a watcher as children of this process, and ends as the job ends.

The job starts first, and nothing that happens to the watcher reaches it. csrc/os/supervisor.h has
the system calls. Until the job has started, only modules that Python has already loaded are used.
"""

from __future__ import annotations

import os
import sys

from hwcfg import _core
from hwcfg._watch import program
from hwcfg._watch.notice import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    Watch = Callable[[int, int, int], None]

# Neither title holds the job's command, so `pkill -f train.py` finds the job alone. The watcher's
# does not hold "hwcfg", since a signal that it gets too is taken to have reached the job.
SUPERVISOR_TITLE, WATCHER_TITLE = "hwcfg run", "job-watcher"
_NO_WATCHER = (0, -1, -1, -1, -1)
_SUMMARY_OVERDUE = -1


def run_job(command: list[str], watch: Watch) -> int:
    """Runs the command and returns its exit status, or dies of the signal that the job died of.

    This takes over the process: it blocks all signals and closes the inherited descriptors.

    Args:
        command: The program and its arguments.
        watch: Called in the watcher with the job's pid, the supervisor's pid and a pipe to read.
            The pipe has two native int32 for each event: the pid and wait status of the job or of
            an orphan that has ended, or 0 and a SIGINT, SIGTERM, SIGHUP or SIGQUIT that came.
    """
    try:
        if sys.platform != "linux":
            return _run_unwatched(command, "a job can be watched only on Linux")
        _core.set_process_title(SUPERVISOR_TITLE)
        job = program.execute(command, _start_job)
        if job < 0:
            return _run_unwatched(command, f"cannot start a process ({os.strerror(-job)})")
    except program.CannotRunError as error:
        say(str(error))
        return error.status
    try:
        watcher = _start_watcher(job, watch)
    except OSError as error:
        say(f"cannot start the watcher ({error.strerror}), so the job runs without being watched")
        watcher = _NO_WATCHER
    status = os.waitstatus_to_exitcode(_core.supervise(job, watcher, _say_watcher_is_lost))
    if status >= 0:
        return status
    _core.die_of_signal(-status)
    return 128 - status


def _run_unwatched(command: list[str], reason: str) -> int:
    from hwcfg._watch.unwatched import run_unwatched

    return run_unwatched(command, reason)


def _start_job(path: str, arguments: list[str]) -> int:
    return _core.start_job(os.fsencode(path), tuple(map(os.fsencode, arguments)), _environment())


def _environment() -> tuple[bytes, ...]:
    """Returns the variables that this process was given. Python may have set LC_CTYPE since."""
    original = _core.read_file(None, "proc/self/environ")
    if original is None:
        return tuple(os.fsencode(f"{name}={value}") for name, value in os.environ.items())
    return tuple(original.split(b"\0")[:-1])


def _start_watcher(job: int, watch: Watch) -> tuple[int, int, int, int, int]:
    """Returns the watcher's pid, and the supervisor's ends of the pipes between the two."""
    supervisor = os.getpid()
    questions_in, questions_out = os.pipe()
    answers_in, answers_out = os.pipe()
    events_in, events_out = os.pipe()
    finished_in, finished_out = os.pipe()
    supervisors_ends = (questions_out, answers_in, events_out, finished_in)
    for end in supervisors_ends:
        os.set_blocking(end, False)
    watcher = os.fork()
    if watcher == 0:
        try:
            _close(*supervisors_ends)
            _core.set_process_title(WATCHER_TITLE)
            if not _core.start_signal_witness(job, supervisor, questions_in, answers_out):
                _close(questions_in, answers_out)
            _be_watcher(lambda: watch(job, supervisor, os.dup(events_in)), events_in, finished_out)
        finally:
            os._exit(1)
    _close(questions_in, answers_out, events_in, finished_out)
    return (watcher, *supervisors_ends)


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _be_watcher(watch: Callable[[], None], events: int, finished: int) -> NoReturn:
    try:
        import resource

        # If the watcher crashes, its core must not fill the job's disk or pass for the job's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        watch()
        if sys.stderr:
            sys.stderr.flush()
    except BaseException as error:
        say(f"the watcher failed, which does not affect the job: {type(error).__name__}: {error}")
    # A thread that is stuck in a GPU driver can keep this process from exiting. So it lets go of
    # standard error now, by putting standard output's /dev/null there, and says that it is done.
    os.dup2(1, 2)
    os.write(finished, b"\n")
    # The signal witness is needed for as long as the supervisor lives.
    os.set_blocking(events, True)
    while os.read(events, 4096):
        pass
    os._exit(0)


def _say_watcher_is_lost(status: int) -> None:
    if status == _SUMMARY_OVERDUE:
        say("the watcher did not finish its summary in time")
        return
    from hwcfg._watch.status import exit_code_of, signal_name, signal_of

    number = signal_of(status)
    how = f"died of {signal_name(number)}" if number else f"exited with {exit_code_of(status)}"
    say(f"the watcher {how}, which does not affect the job")
