"""Starts and ends hwcfg's Python child processes, both new interpreters and forks.

child.py uses them to call one function under a deadline, and the tracer to serve many requests.
child_main.py has the code that runs in the child.
"""

import contextlib
import functools
import gc
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from hwcfg._base import child_main, no_fork

# How long to wait for a killed process. One that is stuck in the kernel is then left behind.
KILL_WAIT_SECONDS = 1
_INHERITED_OPTIONS = {
    "isolated": "-I",
    "ignore_environment": "-E",
    "no_user_site": "-s",
    "no_site": "-S",
    "dont_write_bytecode": "-B",
}
# sys.path is replaced before any import, or a file in the working folder could shadow a module.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {child_main.__name__} import main; main()"


class ChildProcess:
    """A running child. It is killed by stop(), or when this object or this program ends."""

    def __init__(
        self, to_child: IO[bytes], from_child: IO[bytes], kill: Callable[[], None]
    ) -> None:
        self._to_child, self._from_child = to_child, from_child
        self._parent_pid = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._parent_pid, kill, to_child)

    def request(self, message: object) -> Any:
        """Sends an object to the child, and returns the pickled object that it sends back."""
        pickle.dump(message, self._to_child)
        self._to_child.flush()
        return pickle.load(self._from_child)

    @property
    def is_usable(self) -> bool:
        """False after stop(), and in a fork of the process that started the child."""
        return self.stop.alive and self._parent_pid == os.getpid()


class Interpreter(ChildProcess):
    """A child that is a new Python interpreter."""

    def __init__(self, popen: "subprocess.Popen[bytes]", to_child: IO[bytes]) -> None:
        assert popen.stdout
        super().__init__(to_child, popen.stdout, functools.partial(_kill_interpreter, popen))
        self.popen = popen


def _stop(parent_pid: int, kill: Callable[[], None], to_child: IO[bytes]) -> None:
    if os.getpid() == parent_pid:  # A fork of the parent must leave the parent's children alone.
        kill()
        with contextlib.suppress(OSError):
            to_child.close()


def _pipe() -> tuple[io.BufferedReader, IO[bytes]]:
    read, write = os.pipe()
    return os.fdopen(read, "rb"), os.fdopen(write, "wb")


def can_spawn() -> bool:
    """Whether there is an interpreter to run. A frozen or embedded Python may have none."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def module_paths(*, working_folder: bool = False) -> list[str]:
    """Returns the sys.path for a new interpreter, which always leads to this copy of hwcfg.

    An empty entry of sys.path means the working folder, and is kept only if that is asked for.
    """
    paths = [path for path in sys.path if isinstance(path, str) and (path or working_folder)]
    hwcfg_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return [*(path or os.getcwd() for path in paths), hwcfg_parent]


def spawn(
    function: str,
    arguments: Sequence[object] = (),
    *,
    paths: Sequence[str],
    env: Mapping[str, str] | None = None,
    site: bool = True,
    lifetime: float | None = None,
    capture_stderr: bool = False,
) -> Interpreter:
    """Starts a new interpreter that calls `function(parent, *arguments)` and then exits.

    Args:
        function: The function, as "module:name". Its first argument is a child_main.Parent.
        arguments: Its other arguments, which are passed as JSON.
        paths: The child's sys.path, from module_paths().
        env: Variables to add to the environment.
        site: False passes Python's -S option.
        lifetime: The seconds after which the child exits, even if it hangs with the GIL held.
        capture_stderr: Whether what the child prints goes to `popen.stderr` or is discarded.

    Raises:
        OSError: The process could not be started.
    """
    options = [option for flag, option in _INHERITED_OPTIONS.items() if getattr(sys.flags, flag)]
    if not site:
        options.append("-S")
    request = json.dumps([function, arguments, lifetime])
    with no_fork:
        # Popen's own stdin pipe would not do, because communicate() closes it.
        from_parent, to_child = _pipe()
        with from_parent, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(to_child)
            popen = subprocess.Popen(
                [sys.executable, *options, "-c", _PROGRAM, request, *paths],
                stdin=from_parent,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if capture_stderr else subprocess.DEVNULL,
                env={**os.environ, **(env or {})},
            )
            on_failure.pop_all()
        return Interpreter(popen, to_child)


def _kill_interpreter(popen: "subprocess.Popen[bytes]") -> None:
    popen.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        popen.wait(timeout=KILL_WAIT_SECONDS)
    # On Windows a thread of communicate() may still be reading, and closing would wait for it.
    for pipe in (popen.stdout, popen.stderr):
        if pipe and os.name == "posix":
            pipe.close()


def fork(function: Callable[[child_main.Parent], None], *, env: Mapping[str, str]) -> ChildProcess:
    """Forks a child that adds `env` to its environment, calls `function(parent)` and exits."""
    from_parent, to_child = _pipe()
    from_child, to_parent = _pipe()
    with from_parent, to_parent:
        if not (pid := os.fork()):
            try:
                os.environ.update(env)
                _detach_from_parent(keep={from_parent.fileno(), to_parent.fileno()})
                function(child_main.Parent(from_parent, to_parent))
            finally:
                os._exit(1)
    return ChildProcess(to_child, from_child, functools.partial(_kill_fork, pid, from_child))


def _detach_from_parent(*, keep: set[int]) -> None:
    """Stops a fork from using the parent's finalizers, signal handlers, files and sockets."""
    gc.freeze()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    devnull = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - keep:
        os.dup2(devnull, descriptor)
    sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115


def _kill_fork(pid: int, from_child: IO[bytes]) -> None:
    with contextlib.suppress(ChildProcessError):  # The program reaps its children itself.
        has_exited = os.waitpid(pid, os.WNOHANG)[0]
        if not has_exited:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    from_child.close()
