"""Runs a trace on a thread of its own, and keeps Ctrl-C and fork() working meanwhile.

torch's modes, autocast and grad mode are thread-local, so a new thread starts without the caller's
and leaves none behind. A trace has no deadline, and an interrupted one must not go on running, so
_base/deadline.py does not fit here.
"""

import contextlib
import ctypes
import logging  # noqa: F401 (see the last lines)
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_POLL_SECONDS = 0.1
_STOP_ATTEMPTS = 50
_ATTEMPTS_BEFORE_FORCE = 3
_IMPORT_POLL_SECONDS = 0.005
_MAX_IMPORT_WAIT_SECONDS = 60.0

_importing_threads: set[int] = set()  # the threads whose imports a fork waits for


class Stopped(BaseException):
    """Ends an interrupted trace. A model's `except Exception` does not catch it."""


class _TraceThread(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="hwcfg-trace", daemon=True)
        self._work, self._is_done = work, threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None
        self.must_stop = False

    def run(self) -> None:
        with contextlib.suppress(Stopped):
            try:
                with forks_wait_for_imports():
                    self._value = self._work()
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                self._error = error
            finally:
                self._is_done.set()

    def run_and_wait(self) -> Any:
        try:
            self.start()
            # An interrupted join() can mark a running thread as ended, and on Windows Ctrl-C
            # cannot interrupt a wait that has no timeout.
            while not self._is_done.wait(_POLL_SECONDS):
                pass
        except BaseException:
            self._interrupt()
            raise
        self.join()
        if self._error is not None:
            raise self._error
        return self._value

    def _interrupt(self) -> None:
        """Asks the thread to stop at its next operator. If none comes, raises Stopped in it."""
        self.must_stop = True
        for attempt in range(_STOP_ATTEMPTS):
            if not self.is_alive():
                return
            if attempt >= _ATTEMPTS_BEFORE_FORCE and not self._is_done.is_set():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.ident or 0), ctypes.py_object(Stopped)
                )
            self.join(_POLL_SECONDS)


def run_in_fresh_thread(work: Callable[[], _Value]) -> _Value:
    value: _Value = _TraceThread(work).run_and_wait()
    return value


def stop_if_asked() -> None:
    if getattr(threading.current_thread(), "must_stop", False):
        raise Stopped


@contextlib.contextmanager
def forks_wait_for_imports() -> Iterator[None]:
    """Makes a fork() in another thread wait until this thread is not in the middle of an import.

    A child would otherwise inherit the lock of a half-imported module, and hang on it. torch and
    transformers import throughout a first trace, and for longer than `no_fork` waits.
    """
    _importing_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _importing_threads.discard(threading.get_ident())


def _is_importing(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    stack = traceback.walk_stack(frame) if frame else ()
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in stack)


def _wait_for_imports() -> None:
    deadline = time.monotonic() + _MAX_IMPORT_WAIT_SECONDS
    while time.monotonic() < deadline:
        if not any(map(_is_importing, _importing_threads - {threading.get_ident()})):
            return
        time.sleep(_IMPORT_POLL_SECONDS)


# Hooks run in the reverse of the order in which they were registered. logging's takes a lock that
# most imports need, so it has to be registered before this one.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_imports, after_in_child=_importing_threads.clear)
