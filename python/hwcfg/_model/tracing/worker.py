"""Runs the tracer in a child process that sees no GPU.

With a GPU build of torch, any backward pass asks the driver for its devices. After that, the
process ignores a change of CUDA_VISIBLE_DEVICES, and its forks cannot use CUDA. A plan must not do
that to its caller, so there are two kinds of child:

- A caller that has imported torch or transformers may have patched, reloaded or registered
  anything. Only a fork has exactly the same code, so each of its models is traced in a fork.
- A caller that has imported neither gets a new interpreter. Importing them takes seconds, so one
  interpreter serves all of that caller's configs.
"""

import functools
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from hwcfg._base import child_process
from hwcfg._base.child_main import Parent
from hwcfg._base.child_process import ChildProcess

# A child exits after this long without a request.
_IDLE_SECONDS = 30
# A fork that uses less than this share of a CPU for _IDLE_SECONDS is taken to be deadlocked.
_MIN_CPU_SHARE = 0.01
_POLLS_PER_ALARM = 30
_ATTEMPTS = 3
_HIDE_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_IN_PROCESS_ADVICE = "To trace it in this process instead, call torch.cuda.init() first"

_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


class DriverStarted(Exception):
    """The caller has started CUDA's driver, so a fork cannot trace and none is needed."""


def stop() -> None:
    """Ends every child that traces. The next request starts a new one."""
    for child in list(_children):
        child.stop()


def _request(get_child: Callable[[], ChildProcess], request: object) -> Any:
    """Returns a child's answer. Retries with a new child, as an idle one may have just exited."""
    for _ in range(_ATTEMPTS):
        try:
            child = get_child()
        except OSError as error:
            raise ValueError(
                f"the model cannot be traced: the tracer's child process did not start ({error}). "
                f"{_IN_PROCESS_ADVICE}"
            ) from error
        _children.add(child)
        try:
            value, failure = child.request(request)
            break
        except (EOFError, OSError, pickle.UnpicklingError):
            child.stop()
        except BaseException:  # After Ctrl-C, its answer would be mistaken for the next request's.
            child.stop()
            raise
    else:
        raise ValueError(
            "the model cannot be traced: the tracer's child process hung or ended early. "
            f"{_IN_PROCESS_ADVICE}"
        )
    if isinstance(failure, DriverStarted):
        child.stop()
    if failure is not None:
        raise failure
    return value


def _serve(parent: Parent, make_tracer: Callable[[bytes], Any]) -> None:
    """Answers requests in a child until it is idle. Only the latest model's tracer is kept."""
    reply: tuple[Any, Exception | None]
    tracers: dict[bytes, Any] = {}
    while request := parent.receive(timeout=_IDLE_SECONDS):
        pickled_config, method, arguments = request
        try:
            if pickled_config not in tracers:
                tracers = {pickled_config: make_tracer(pickled_config)}
            reply = tracers[pickled_config].call(method, *arguments), None
        except (ValueError, DriverStarted) as error:
            reply = None, error
        parent.send_bytes(pickle.dumps(reply))


class ForkedTracer:
    """Calls a LocalTracer in a fork, which ends when this object does."""

    def __init__(self, source: Any, example: Any) -> None:
        self._source, self._example = source, example
        self._child: ChildProcess | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        # The fork inherits the model, so the request carries no config.
        return _request(self._get_child, (b"", method, arguments))

    def _get_child(self) -> ChildProcess:
        if not (self._child and self._child.is_usable):
            serve = functools.partial(_serve_in_fork, self._source, self._example)
            self._child = child_process.fork(serve, env=_HIDE_GPUS)
        return self._child


def _serve_in_fork(source: Any, example: Any, parent: Parent) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    threading.Thread(target=_exit_if_deadlocked, daemon=True).start()
    _serve(parent, lambda _: _make_tracer_in_fork(source, example))


def _exit_if_deadlocked() -> None:
    """Keeps postponing a fatal alarm for as long as this process uses the CPU.

    A fork can inherit a lock that another thread held, and would wait for it forever. When the
    alarm has killed it, the parent tries a new fork.
    """
    cpu_time_at_last_alarm = float("-inf")
    while True:
        if time.process_time() - cpu_time_at_last_alarm > _MIN_CPU_SHARE * _IDLE_SECONDS:
            cpu_time_at_last_alarm = time.process_time()
            signal.alarm(_IDLE_SECONDS)
        time.sleep(_IDLE_SECONDS / _POLLS_PER_ALARM)


def _make_tracer_in_fork(source: Any, example: Any) -> Any:
    import torch

    from hwcfg._model.tracing import torch_private
    from hwcfg._model.tracing.local_tracer import LocalTracer
    from hwcfg._model.tracing.threads import run_in_fresh_thread

    if torch_private.is_fork_of_cuda_process():
        raise DriverStarted
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    try:  # Autograd refuses to run in a fork if it ran in the parent with a GPU visible.
        run_in_fresh_thread(lambda: torch.ones((), device="cpu", requires_grad=True).backward())
    except RuntimeError:
        raise DriverStarted from None
    return LocalTracer(source, example)


_interpreter_lock = threading.Lock()
_interpreter: ChildProcess | None = None
_interpreter_started_with: object = None  # the module paths and the environment


class SpawnedTracer:
    """Calls a LocalTracer in the shared interpreter.

    Each request carries the config, so a new interpreter can take over from one that has exited.
    """

    def __init__(self, config: Any) -> None:
        try:
            # The random bytes keep another plan for an equal config from reusing this tracer.
            self._pickled_config = pickle.dumps((config, os.urandom(8)))
        except Exception as error:
            raise ValueError(f"the config has a value that cannot be pickled: {error}") from error

    def call(self, method: str, *arguments: Any) -> Any:
        with _interpreter_lock:
            return _request(_get_interpreter, (self._pickled_config, method, arguments))


def _get_interpreter() -> ChildProcess:
    """Returns the shared interpreter, or a new one if sys.path or the environment has changed."""
    global _interpreter, _interpreter_started_with
    paths = child_process.module_paths(working_folder=True)
    started_with = paths, os.environ | _HIDE_GPUS
    if not (_interpreter and _interpreter.is_usable and _interpreter_started_with == started_with):
        function = f"{__name__}:serve_in_interpreter"
        _interpreter = child_process.spawn(function, paths=paths, env=_HIDE_GPUS)
        _interpreter_started_with = started_with
    return _interpreter


def _reset_lock_after_fork() -> None:
    """The thread that may have held the lock does not exist in a fork."""
    global _interpreter_lock
    _interpreter_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)


def serve_in_interpreter(parent: Parent) -> None:
    start_time = time.time()
    is_first_model = True

    def make_tracer(pickled_config: bytes) -> Any:
        from hwcfg._model.tracing.local_tracer import LocalTracer

        nonlocal is_first_model
        if not is_first_model and _imported_file_changed_since(start_time):
            os._exit(0)  # The parent starts a new interpreter, which imports the edited code.
        is_first_model = False
        config, _ = pickle.loads(pickled_config)
        return LocalTracer(config, None)

    _serve(parent, make_tracer)


def _imported_file_changed_since(timestamp: float) -> bool:
    modules = list(sys.modules.values())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return any(
        os.path.getmtime(file) > timestamp
        for file in files
        if isinstance(file, str) and os.path.exists(file)
    )
