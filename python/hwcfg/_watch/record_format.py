"""The record as a file: one line of JSON for each entry. docs/run.md describes the format.

A line counts only once it is complete, so a file that was cut at any byte still opens.
"""

import codecs
import json
import os
from collections.abc import Iterator
from typing import IO, Any, TypeVar, get_type_hints

from hwcfg._base import user_files
from hwcfg._base.stored import from_json
from hwcfg._watch import record
from hwcfg._watch.record import Entry, Header, Record
from hwcfg._watch.sample import DiskSpace, GpuUsage, ProcessUsage, Sample, System

VERSION = 1
# Every record starts with these bytes.
MAGIC = b'{"hwcfg_run":'
SUFFIX = ".hwrun"
# A week of 4,000 processes takes a third of the first limit, and a sample of them 2% of the second.
MAX_FILE_MIB = 1024
_MAX_LINE_BYTES = 16 << 20
_MAX_HEADER_BYTES, _MAX_END_BYTES = 64 << 10, 256
_MAX_BLANK_LINES_BEFORE_HEADER = 100
# Within these bounds, no rate between two times overflows.
_MIN_SECONDS, _MAX_SECONDS = 1e-9, 1e11
_BLANK = b"\0 \t\r\n"
# A block that never reached the disk reads as zeros.
_LOST_BLOCK = bytes(16)
_NOT_A_RECORD = "not a record from 'hwcfg run'"

_ENTRY_TYPES: dict[str, Any] = {
    "process": record.Process,
    "exit": record.Exit,
    "disk": record.Disk,
    "failed_shared_memory": record.FailedSharedMemory,
    "signal": record.Signal,
    "gap": record.Gap,
    "stack": record.Stack,
    "gpu": record.Gpu,
    "gpu_health": record.GpuHealth,
    "alert": record.Alert,
    "remark": record.Remark,
    "end": record.End,
}
_KEYS = {entry_type: key for key, entry_type in _ENTRY_TYPES.items()}
_compact = json.JSONEncoder(separators=(",", ":")).encode
_Row = TypeVar("_Row", System, DiskSpace, GpuUsage, ProcessUsage)


def header_line(header: Header) -> bytes:
    """The names of the columns are there for other programs. hwcfg goes by the version."""
    columns = {
        "system": System._fields,
        "disks": DiskSpace._fields,
        "gpus": GpuUsage._fields,
        "processes": ProcessUsage._fields,
    }
    return _compact({"hwcfg_run": VERSION, **header._asdict(), "columns": columns}).encode() + b"\n"


def entry_line(entry: Entry) -> bytes:
    if isinstance(entry, Sample):
        all_but_processes = _compact(entry[:-1])[:-1].encode()
        return b'{"sample":%b,%b]}\n' % (all_but_processes, entry.processes_json)
    return _compact({_KEYS[type(entry)]: entry._asdict()}).encode() + b"\n"


class _RowReader:
    """Checks the rows of numbers in a sample, far more quickly than from_json() would."""

    def __init__(self) -> None:
        self._required = {
            row_type: [i for i, hint in enumerate(get_type_hints(row_type).values()) if hint is int]
            for row_type in (System, DiskSpace, GpuUsage, ProcessUsage)
        }

    def check(self, row_type: type[_Row], rows: Any) -> None:
        if type(rows) is not list or any(type(row) is not list for row in rows):
            raise ValueError("expected rows of numbers")
        if any(len(row) != len(row_type._fields) for row in rows):
            raise ValueError("a row has the wrong length")
        for index, column in enumerate(zip(*rows, strict=True)):
            is_required = index in self._required[row_type]
            values = column if is_required else [value for value in column if value is not None]
            if values and (
                set(map(type, values)) != {int} or not 0 <= min(values) <= max(values) < 2**63
            ):
                raise ValueError(f"{row_type._fields[index]} is not a count")
        if row_type is ProcessUsage and any(row[1] > 127 for row in rows):
            raise ValueError("state is not a letter")

    def read(self, row_type: type[_Row], rows: Any) -> tuple[_Row, ...]:
        self.check(row_type, rows)
        return tuple(map(row_type._make, rows))


def _checked_time(seconds: float) -> float:
    if seconds != 0 and not _MIN_SECONDS <= seconds < _MAX_SECONDS:
        raise ValueError("a time is out of range")
    return seconds


def _parse_entry(line: bytes, rows: _RowReader) -> Entry:
    data = json.loads(line)
    if type(data) is not dict or len(data) != 1:
        raise ValueError("expected an object with one key")
    ((key, value),) = data.items()
    if key == "sample":
        if type(value) is not list or len(value) != len(Sample._fields):
            raise ValueError("a sample has the wrong length")
        time, system, disks, gpus, processes = value
        rows.check(ProcessUsage, processes)
        return Sample(
            _checked_time(from_json(float, time)),
            rows.read(System, [system])[0],
            rows.read(DiskSpace, disks),
            rows.read(GpuUsage, gpus),
            _compact(processes).encode(),
        )
    if key not in _ENTRY_TYPES:
        raise ValueError(f"unknown entry {key[:40]!r}")
    entry: Entry = from_json(_ENTRY_TYPES[key], value)
    _checked_time(getattr(entry, "time", None) or getattr(entry, "used_since", None) or 0)
    return entry


def _parse_header(line: bytes) -> Header:
    """Returns a header without a host or a date if the file ends within its first line."""
    start = line.strip(_BLANK)
    is_cut = not line.endswith(b"\n") and len(line) < _MAX_HEADER_BYTES
    if not start.startswith(MAGIC) and not (is_cut and MAGIC.startswith(start)):
        raise ValueError(_not_a_record(start))
    try:
        data = json.loads(start)
    except (RecursionError, ValueError):
        if b"\r" in start:
            raise ValueError("the record's lines end in CR alone; copy it as binary") from None
        if is_cut:
            return Header(host="", started=0.0, attached=False, hwcfg="")
        raise ValueError("the record's first line is damaged") from None
    try:
        if (version := from_json(int, data["hwcfg_run"])) == VERSION:
            header = from_json(Header, data)
            _checked_time(header.started)
            return header
    except (OverflowError, ValueError) as error:
        raise ValueError(f"the record's first line is damaged: {error}") from None
    raise ValueError(
        f"the record has format version {version}, and this hwcfg reads version {VERSION}; "
        "upgrade hwcfg"
    )


def _not_a_record(start: bytes) -> str:
    hint = ""
    if start.startswith(b"\x1f\x8b"):
        hint = "; it is compressed, so use 'zcat FILE | hwcfg explain -'"
    elif MAGIC in start.replace(b"\0", b"")[: len(MAGIC) + 2]:
        hint = "; it was saved as UTF-16 or UTF-32, so copy the original file instead"
    elif MAGIC[1:] in start:
        hint = "; another program seems to have rewritten it, so use the original file"
    return _NOT_A_RECORD + hint


def _first_line(file: IO[bytes]) -> tuple[int, bytes]:
    """Returns the first line that is not blank, and its number. A huge file is not read far."""
    for number in range(1, _MAX_BLANK_LINES_BEFORE_HEADER):
        line = file.readline(_MAX_HEADER_BYTES)
        if number == 1 and not line:
            return number, line
        line = line.removeprefix(codecs.BOM_UTF8)
        if line.strip(_BLANK):
            return number, line
    raise ValueError(_NOT_A_RECORD)


def _numbered_lines(file: IO[bytes], first: int) -> Iterator[tuple[int, bytes]]:
    """Skips blank lines, and the zeros with which a file can end after a power failure."""
    size = 0
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES + 1), b""), first):
        size += len(line)
        if size > MAX_FILE_MIB << 20:
            raise ValueError(f"larger than the limit of {MAX_FILE_MIB} MiB")
        if len(line) > _MAX_LINE_BYTES:
            raise ValueError(f"line {number} of the record is damaged: it is longer than 16 MiB")
        if line.strip(_BLANK):
            yield number, line.rstrip(b"\0")


def _add(result: Record, entry: Entry) -> None:
    if isinstance(entry, Sample) and result.samples:
        if entry.time < result.samples[-1].time:
            raise ValueError("its time runs backwards")
        if entry.time == result.samples[-1].time:
            result.samples.pop()  # No rate is defined between two samples with the same time.
    result.add(entry)


def parse(file: IO[bytes]) -> Record:
    """Reads a record from an open file. Raises ValueError if the file is something else."""
    header_number, line = _first_line(file)
    result, rows = Record(_parse_header(line)), _RowReader()
    for number, line in _numbered_lines(file, header_number + 1):
        try:
            _add(result, _parse_entry(line, rows))
        except (OverflowError, RecursionError, ValueError) as error:
            if not line.endswith(b"\n"):
                break
            if MAGIC in line:
                raise ValueError(
                    f"a second record starts in line {number}; keep each in a file of its own"
                ) from None
            if _LOST_BLOCK not in line:
                cause = "it is not JSON" if isinstance(error, json.JSONDecodeError) else error
                raise ValueError(f"line {number} of the record is damaged: {cause}") from None
            text = f"Part of the record is lost at line {number}, as after a crash of the machine."
            result.add(record.Remark(result.seconds, text))
    return result


def has_end(descriptor: int) -> bool:
    """Whether the record in an open file is finished, judging by its last line alone."""
    os.lseek(descriptor, max(os.fstat(descriptor).st_size - _MAX_END_BYTES, 0), os.SEEK_SET)
    return b'\n{"end":' in os.read(descriptor, _MAX_END_BYTES)


def read_record(path: str | os.PathLike[str]) -> Record:
    """Reads the record at `path`, or from standard input for "-". Raises OSError or ValueError."""
    with user_files.open_binary(path) as file:
        try:
            return parse(file)
        except ValueError as error:
            raise ValueError(f"{user_files.name_of(path)}: {error}") from None
