"""Writes the record while the job runs. No failure to do so reaches the caller as an exception."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Sequence

from hwcfg import _core
from hwcfg._base.printable import escaped
from hwcfg._watch import record_place
from hwcfg._watch.record import Entry, Header, Record
from hwcfg._watch.record_format import entry_line, header_line
from hwcfg._watch.record_liveness import is_being_written

__all__ = ["RecordFile", "is_being_written"]

# Lines that could not be written wait in memory, up to this size. After that only a rewrite helps.
_MAX_BACKLOG_BYTES = 256 << 10
# A full disk is one of the causes that the record explains, so it holds space for its next lines.
# With 40 processes, this lasts for several minutes.
_RESERVE_BYTES = 2 << 20
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RecordFile:
    """The file that one watcher writes. Its bytes are always the start of a valid record.

    Args:
        out: The file or folder that the user named, or None for the working folder.
        warn: Takes a sentence for the user, without a prefix. It is called once if the record
            cannot be kept, and once if something else was already at `out`.

    Attributes:
        path: The absolute path of the file, or None if there is none to read afterwards.
    """

    def __init__(self, out: str | None, header: Header, warn: Callable[[str], None]) -> None:
        self.path: str | None = None
        self._out, self._header, self._warn = out, header, warn
        self._descriptor: int | None = None
        self._backlog = b""
        self._has_gap = True
        self._bytes_until_reserving = 0
        self._has_warned = self._is_closed = False
        self._open()

    @property
    def is_behind(self) -> bool:
        """Whether the file lacks some entries, which `rewrite` may be able to add."""
        return self._has_gap or bool(self._backlog)

    def append(self, entries: Sequence[Entry]) -> None:
        """Adds the entries with one write, after whatever earlier writes left over."""
        if not self._has_gap:
            self._backlog += b"".join(map(entry_line, entries))
            self._flush()

    def rewrite(self, record: Record) -> None:
        """Replaces the file's contents by `record` in one step, or else leaves them as they are."""
        if self._descriptor is None and not self._is_closed:
            # The job may have made the missing folder by now, or space may have been freed.
            self._open()
            self._has_gap = True
        if not self._is_still_ours():
            return
        try:
            self._replace(record)
        except OSError as error:
            if self.is_behind:
                self._warn_of(error)
            elif error.errno not in _NO_SPACE:
                self._warn_once(
                    f"The record {self.path} cannot be thinned, so it will keep growing: "
                    f"{error.strerror}."
                )

    def close(self) -> None:
        """Writes what is left over and unlocks the file."""
        self._flush()
        if self._backlog:
            self._warn_of(OSError(errno.EAGAIN, "Its reader is too slow"))
        if self._is_still_ours() and self._size() == 0:
            self.path = None
        if self._descriptor is not None and (size := self._size()):
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, size)  # This gives back the reserved space.
        self._release()
        self._is_closed = True

    def remove(self) -> None:
        """Deletes the file, unless another one has taken its place. It may be closed already."""
        with contextlib.suppress(OSError):
            if self.path and os.path.samestat(os.lstat(self.path), self._identity):
                os.unlink(self.path)
            self.path = None
        self._release()
        self._is_closed = True

    def _open(self) -> None:
        try:
            place = record_place.open_place(self._out, self._header)
            self._adopt(place.descriptor)
        except (OSError, ValueError) as error:
            self._warn_of(error)
            return
        self.path = place.path
        self._backlog = header_line(self._header)[place.written :]
        if place.notice:
            self._warn(escaped(place.notice))
        self._flush()

    def _adopt(self, descriptor: int) -> None:
        self._release()
        self._descriptor, self._has_gap = descriptor, False
        self._identity = os.fstat(descriptor)
        self._reserve()

    def _reserve(self) -> None:
        self._bytes_until_reserving = _RESERVE_BYTES // 8
        if self._descriptor is None:
            return
        with contextlib.suppress(OSError):
            # On a disk that is almost full, the job needs the space more than the record does.
            size = min(_RESERVE_BYTES, _free_bytes(self._descriptor) // 8)
            _core.reserve_space(self._descriptor, self._size() or 0, size)

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        self._backlog, self._has_gap = b"", True
        if descriptor is not None:
            # A network file system may report a failed write only now.
            try:
                os.close(descriptor)
            except OSError as error:
                self._warn_of(error)

    def _size(self) -> int | None:
        try:
            return None if self._descriptor is None else os.fstat(self._descriptor).st_size
        except OSError:
            return None

    def _flush(self) -> None:
        """Writes the backlog. What a short write leaves of a line is written first next time."""
        try:
            while self._backlog and self._descriptor is not None:
                written = os.write(self._descriptor, self._backlog)
                if written == 0:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self._backlog = self._backlog[written:]
                self._bytes_until_reserving -= written
            if self._bytes_until_reserving < 0:
                self._reserve()
        except OSError as error:
            if len(self._backlog) > _MAX_BACKLOG_BYTES:
                self._backlog, self._has_gap = b"", True
            # A pipe whose reader is briefly behind has lost nothing yet.
            if self._has_gap or not isinstance(error, BlockingIOError):
                self._warn_of(error)

    def _is_still_ours(self) -> bool:
        if self.path is None or self._descriptor is None:
            return False
        if not record_place.is_at(self.path, self._descriptor):
            self._warn_once(f"The record {self.path} was moved, replaced or deleted.")
            self.path = None
        return self.path is not None

    def _replace(self, record: Record) -> None:
        assert self.path is not None and self._descriptor is not None
        folder = os.path.dirname(self.path)
        # The copy must not take the last free space from the job, if the file is complete anyway.
        if not self.is_behind and _free_bytes(self._descriptor) < 2 * (self._size() or 0):
            return
        temporary = os.path.join(folder, f".hwcfg-{record_place.own_name(self._header)}.tmp")
        descriptor = record_place.create(temporary)
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(header_line(record.header))
                file.writelines(map(entry_line, record.entries()))
            os.fsync(descriptor)
            if not self._is_still_ours():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            os.rename(temporary, self.path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.close(descriptor)
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        self._adopt(descriptor)

    def _warn_of(self, error: OSError | ValueError) -> None:
        cause = getattr(error, "strerror", None) or str(error)
        if getattr(error, "errno", None) in (errno.ENXIO, errno.EPIPE):
            cause = "Nothing is reading from it"
        where = self.path or self._out or "the working folder"
        self._warn_once(
            f"The record cannot be written to {where}: {cause}. The job is still being watched."
        )

    def _warn_once(self, sentence: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(escaped(sentence))


def _free_bytes(descriptor: int) -> int:
    space = os.fstatvfs(descriptor)
    # Some file systems, such as ramfs and many FUSE ones, report no size at all.
    return space.f_bavail * space.f_frsize if space.f_blocks else sys.maxsize
