"""The code that runs inside a child process. child_process.py has the parent's side.

Every new interpreter imports this module first, and `hwcfg check` starts one for each GPU. So it
imports as little as it can.
"""

from __future__ import annotations

import _thread
import faulthandler
import importlib
import json
import os
import sys
from _queue import Empty, SimpleQueue  # The module queue would import threading.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader
    from typing import IO, Any, NoReturn

# answer_call() writes this just before it calls the function.
STARTED = b"hwcfg-child-started"


class Parent:
    """A child's connection to its parent. Creating it makes the child exit when the parent does.

    The operating system closes the parent's end of `from_parent` however the parent ends, and a
    thread that reads the pipe then exits this process.
    """

    def __init__(self, from_parent: BufferedReader, to_parent: IO[bytes]) -> None:
        self._to_parent = to_parent
        self._messages: SimpleQueue[Any] = SimpleQueue()
        try:
            _thread.start_new_thread(self._read_messages, (from_parent,))
        except RuntimeError:  # This process may not start a thread, so no message will arrive.
            self._messages.put(None)

    def _read_messages(self, pipe: BufferedReader) -> NoReturn:
        try:
            while pipe.peek(1):
                import pickle  # Most children are never sent a message.

                self._messages.put(pickle.load(pipe))
        finally:
            os._exit(1)

    def receive(self, timeout: float) -> Any:
        """Returns the next object that the parent sent, or None if none arrives in time."""
        try:
            return self._messages.get(timeout=timeout)
        except Empty:
            return None

    def send_bytes(self, data: bytes) -> None:
        self._to_parent.write(data)
        self._to_parent.flush()


def main() -> NoReturn:
    """The entry point of an interpreter that child_process.spawn() started."""
    function, arguments, lifetime = json.loads(sys.argv[1])
    # Drivers and models print, so the pipes move away from standard input and output.
    parent = Parent(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if lifetime is not None:
        # The thread that watches the parent needs the GIL, which a hung driver call may hold.
        # faulthandler's timer works without it.
        try:  # noqa: SIM105
            faulthandler.dump_traceback_later(lifetime, exit=True)
        except RuntimeError:  # This process may not start a thread.
            pass
    _import_function(function)(parent, *arguments)
    os._exit(0)  # A normal exit would run the drivers' teardown, which can hang.


def answer_call(parent: Parent, function_name: str, arguments: list[Any]) -> None:
    """Calls one function for child.call(), and sends back its value or its error as JSON."""
    function = _import_function(function_name)
    parent.send_bytes(STARTED)
    try:
        reply = {"value": function(*arguments)}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    parent.send_bytes(json.dumps(reply).encode())


def _import_function(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(module), function)
