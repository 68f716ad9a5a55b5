"""Tells whether a watcher is still writing a record.

A watcher holds a lock on its record, which the kernel drops however the watcher ends. Some network
file systems keep each host's locks to itself, or have none. There, only growth shows a writer.
"""

import json
import os
import stat
import sys
import time
from collections.abc import Iterable

# A file that has not changed for this long has no writer, even if two hosts' clocks differ.
_RECENT_SECONDS = 300
# A watcher appends about once a second.
_GROWTH_SECONDS = 3.0
_POLL_SECONDS = 0.1
_MAX_HEADER_BYTES = 8192


def try_lock(descriptor: int, *, exclusive: bool) -> bool | None:
    """Returns whether the lock was taken, or None if the file system has no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def may_have_hidden_writer(descriptor: int, *, has_locks: bool) -> bool:
    """Whether a record that is not locked may have a writer whose lock cannot be seen here."""
    if time.time() - os.fstat(descriptor).st_mtime > _RECENT_SECONDS:
        return False
    if sys.platform == "win32" or not has_locks:
        return True
    try:
        host = json.loads(os.pread(descriptor, _MAX_HEADER_BYTES, 0).partition(b"\n")[0])["host"]
    except (KeyError, RecursionError, TypeError, ValueError):
        return True
    return bool(host != os.uname().nodename)


def is_being_written(path: str) -> bool:
    """Whether a watcher is writing the record at `path`. This can take three seconds."""
    return bool(being_written([path]))


def being_written(paths: Iterable[str]) -> set[str]:
    """Returns the paths that a watcher is writing. It takes at most three seconds for them all."""
    written, uncertain = set(), {}
    for path in paths:
        before, is_locked = _identity_and_size(path), _is_locked(path)
        # A watcher that replaces its file unlocks the old one, which may be the one that we tried.
        if is_locked or _has_changed(path, before):
            written.add(path)
        elif is_locked is None:
            uncertain[path] = before
    deadline = time.monotonic() + _GROWTH_SECONDS
    while uncertain.keys() - written and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        written.update(path for path, before in uncertain.items() if _has_changed(path, before))
    return written


def _open_regular(path: str) -> int:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("not a regular file")
    return os.open(path, os.O_RDONLY)


def _is_locked(path: str) -> bool | None:
    """Returns None if the lock does not settle whether the file has a writer."""
    try:
        with open(_open_regular(path), "rb", buffering=0) as file:
            is_free = try_lock(file.fileno(), exclusive=False)
            if is_free is False:
                return True
            return None if may_have_hidden_writer(file.fileno(), has_locks=bool(is_free)) else False
    except OSError:
        return False


def _identity_and_size(path: str) -> tuple[int, int] | None:
    # Opening the file makes an NFS client ask the server, where stat() would answer from its cache.
    try:
        with open(_open_regular(path), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_ino, status.st_size


def _has_changed(path: str, before: tuple[int, int] | None) -> bool:
    return before is not None and _identity_and_size(path) not in (before, None)
