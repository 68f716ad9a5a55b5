"""Runs work that starts CUDA, or that may hang in a driver, in a child process under a deadline.

call() and call_all() run Python functions in new interpreters. run_command() runs another program.
"""

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hwcfg import _core
from hwcfg._base import child_main, child_process
from hwcfg._base.deadline import DeadlinePassed, run_with_deadline
from hwcfg._base.errors import DeviceError

TIMEOUT_VARIABLE = "HWCFG_GPU_TIMEOUT"
# A child that nobody has killed exits by itself this long after its deadline.
_GRACE_SECONDS = 5


class ChildError(DeviceError):
    """The function crashed or raised. The text continues a sentence: "the child process ..."."""


class ChildNotStarted(ChildError):
    """The function was never called, so this says nothing about the driver."""


class ChildTimedOut(ChildError):
    """The function was called, and had not returned by the deadline."""


class Call(NamedTuple):
    """A function to run in a child process.

    Attributes:
        function: The function, as "module:name".
        arguments: Its arguments. They and its return value are passed as JSON.
        env: Variables to add to the environment.
        site: False starts Python with -S. That is quicker and runs none of the user's start-up
            code, but leaves out what .pth files and a virtual environment's prefix provide.
    """

    function: str
    arguments: tuple[object, ...] = ()
    env: Mapping[str, str] | None = None
    site: bool = True


def deadline() -> float:
    """Returns the seconds that a driver is given to answer, which HWCFG_GPU_TIMEOUT sets.

    Raises ValueError if that variable is malformed.
    """
    return _core.gpu_timeout()


def run_command(
    arguments: Sequence[str],
    *,
    timeout: float,
    input: bytes | None = None,
    env: Mapping[str, str] | None = None,
) -> "subprocess.CompletedProcess[bytes]":
    """Runs an outside program, and returns its exit status and its output as bytes.

    Args:
        arguments: The program and its arguments.
        timeout: The seconds after which the program is killed.
        input: What the program reads on standard input. By default it reads nothing.
        env: Variables to add to the environment.

    Raises:
        OSError: The program could not be started.
        subprocess.TimeoutExpired: It had not finished in time.
    """

    # This must stay a call of subprocess.run, because the manual lets users' tests patch that,
    # as `specs.subprocess.run`, with a result that has only `stdout` and `returncode`.
    def run() -> "subprocess.CompletedProcess[bytes]":
        return subprocess.run(
            arguments,
            input=input or b"",
            capture_output=True,
            timeout=timeout,
            env={**os.environ, **env} if env else None,
            check=False,
        )

    # subprocess.run waits without limit for a program that it has killed, and one that is stuck
    # in a driver never exits.
    try:
        return run_with_deadline(run, timeout + child_process.KILL_WAIT_SECONDS)
    except DeadlinePassed:
        raise subprocess.TimeoutExpired(arguments, timeout) from None
    except RuntimeError:  # this process may not start another thread
        return run()


def call(
    function: str,
    *arguments: object,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    site: bool = True,
) -> Any:
    """Runs one `Call`, and returns the function's value or raises ChildError."""
    (outcome,) = call_all([Call(function, arguments, env, site)], timeout=timeout)
    if isinstance(outcome, ChildError):
        raise outcome
    return outcome


def call_all(calls: Sequence[Call], *, timeout: float | None = None) -> list[Any]:
    """Runs the calls in parallel under one deadline, and returns each one's value or ChildError."""
    seconds = deadline() if timeout is None else timeout
    hint = f" ({TIMEOUT_VARIABLE} sets the deadline)" if timeout is None else ""
    timeout_text = f"in {seconds:g} s and was ended{hint}"
    pending = [_PendingCall(request, seconds, timeout_text) for request in calls]
    # Each child needs its own reader, or one that hangs would leave the others stuck on full
    # pipes. This thread reads the first.
    readers = []
    with contextlib.ExitStack() as cleanup:
        for child in pending:
            child.start(cleanup)
        for child in pending[1:]:
            reader = threading.Thread(target=child.collect, daemon=True)
            try:
                reader.start()
            except RuntimeError as error:
                child.outcome = ChildNotStarted(f"could not start ({error})")
            else:
                readers.append(reader)
        if pending:
            pending[0].collect()
        for reader in readers:
            reader.join()
    return [child.outcome for child in pending]


class _PendingCall:
    """One call's child process. `outcome` becomes the function's value or a ChildError."""

    def __init__(self, request: Call, seconds: float, timeout_text: str) -> None:
        self._request, self._seconds, self._timeout_text = request, seconds, timeout_text
        self._deadline = time.monotonic() + seconds
        self._child: child_process.Interpreter | None = None
        self.outcome: Any = None

    def start(self, cleanup: contextlib.ExitStack) -> None:
        if not child_process.can_spawn():
            reason = "could not start, as this program has no Python interpreter to run"
            self.outcome = ChildNotStarted(reason)
            return
        try:
            self._child = child_process.spawn(
                f"{child_main.__name__}:answer_call",
                (self._request.function, self._request.arguments),
                paths=child_process.module_paths(),
                env=self._request.env,
                site=self._request.site,
                lifetime=self._seconds + _GRACE_SECONDS,
                capture_stderr=True,
            )
        except OSError as error:
            self.outcome = ChildNotStarted(f"could not start ({error})")
        else:
            cleanup.callback(self._child.stop)

    def collect(self) -> None:
        """Waits for the child to exit or for the deadline, and sets `outcome`."""
        if self._child is None:
            return
        process = self._child.popen
        try:
            output, errors = process.communicate(timeout=self._deadline - time.monotonic())
        except subprocess.TimeoutExpired as expired:
            process.kill()
            # On Windows the exception lacks the output that was read so far.
            if os.name != "posix" or child_main.STARTED in (expired.output or b""):
                self.outcome = ChildTimedOut(f"gave no answer {self._timeout_text}")
            else:
                self.outcome = ChildNotStarted(f"could not start {self._timeout_text}")
        except (OSError, ValueError):  # After Ctrl-C, the main thread has closed the pipes.
            self.outcome = ChildError("was interrupted")
        else:
            self.outcome = _parse_outcome(output, errors, process.returncode)


def _parse_outcome(output: bytes, errors: bytes, status: int) -> Any:
    _, started, text = output.partition(child_main.STARTED)
    with contextlib.suppress(ValueError):
        reply = json.loads(text)
        return reply["value"] if "value" in reply else ChildError(f"failed with {reply['error']}")
    ending = f"crashed with signal {-status}" if status < 0 else f"exited with status {status}"
    if last_line := errors.decode(errors="replace").strip().rpartition("\n")[2][:200]:
        ending += f" ({last_line!r})"
    return ChildError(ending) if started else ChildNotStarted(f"could not start: it {ending}")
