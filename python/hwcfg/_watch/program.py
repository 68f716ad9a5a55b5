"""Finds and executes a command's program as a shell does, with a shell's statuses for failure."""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    _Result = TypeVar("_Result")

_EXIT_CANNOT_EXECUTE, _EXIT_NOT_FOUND = 126, 127
_SHELL = "/bin/sh"


class CannotRunError(Exception):
    """The command did not start. `status` is what a shell would exit with."""

    def __init__(self, name: str, reason: str, *, found: bool) -> None:
        super().__init__(f"cannot run '{name}': {reason}")
        self.status = _EXIT_CANNOT_EXECUTE if found else _EXIT_NOT_FOUND


def execute(command: list[str], exec_function: Callable[[str, list[str]], _Result]) -> _Result:
    """Calls `exec_function(path, arguments)`, which raises OSError as os.execv does."""
    name = command[0]
    path = name if "/" in name else _search_path(name)
    try:
        try:
            return exec_function(path, command)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in _first_line(path):
                raise
        # A text file without a #! line is a shell script.
        return exec_function(_SHELL, [_SHELL, path, *command[1:]])
    except OSError as error:
        found = error.errno != errno.ENOENT
        raise CannotRunError(name, _reason(path, error), found=found) from None


def not_found(name: str) -> CannotRunError:
    """Returns the error for a name that is in no folder of PATH."""
    reason = "command not found"
    if os.path.isfile(name):
        runner = "python " if name.endswith(".py") else "./"
        reason += f"; for the file in this folder, write '{runner}{name}'"
    elif " " in name:
        reason += "; give the command and its arguments as separate words, without quotes"
    return CannotRunError(name, reason, found=False)


def _search_path(name: str) -> str:
    """Returns the first executable file of this name, or else the first that is not executable."""
    unusable = None
    for folder in os.environ.get("PATH", os.defpath).split(os.pathsep):
        path = os.path.join(folder or os.curdir, name)
        if os.path.isfile(path):
            if os.access(path, os.X_OK):
                return path
            unusable = unusable or path
    if unusable is None:
        raise not_found(name)
    return unusable


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(256)
    except OSError:
        return b""


def _reason(path: str, error: OSError) -> str:
    if os.path.isdir(path):
        return "it is a folder"
    if error.errno == errno.ENOEXEC:
        return "it is not a program for this machine"
    if os.path.isfile(path):
        if not os.access(path, os.X_OK):
            return "the file is not executable"
        if error.errno == errno.ENOENT:
            line = _first_line(path)
            if not line.startswith(b"#!"):
                return "the loader that this program needs does not exist"
            interpreter = os.fsdecode(line[2:].strip(b" \t\n").partition(b" ")[0])
            return f"its interpreter '{interpreter}' does not exist"
    return error.strerror or str(error)
