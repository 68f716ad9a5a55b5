"""Runs the tracer in a child process that sees no GPU.

With a GPU build of torch, any backward pass asks the driver for its devices. After that, the
process ignores a change of CUDA_VISIBLE_DEVICES, and its forks cannot use CUDA.

Importing torch takes seconds, so one child serves every model, until it has been idle for a while.
Each request carries the model, and so any child can answer it.
"""

import atexit
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from typing import Any

from hwcfg._base import no_fork

_IDLE_SECONDS = 30.0
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IN_PROCESS = "To trace it in this process instead, call torch.cuda.init() first"

_lock = threading.Lock()
_child: "subprocess.Popen[bytes] | None" = None


class RemoteTracer:
    def __init__(self, source: Any, example: Any, *, is_module: bool) -> None:
        if is_module:
            try:
                import cloudpickle  # it can send a class that a script or a notebook defines
            except ImportError:
                raise ImportError(
                    "tracing a module without starting CUDA needs cloudpickle: "
                    "install hwcfg's 'trace' extra"
                ) from None
        try:
            self._model = (cloudpickle if is_module else pickle).dumps((source, example))
        except Exception as error:
            raise ValueError(_unsendable(error)) from error

    def call(self, method: str, *arguments: Any) -> Any:
        with _lock:
            for _ in range(2):  # an idle child may be leaving just now
                with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                    value, error = _ask((self._model, method, arguments))
                    break
            else:
                raise ValueError(
                    f"the model cannot be traced: the process for that ended early. {_IN_PROCESS}"
                )
        if error is not None:
            raise ValueError(error)
        return value


def _unsendable(error: Exception) -> str:
    return (
        "the model cannot be sent to the process that traces it without starting CUDA "
        f"({type(error).__name__}: {error}). {_IN_PROCESS}"
    )


def _ask(request: object) -> Any:
    global _child
    if _child is None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise ValueError(f"there is no Python interpreter to trace the model in. {_IN_PROCESS}")
        paths = [path or os.getcwd() for path in sys.path if isinstance(path, str)]
        with no_fork:
            _child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _NO_GPUS,
            )
    assert _child.stdin and _child.stdout
    try:
        pickle.dump(request, _child.stdin)
        _child.stdin.flush()
        return pickle.load(_child.stdout)
    except BaseException:  # after Ctrl-C too, its answer would be taken for the next request's
        stop()
        raise


@atexit.register
def stop() -> None:
    global _child
    child, _child = _child, None
    if child:
        child.kill()
        with contextlib.suppress(OSError), child:  # closes the pipes, and waits
            pass


def _forget() -> None:
    """The child and the lock's holder stay with the process that forked."""
    global _child, _lock
    if _child and _child.stdin:
        _child.returncode = 0
    _child, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # models print
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen(pipe: Any) -> None:
        try:
            while True:
                requests.put(pickle.load(pipe))
        finally:  # the parent has gone
            os._exit(0)

    threading.Thread(target=listen, args=(os.fdopen(os.dup(0), "rb"),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    from hwcfg._training.planning.tracing.isolation import LocalTracer

    answer: tuple[Any, str | None]
    tracers: dict[bytes, LocalTracer] = {}
    with contextlib.suppress(queue.Empty):
        while True:
            model, method, arguments = requests.get(timeout=_IDLE_SECONDS)
            try:
                if model not in tracers:
                    tracers = {model: LocalTracer(*_loaded(model))}
                answer = tracers[model].call(method, *arguments), None
            except ValueError as error:
                answer = None, str(error)
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)


def _loaded(model: bytes) -> Any:
    try:
        return pickle.loads(model)
    except Exception as error:
        raise ValueError(_unsendable(error)) from error
