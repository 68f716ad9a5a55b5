"""Reads the files that users pass in. Each is read once, and only up to a size limit."""

import contextlib
import io
import json
import os
import re
import sys
from typing import Any, BinaryIO

StrPath = str | os.PathLike[str]
# Only the string means standard input. Path("-") is a file of that name.
STANDARD_INPUT = "-"
_QUOTED_CHARACTERS = 60


def name_of(path: StrPath) -> str:
    """Returns the file's name for use in a message."""
    return "standard input" if path == STANDARD_INPUT else os.fspath(path)


def open_binary(path: StrPath) -> contextlib.AbstractContextManager[BinaryIO]:
    if path != STANDARD_INPUT:
        return open(os.fspath(path), "rb")
    if sys.stdin is None:
        raise ValueError("standard input is closed")
    return contextlib.nullcontext(sys.stdin.buffer)


def read_bytes(path: StrPath, *, limit_mib: int) -> bytes:
    """Reads a file, a pipe or "-" (standard input). Raises OSError or ValueError."""
    limit = limit_mib << 20
    contents = io.BytesIO()
    with open_binary(path) as file:
        while contents.tell() <= limit and (chunk := file.read(1 << 16)):
            contents.write(chunk)
    if contents.tell() > limit:
        raise ValueError(f"{name_of(path)}: larger than the limit of {limit_mib} MiB")
    return contents.getvalue()


def _quoted_line(error: json.JSONDecodeError) -> str:
    """Quotes the line with the error. A long line is cut to the part around the error."""
    line = error.doc[error.pos - error.colno + 1 :].partition("\n")[0].rstrip()
    start = max(min(error.colno - _QUOTED_CHARACTERS // 2, len(line) - _QUOTED_CHARACTERS), 0)
    end = start + _QUOTED_CHARACTERS
    before = "..." if start > 0 else ""
    after = "..." if end < len(line) else ""
    return f"{before}{line[start:end].strip()!r}{after}"


def _explain_json_error(error: json.JSONDecodeError) -> str:
    text, rest = error.doc.lstrip(), error.doc[error.pos :].strip()
    if not text:
        return "the file is empty"
    if re.match(r"\d+: ", text):
        cause = "each line starts with a rank, as srun --label writes it; save it without that"
    elif not text.startswith("{") and re.search(r"^[ \t]*\{", text, re.MULTILINE):
        cause = "there is text above the JSON; remove it, and keep standard error out of the file"
        error = json.JSONDecodeError(error.msg, error.doc, len(error.doc) - len(text))
    elif error.msg == "Extra data" and text.startswith("{"):
        second = "a second JSON object starts here; save each in a file of its own"
        cause = second if rest.startswith("{") else "there is text below the JSON; remove it"
    elif not rest:
        cause = "the JSON stops here, so the file was cut short"
        error = json.JSONDecodeError(error.msg, error.doc, len(error.doc.rstrip()))
    else:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"line {error.lineno} is {_quoted_line(error)}: {cause}"


def read_json_object(path: StrPath, *, limit_mib: int) -> dict[str, Any]:
    """Reads a JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    contents, name = read_bytes(path, limit_mib=limit_mib), name_of(path)
    try:
        value = json.loads(contents)
    except RecursionError:
        raise ValueError(f"{name}: JSON nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}: not valid JSON: {_explain_json_error(error)}") from None
    except ValueError as error:
        raise ValueError(f"{name}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name}: expected a JSON object")
    return value
