"""Reads the files that users hand over, within a size limit."""

import io
import json
import os
from typing import Any

StrPath = str | os.PathLike[str]


def read_bytes(path: StrPath, *, limit_mib: int) -> bytes:
    """Pipes work too. Raises OSError, or ValueError naming the file."""
    limit = limit_mib << 20
    contents = io.BytesIO()
    with open(os.fspath(path), "rb") as file:
        while contents.tell() <= limit and (chunk := file.read(1 << 16)):
            contents.write(chunk)
    if contents.tell() > limit:
        raise ValueError(f"{os.fspath(path)}: larger than the limit of {limit_mib} MiB")
    return contents.getvalue()


def read_json_object(path: StrPath, *, limit_mib: int) -> dict[str, Any]:
    """Takes UTF-8, -16 or -32, with or without a byte-order mark."""
    contents = read_bytes(path, limit_mib=limit_mib)
    try:
        value = json.loads(contents)
    except RecursionError:
        raise ValueError(f"{os.fspath(path)}: JSON nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{os.fspath(path)}: expected a JSON object")
    return value
