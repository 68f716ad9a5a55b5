"""Runs the tracer in a child process that sees no GPU.

With a GPU build of torch, any backward pass asks the driver for its devices. After that, the
process ignores a change of CUDA_VISIBLE_DEVICES, and its forks cannot use CUDA.

A caller that has imported torch or transformers may have patched, reloaded or registered anything.
Only a fork has that very code, so each of its models is traced in one. A caller that has imported
neither has only their files. Importing those takes seconds, so one new interpreter serves all its
configs.
"""

import atexit
import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import IO, Any, NoReturn

from hwcfg._base import no_fork

_IDLE_SECONDS = 30
_LEAST_BUSY_SHARE = 0.01
_ATTEMPTS = 3
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IN_PROCESS = "To trace it in this process instead, call torch.cuda.init() first"


class DriverStarted(Exception):
    """The caller has started CUDA's driver, so a fork cannot trace and none is needed."""


class _Child:
    """A process that answers pickled requests."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes], end: Callable[[], None]) -> None:
        self._requests, self._answers, self.parent = requests, answers, os.getpid()
        self.stop = weakref.finalize(self, _close, self.parent, end, requests, answers)
        _children.add(self)

    def ask(self, request: object) -> Any:
        pickle.dump(request, self._requests)
        self._requests.flush()
        return pickle.load(self._answers)

    @property
    def is_usable(self) -> bool:
        return self.stop.alive and self.parent == os.getpid()


def _close(parent: int, end: Callable[[], None], *pipes: IO[bytes]) -> None:
    if os.getpid() == parent:
        end()
        for pipe in pipes:
            with contextlib.suppress(OSError):
                pipe.close()


_children: "weakref.WeakSet[_Child]" = weakref.WeakSet()


@atexit.register
def stop() -> None:
    for child in list(_children):
        child.stop()


def _answer(child: Callable[[], _Child], request: object) -> Any:
    for _ in range(_ATTEMPTS):  # an idle child may be leaving just now
        try:
            asked = child()
        except OSError as error:
            raise ValueError(
                f"the model cannot be traced: the process for that did not start ({error}). "
                f"{_IN_PROCESS}"
            ) from error
        try:
            with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                value, failure = asked.ask(request)
                break
            asked.stop()
        except BaseException:  # after Ctrl-C, its answer would be taken for the next request's
            asked.stop()
            raise
    else:
        raise ValueError(
            f"the model cannot be traced: the process for that hung or ended early. {_IN_PROCESS}"
        )
    if isinstance(failure, DriverStarted):
        asked.stop()
    if failure is not None:
        raise failure
    return value


class ForkedTracer:
    """Its child ends when this object does."""

    def __init__(self, source: Any, example: Any) -> None:
        self._model = source, example
        self._child: _Child | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        return _answer(self._running_child, (b"", method, arguments))

    def _running_child(self) -> _Child:
        if not (self._child and self._child.is_usable):
            self._child = _fork(self._model)
        return self._child


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe()
    return os.fdopen(read, "rb"), os.fdopen(write, "wb")


def _fork(model: tuple[Any, Any]) -> _Child:
    (from_parent, requests), (answers, to_parent) = _pipe(), _pipe()
    with from_parent, to_parent:
        if not (pid := os.fork()):
            try:
                _leave_parent_alone(from_parent, to_parent)
                _serve(from_parent, to_parent, lambda _: _tracer_in_fork(model))
            finally:
                os._exit(1)

    def kill() -> None:
        with contextlib.suppress(ChildProcessError):  # the program reaps its children itself
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    return _Child(requests, answers, kill)


def _leave_parent_alone(*pipes: IO[bytes]) -> None:
    """Keeps a fork from the parent's GPUs, files, sockets, signal handlers and finalizers."""
    gc.freeze()
    os.environ.update(_NO_GPUS)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {pipe.fileno() for pipe in pipes}:
        os.dup2(nothing, descriptor)
    sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    threading.Thread(target=_end_when_still, daemon=True).start()


def _end_when_still() -> None:
    """A fork can inherit a lock that another thread held. The parent then tries a new one."""
    signal_was_set_at = float("-inf")
    while True:
        if time.process_time() - signal_was_set_at > _LEAST_BUSY_SHARE * _IDLE_SECONDS:
            signal_was_set_at = time.process_time()
            signal.alarm(_IDLE_SECONDS)
        time.sleep(1)


def _tracer_in_fork(model: tuple[Any, Any]) -> Any:
    import torch

    from hwcfg._model.tracing.isolation import LocalTracer
    from hwcfg._model.tracing.threads import run_in_fresh_thread

    if torch.cuda._is_in_bad_fork():  # as after torch.cuda.is_available()
        raise DriverStarted
    torch.set_num_threads(1)  # OpenMP's threads stayed with the parent
    try:  # autograd refuses in a fork, if it ran with a GPU in sight before
        run_in_fresh_thread(lambda: torch.ones((), device="cpu", requires_grad=True).backward())
    except RuntimeError:
        raise DriverStarted from None
    return LocalTracer(*model)


_lock = threading.Lock()
_shared: tuple[object, _Child] | None = None  # after the paths and variables that it started with


class SpawnedTracer:
    """Each request carries the config, and so any child can answer it."""

    def __init__(self, config: Any) -> None:
        try:
            self._config = pickle.dumps((config, os.urandom(8)))  # no other plan shares its tracer
        except Exception as error:
            raise ValueError(f"the config holds a value that is no data: {error}") from error

    def call(self, method: str, *arguments: Any) -> Any:
        with _lock:
            return _answer(_shared_child, (self._config, method, arguments))


def _shared_child() -> _Child:
    global _shared
    paths = [path or os.getcwd() for path in sys.path if isinstance(path, str)]
    variables = os.environ | _NO_GPUS
    if _shared and _shared[0] == (paths, variables) and _shared[1].is_usable:
        return _shared[1]
    with no_fork:
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=variables,
        )
    assert process.stdin and process.stdout

    def kill() -> None:
        process.kill()
        process.wait()

    _shared = (paths, variables), _Child(process.stdin, process.stdout, kill)
    return _shared[1]


def _forget_lock() -> None:
    """Its holder stays with the process that forked."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


def serve() -> None:
    """The new interpreter's program."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # models print
    started = time.time()
    is_first = True

    def tracer_of(config: bytes) -> Any:
        from hwcfg._model.tracing.isolation import LocalTracer

        nonlocal is_first
        if not is_first and _code_changed_since(started):
            os._exit(0)  # the parent starts another
        is_first = False
        return LocalTracer(pickle.loads(config)[0], None)

    _serve(requests, answers, tracer_of)


def _code_changed_since(moment: float) -> bool:
    files = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    return any(
        os.path.getmtime(file) > moment
        for file in files
        if isinstance(file, str) and os.path.exists(file)
    )


def _serve(pipe: IO[bytes], answers: IO[bytes], tracer_of: Callable[[Any], Any]) -> NoReturn:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(pipe))
        finally:  # the parent has gone
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    answer: tuple[Any, Exception | None]
    tracers: dict[object, Any] = {}
    with contextlib.suppress(queue.Empty):
        while True:
            model, method, arguments = requests.get(timeout=_IDLE_SECONDS)
            try:
                if model not in tracers:
                    tracers = {model: tracer_of(model)}
                answer = tracers[model].call(method, *arguments), None
            except (ValueError, DriverStarted) as error:
                answer = None, error
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)
