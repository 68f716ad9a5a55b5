"""Chooses the file for a new record and opens it, without destroying what is already there."""

import contextlib
import errno
import itertools
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from hwcfg._watch.record import Header
from hwcfg._watch.record_format import MAGIC, SUFFIX, has_end, header_line
from hwcfg._watch.record_liveness import may_have_hidden_writer, try_lock

_OWNER_ONLY = 0o600
_STALE_CLAIM_SECONDS = 300
_MAX_STEM_BYTES = 150
_IN_USE = "another watcher is writing it"


class Place(NamedTuple):
    """An open file for a record.

    Attributes:
        path: Where the file is. It is None for a pipe or a device, which keep nothing.
        written: How many bytes of the header are in the file already.
        notice: A sentence for the user, if something else was at the path that they gave.
    """

    descriptor: int
    path: str | None
    written: int = 0
    notice: str | None = None


class _OccupiedError(Exception):
    """The path holds something that must be left alone. The message says what."""


def open_place(out: str | None, header: Header) -> Place:
    """Opens the file that `--out` asks for, or one beside it. Raises OSError."""
    if not out or out.endswith(os.sep) or os.path.isdir(out):
        os.makedirs(out or ".", exist_ok=True)
        started = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.started))
        stem = os.path.join(os.path.realpath(out or "."), f"hwcfg-{started}-{own_name(header)}")
        return _with_header(*_create_unused(stem, SUFFIX, first=0), header)
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(out).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
            return Place(os.open(out, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), None)
        if not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
    path = os.path.realpath(out)
    try:
        with _claimed(path):
            return _take(path, header)
    except _OccupiedError as reason:
        descriptor, beside = _create_unused(f"{_stem(path)}-{own_name(header)}", SUFFIX, first=0)
        notice = f"{path} is left alone, because {reason}. This run's record is {beside}."
        return _with_header(descriptor, beside, header, notice)


def own_name(header: Header) -> str:
    """Returns a part of a file name that no other running watcher uses."""
    return f"{re.sub('[^A-Za-z0-9_.-]', '_', header.host)[:64]}-{os.getpid()}"


def create(path: str) -> int:
    """Creates and locks a file that only its owner can read. Raises OSError if the path exists."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)
    # The umask may have removed the owner's own rights. Some file systems have no modes.
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, _OWNER_ONLY)
    # `hwcfg explain` may hold the lock for an instant.
    for _ in range(20):
        if try_lock(descriptor, exclusive=True) is not False:
            break
        time.sleep(0.005)
    return descriptor


def is_at(path: str, descriptor: int) -> bool:
    """Whether `path` names the open file."""
    try:
        return os.path.samestat(os.lstat(path), os.fstat(descriptor))
    except OSError:
        return False


def _stem(path: str) -> str:
    """Returns the path without its suffix, short enough that a longer name can be made from it."""
    folder, name = os.path.split(os.path.splitext(path)[0])
    return os.path.join(folder, os.fsdecode(os.fsencode(name)[:_MAX_STEM_BYTES]))


def _create_unused(stem: str, suffix: str, *, first: int) -> tuple[int, str]:
    """Creates STEM.N.SUFFIX with the lowest free N from `first` on. An N of 0 is left out."""
    numbers = itertools.count(first)
    while True:
        number = next(numbers)
        path = f"{stem}.{number}{suffix}" if number else stem + suffix
        with contextlib.suppress(FileExistsError):
            return create(path), path


def _with_header(descriptor: int, path: str, header: Header, notice: str | None = None) -> Place:
    """Writes the header at once, so that no other watcher takes the file for an empty one."""
    try:
        return Place(descriptor, path, os.write(descriptor, header_line(header)), notice)
    except OSError:
        return Place(descriptor, path, 0, notice)


@contextlib.contextmanager
def _claimed(path: str) -> Iterator[None]:
    """Keeps out the watchers that start at the same instant, also where hosts share no locks."""
    folder, name = os.path.split(_stem(path))
    claim = os.path.join(folder, f".{name}{os.path.splitext(path)[1][:16]}.claim")
    with contextlib.suppress(OSError):
        if time.time() - os.lstat(claim).st_mtime > _STALE_CLAIM_SECONDS:
            os.unlink(claim)
    try:
        os.close(os.open(claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY))
    except FileExistsError:
        raise _OccupiedError(_IN_USE) from None
    except OSError:
        pass  # An empty file can be used even in a folder that takes no new files.
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(claim)


def _take(path: str, header: Header) -> Place:
    """Opens `path` itself: a new file, an empty one, or a new one in place of an old record."""
    with contextlib.suppress(FileExistsError):
        return _with_header(create(path), path, header)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise _OccupiedError(f"it cannot be opened for writing ({error.strerror})") from None
    try:
        if _is_empty(path, descriptor):
            return _with_header(os.dup(descriptor), path, header)
        aside = _move_aside(path)
    finally:
        os.close(descriptor)
    notice = f"The earlier record at {path} was moved to {aside}."
    return _with_header(create(path), path, header, notice)


def _is_empty(path: str, descriptor: int) -> bool:
    """Locks an existing file. Raises _OccupiedError unless it is empty or an earlier record."""
    has_lock = try_lock(descriptor, exclusive=True)
    if has_lock is False or not is_at(path, descriptor):
        raise _OccupiedError(_IN_USE)
    if os.fstat(descriptor).st_size == 0:
        try:
            os.fchmod(descriptor, _OWNER_ONLY)
        except OSError:
            raise _OccupiedError("it cannot be made private") from None
        return True
    if os.pread(descriptor, len(MAGIC), 0) != MAGIC:
        raise _OccupiedError("it is not a record from 'hwcfg run'")
    if not has_end(descriptor) and may_have_hidden_writer(descriptor, has_locks=bool(has_lock)):
        raise _OccupiedError("another watcher may be writing it")
    return False


def _move_aside(path: str) -> str:
    # rename() replaces whatever is at its target, so the target is a file that we have just made.
    descriptor, aside = _create_unused(_stem(path), os.path.splitext(path)[1][:16], first=1)
    os.close(descriptor)
    try:
        os.rename(path, aside)
    except OSError as error:
        os.unlink(aside)
        raise _OccupiedError(f"it cannot be moved aside ({error.strerror})") from None
    return aside
