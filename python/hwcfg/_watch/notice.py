"""Prints the supervisor's own messages, without ever letting standard error hold it up."""

import _thread
import os

_WRITE_WAIT_SECONDS = 0.5


def say(message: str) -> None:
    """Writes one line to standard error, and gives up if that is closed, broken or full."""
    # This imports re, which would delay the job's start.
    from hwcfg._base.printable import escaped

    write_lines(f"hwcfg: {escaped(message)}")


def write_lines(text: str) -> None:
    """Does the same for one or more lines that are ready to print."""
    line = f"{text}\n".encode(errors="backslashreplace")
    written = _thread.allocate_lock()
    written.acquire()

    def write() -> None:
        _write_or_drop(line)
        written.release()

    try:
        _thread.start_new_thread(write, ())
    except RuntimeError:  # The limit on processes also counts threads.
        if _has_room():
            _write_or_drop(line)
    else:
        written.acquire(timeout=_WRITE_WAIT_SECONDS)


def _write_or_drop(line: bytes) -> None:
    try:  # noqa: SIM105
        os.write(2, line)
    except OSError:
        pass


def _has_room() -> bool:
    import select

    try:
        return bool(select.select([], [2], [], 0)[1])
    except OSError:
        return False
