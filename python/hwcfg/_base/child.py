"""Runs functions in fresh interpreters, for work that starts CUDA or may hang in a driver."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hwcfg import _core
from hwcfg._base import Record, no_fork
from hwcfg._base.deadline import DeadlinePassed, run_with_deadline
from hwcfg._base.errors import DeviceError

TIMEOUT_VARIABLE = "HWCFG_GPU_TIMEOUT"
_STARTED = "hwcfg-child-started"
_GRACE_SECONDS = 5
_KILL_WAIT_SECONDS = 1
_INHERITED_OPTIONS = {
    "isolated": "-I",
    "ignore_environment": "-E",
    "no_user_site": "-s",
    "no_site": "-S",
    "dont_write_bytecode": "-B",
}

# The first line keeps the working folder from shadowing a module. Standard input is a pipe that
# closes when the parent ends, however it ends. The watcher of that pipe needs the GIL, so
# faulthandler's timer, which does not, stands behind it. The answer gets a descriptor of its own
# because drivers print, and os._exit skips their teardown, which can hang.
_PROGRAM = f"""\
import sys; sys.path[:] = sys.argv[4:]
import _thread, faulthandler, importlib, json, os
parent, answer = os.dup(0), os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
try:
    _thread.start_new_thread(lambda: (os.read(parent, 1), os._exit(1)), ())
    faulthandler.dump_traceback_later(float(sys.argv[3]), exit=True)
except RuntimeError:
    pass
module, _, name = sys.argv[1].partition(":")
function = getattr(importlib.import_module(module), name)
print("{_STARTED}", file=answer, flush=True)
try:
    reply = dict(value=function(*json.loads(sys.argv[2])))
except Exception as error:
    reply = dict(error=type(error).__name__ + ": " + str(error))
answer.write(json.dumps(reply))
answer.flush()
os._exit(0)
"""


class ChildError(DeviceError):
    """The function crashed or raised. The text continues a sentence: "the child process ..."."""


class ChildNotStarted(ChildError):
    """The function was never called, so this says nothing about the driver."""


class ChildTimedOut(ChildError):
    """The function was called, and had not returned by the deadline."""


class Call(Record):
    """A function to run in a child.

    Attributes:
        function: "module:name".
        arguments: Its arguments. They and its value travel as JSON.
        env: Variables to add to the environment.
        site: False starts sooner and runs none of the user's start-up code, but leaves out what
            .pth files and a virtual environment's prefix provide.
    """

    function: str
    arguments: tuple[object, ...] = ()
    env: Mapping[str, str] | None = None
    site: bool = True


def deadline() -> float:
    """The seconds that a driver is given. Raises ValueError if the variable is malformed."""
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

    # This must stay a call of subprocess.run, which the manual lets users' tests patch.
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
        return run_with_deadline(run, timeout + _KILL_WAIT_SECONDS)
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
    """The value of one `Call`. Raises ChildError if there is none."""
    one = Call(function=function, arguments=arguments, env=env, site=site)
    (outcome,) = call_all([one], timeout=timeout)
    if isinstance(outcome, ChildError):
        raise outcome
    return outcome


def call_all(calls: Sequence[Call], *, timeout: float | None = None) -> list[Any]:
    """Runs the calls side by side under one deadline: for each, its value or a ChildError."""
    seconds = deadline() if timeout is None else timeout
    setting = f" ({TIMEOUT_VARIABLE} sets the deadline)" if timeout is None else ""
    children = [_Child(one, seconds, f"in {seconds:g} s and was ended{setting}") for one in calls]
    # Each needs its own reader, or one that hangs would leave the others stuck on full pipes.
    readers = []
    with contextlib.ExitStack() as cleanup:
        for child in children:
            child.start(cleanup)
        for child in children[1:]:
            reader = threading.Thread(target=child.collect, daemon=True)
            try:
                reader.start()
            except RuntimeError as error:
                child.outcome = ChildNotStarted(f"could not start ({error})")
            else:
                readers.append(reader)
        for child in children[:1]:
            child.collect()
        for reader in readers:
            reader.join()
    return [child.outcome for child in children]


class _Child:
    def __init__(self, one: Call, seconds: float, too_late: str) -> None:
        self._call, self._seconds, self._too_late = one, seconds, too_late
        self._deadline = time.monotonic() + seconds
        self._process: subprocess.Popen[bytes] | None = None
        self.outcome: Any = None

    def start(self, cleanup: contextlib.ExitStack) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            reason = "could not start, as this program has no Python interpreter to run"
            self.outcome = ChildNotStarted(reason)
            return
        try:
            with no_fork:
                childs_end, our_end = os.pipe()
                cleanup.callback(os.close, our_end)
                with open(childs_end, "rb") as stdin:
                    self._process = subprocess.Popen(
                        _command(self._call, self._seconds + _GRACE_SECONDS),
                        stdin=stdin,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.PIPE,
                        env={**os.environ, **(self._call.env or {})},
                    )
                cleanup.callback(_end, self._process)
        except OSError as error:
            self.outcome = ChildNotStarted(f"could not start ({error})")

    def collect(self) -> None:
        if self._process is None:
            return
        try:
            output, errors = self._process.communicate(timeout=self._deadline - time.monotonic())
        except subprocess.TimeoutExpired as late:
            self._process.kill()
            # Windows does not hand over what was read so far.
            if os.name != "posix" or _STARTED.encode() in (late.output or b""):
                self.outcome = ChildTimedOut(f"gave no answer {self._too_late}")
            else:
                self.outcome = ChildNotStarted(f"could not start {self._too_late}")
        except (OSError, ValueError):  # Ctrl-C had the pipes closed under this thread
            self.outcome = ChildError("was interrupted")
        else:
            self.outcome = _outcome(output, errors, self._process.returncode)


def _command(one: Call, lifetime: float) -> list[str]:
    options = [option for flag, option in _INHERITED_OPTIONS.items() if getattr(sys.flags, flag)]
    options += [] if one.site else ["-S"]
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    paths = [path for path in (*sys.path, home) if path and isinstance(path, str)]
    arguments = [one.function, json.dumps(one.arguments), str(lifetime)]
    return [sys.executable, *options, "-c", _PROGRAM, *arguments, *paths]


def _end(process: "subprocess.Popen[bytes]") -> None:
    """A process stuck in the kernel survives even this, and is left behind."""
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=_KILL_WAIT_SECONDS)
    # On Windows a thread may still be reading, and closing would wait for it.
    for pipe in (process.stdout, process.stderr):
        if pipe and os.name == "posix":
            pipe.close()


def _outcome(output: bytes, errors: bytes, status: int) -> Any:
    _, started, text = output.partition(_STARTED.encode())
    with contextlib.suppress(ValueError):
        reply = json.loads(text)
        return reply["value"] if "value" in reply else ChildError(f"failed with {reply['error']}")
    ending = f"crashed with signal {-status}" if status < 0 else f"exited with status {status}"
    if last_words := errors.decode(errors="replace").strip().rpartition("\n")[2][:200]:
        ending += f" ({last_words!r})"
    return ChildError(ending) if started else ChildNotStarted(f"could not start: it {ending}")
