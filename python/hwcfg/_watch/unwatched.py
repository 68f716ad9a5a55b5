"""Runs a command where it cannot be watched, and passes its status on."""

import os
import signal
import sys
from typing import NoReturn

from hwcfg._watch import program
from hwcfg._watch.notice import say


def run_unwatched(command: list[str], reason: str) -> int:
    say(f"{reason}, so the command runs without being watched")
    if sys.platform == "win32":
        return _run_as_child(command)
    return program.execute(command, _replace_this_process)


def _replace_this_process(path: str, arguments: list[str]) -> NoReturn:
    # Python ignores these two as it starts, and the program would inherit that.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execv(path, arguments)


def _run_as_child(command: list[str]) -> int:
    """Windows has no exec that keeps the process, so this one has to wait for the command."""
    import shutil
    import subprocess

    # The console sends Ctrl-C and Ctrl-Break to the command too, which decides what they mean.
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda _number, _frame: None)
    name = command[0]
    try:
        # Windows itself would find only an .exe file, and not a .bat or a .cmd file.
        status = subprocess.call([shutil.which(name) or name, *command[1:]], close_fds=False)
    except FileNotFoundError:
        raise program.not_found(name) from None
    except OSError as error:
        raise program.CannotRunError(name, error.strerror or str(error), found=True) from None
    # A status such as 0xC0000005 has to fit the signed 32 bits that sys.exit() takes.
    return status - 2**32 if status >= 2**31 else status
